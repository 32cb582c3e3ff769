"""A codec, text encoder, layout and metric from outside: by `register`, and by the entry points of egs/plugin."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import SMALLEST, assert_same_weights, checkpoint

import audiotrain
from audiotrain.codec.spectral import Spectral
from audiotrain.utils import registry

pytestmark = pytest.mark.usefixtures("own_registry")
NO_CODEC = [setting for setting in SMALLEST if not setting.startswith(("codec.", "conditioners.", "dataset.segment"))]
EXAMPLE = (
    *("codec=mulaw", "codec.levels=16", "dataset.segment_duration=0.05", "cache.variants=1"),
    *("conditioners.description.model=letters", "conditioners.description.letters.dim=8"),
)


class Reversed(Spectral):
    """It has a `Spectral`'s weights, so it would load as one without a word."""

    def encode(self, audio):
        return super().encode(audio).flip(1)

    def decode(self, tokens):
        return super().decode(tokens.flip(1))


@pytest.mark.slow
def test_an_installed_codec_and_text_encoder_train_resume_export_and_fine_tune(cli, songs, uninstall):
    def train(run, *more, code=0):
        return cli(*NO_CODEC, *EXAMPLE, f"dset={songs}", f"run_dir={run}", *more, code=code)

    assert "mulaw, frozen: 8 x 16 codes" in train("whole")
    train("run", "trainer.max_steps=2")
    assert "resuming from step 2" in train("run")
    assert_same_weights("whole", "run")
    for change in ("codec.levels=32", "codec.samples_in_a_frame=4", "conditioners.description.letters.neighbours=1"):
        assert change.partition("=")[0] in train("run", change, "optim.steps=5", code=2)
    assert "codec.levels" in train("other", "codec.level=8", code=2)

    cli("export", "run", "export")
    assert "audiotrain_example" not in Path("export/config.json").read_text()
    tokens = [audiotrain.load(name).generate_tokens("flute", seed=0) for name in ("run", "export")]
    assert torch.equal(*tokens)
    assert "loaded all" in train("tuned", "init_from=export", "lora.rank=2")

    uninstall()
    assert "mulaw is not installed" in cli("generate", "export", "--out", "a.wav", code=2)
    assert "mulaw is not installed" in cli("export", "run", "again", code=2)
    assert "mulaw" in train("run", "optim.steps=5", code=2)


@pytest.mark.slow
def test_an_installed_layout_and_metric_join_by_themselves(cli, songs, trained, uninstall):
    shutil.copytree(songs, "songs")
    Path("songs/best.m3u").write_text("#EXTM3U\n#EXTINF:1,Slow, rising\n3.wav\n")
    audit = audiotrain.check("songs")
    assert (audit.layout, [clip.text for clip in audit.clips]) == ("playlist", ["Slow, rising"])

    scores = audiotrain.evaluate(shutil.copytree(trained, "run"), scorer="none")
    assert 200 < scores["real"]["brightness"] < 4000

    uninstall()
    assert "playlist" in cli("check", "songs", "--layout", "playlist", code=2)
    assert "brightness is not installed" in cli("evaluate", "run", "--scorer", "none", "--metric", "brightness", code=2)
    assert "brightness" in cli("compare", "run")


@pytest.mark.slow
def test_a_subclass_must_be_registered_and_never_loads_as_its_base(cli, train, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Mine", type("Mine", (Reversed,), {}), raising=False)
    assert "is not registered" in train("codec._target_=__main__.Mine", code=2)

    mine = audiotrain.register("codec", "reversed")(sys.modules["__main__"].Mine)
    train("codec._target_=__main__.Mine")
    assert type(audiotrain.load("run").codec) is mine
    assert "codec: reversed -> spectral" in train("optim.steps=5", code=2)

    registry.REGISTERED["codec"].clear()
    with pytest.raises(audiotrain.UserError, match="codec reversed is not installed"):
        audiotrain.load("run")


def test_a_run_resumes_after_its_codec_has_moved_and_nothing_stored_is_imported(cli, train):
    train()
    stored = checkpoint("run")
    Path("planted.py").write_text("open('imported', 'w')")
    config = stored["audiotrain"]["config"]
    for node in (config["codec"], config["transformer_lm"], config["conditioners"]["description"]["builtin"]):
        node["_target_"] = "planted.Thing"
    torch.save(stored, "run/checkpoints/step_000004.ckpt")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        cli("evaluate", "run", "--scorer", "none")
        assert "_target_" not in train("optim.steps=5")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("group", "kind", "cls", "words"),
    [
        ("codecs", "mine", Reversed, "Did you mean codec"),
        ("codec", "spectral", Reversed, "is built in"),
        ("codec", "../mine", Reversed, "cannot name"),
        ("codec", "mine", dict, "subclass of audiotrain.Codec"),
        ("codec", "mine", Spectral, "already the codec spectral"),
        ("metric", "mine", type("Empty", (audiotrain.Metric,), {}), "__call__"),
    ],
)
def test_register_refuses_what_cannot_work(group, kind, cls, words):
    with pytest.raises(audiotrain.UserError, match=words):
        audiotrain.register(group, kind)(cls)


class Levels(audiotrain.Codec):
    """It cannot encode until it is fitted."""

    sample_rate = 1000
    hop = 20
    codebooks = 1
    codebook_size = 8

    def __init__(self):
        super().__init__()
        self.register_buffer("levels", torch.full((8,), torch.nan))

    def fit(self, excerpts):
        self.levels = torch.linspace(0, torch.cat(list(excerpts)).max(), 8)

    def encode(self, audio):
        assert not self.levels.isnan().any()
        return (audio[:, None, ::20, None] - self.levels).abs().argmin(-1)

    def decode(self, tokens):
        return self.levels[tokens[:, 0]].repeat_interleave(20, 1)


class Forgetful(Levels):
    def __init__(self):
        super().__init__()
        del self.levels
        self.levels = torch.zeros(8)


class Reshaping(Levels):
    def fit(self, excerpts):
        self.levels = torch.linspace(0, 1, 5)


class Undefined(Levels):
    def fit(self, excerpts):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faulty", "words"), [(Forgetful, "buffers"), (Reshaping, "size mismatch for levels"), (Undefined, "NaN in levels")]
)
def test_a_fit_that_a_stored_model_would_lose_is_refused_and_the_mended_codec_then_trains(cli, songs, faulty, words):
    command = (*NO_CODEC, f"dset={songs}", "run_dir=run", "cache.path=cache", "codec=levels")
    audiotrain.register("codec", "levels")(faulty)
    assert words in cli(*command, code=2)
    audiotrain.register("codec", "levels")(Levels)
    cli(*command)
    assert audiotrain.load("run").codec.levels.max() > 0
