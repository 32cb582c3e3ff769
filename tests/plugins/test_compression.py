"""Training a codec, fine-tuning its decoder, and using it as another solver's codec."""

import json
import shutil
from pathlib import Path

import mylab
import numpy as np
import pytest
import soundfile
import torch
from helpers import (
    ROOT,
    SMALL_DISCRIMINATOR,
    SMALLEST,
    assert_same_weights,
    checkpoint,
    metrics,
    save_dac,
    skip_unless_on_the_hub,
    tiny_codec_command,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import audiotrain
from audiotrain import UserError, audio
from audiotrain.codec.base import check_codec, decode_stream
from audiotrain.commands.main import main
from audiotrain.config.compose import compose_settings
from audiotrain.corpus import demo
from audiotrain.plugins.compression import settings
from audiotrain.plugins.compression.quantizer import CodebookLearner

KINDS = ["encodec", "mini"]
DECODER_ONLY = "freeze=[encoder,quantizer]"
TUNE = demo.tune("piano", "D", 120, np.random.default_rng(99))[:32000]
SMALL_LM = [setting for setting in SMALLEST if not setting.startswith("codec.")] + ["conditioners.beat.use=false"]


@pytest.fixture(scope="module")
def runs(songs, tmp_path_factory, shared_cache):
    """A run of each kind. Tests must not change them."""
    folder = tmp_path_factory.mktemp("codecs")
    logged = ("generate.every_steps=4", "logging.log_tensorboard=true", "checkpoint.every_steps=2")
    for kind in KINDS:
        assert main(tiny_codec_command(kind, songs, folder / kind, *logged)) == 0
    return {kind: folder / kind for kind in KINDS}


@pytest.fixture
def train_codec(cli, songs):
    def run(kind, *overrides, run="run", code=0):
        return cli(*tiny_codec_command(kind, songs, run, *overrides), code=code)

    return run


@pytest.fixture
def train_lm(cli, songs):
    def run(codec, *overrides, run="lm", code=0):
        arguments = (f"dset={songs}", f"run_dir={run}", f"compression_model_checkpoint={codec}", "optim.steps=1")
        return cli(*SMALL_LM, *arguments, *overrides, code=code)

    return run


# The quantiser


def clusters(centres, count=400, seed=0):
    generator = torch.Generator().manual_seed(seed)
    chosen = centres[torch.randint(len(centres), (count,), generator=generator)]
    return chosen + 0.01 * torch.randn(chosen.shape, generator=generator)


def learn(learner, codes, latents):
    learner(latents[None], codes, torch.ones(1, len(latents), dtype=torch.bool))
    return learner.updated_codes(codes, lambda values: values)


def test_each_codebook_starts_on_what_the_ones_before_it_leave():
    latents = torch.randn(2000, 4, generator=torch.Generator().manual_seed(0))
    learner = CodebookLearner(3, 16, 0.9, 0.1)
    codes = learner.initial_codes(latents, rounds=10)
    errors = [(learner(latents[None], codes[:k], None)[0] - latents).square().mean() for k in (1, 2, 3)]
    assert errors[0] < 0.5
    assert errors[1] < 0.5 * errors[0]
    assert errors[2] < 0.5 * errors[1]
    assert learner.usage.sum(1).tolist() == [2000] * 3


@pytest.mark.parametrize(("dead_code_share", "codes_in_use"), [(0.0, 1), (0.1, 4)])
def test_dead_codes_move_to_where_the_data_is(dead_code_share, codes_in_use):
    torch.manual_seed(0)
    centres = torch.eye(4)
    codes = torch.cat([torch.zeros(1, 4), torch.full((3, 4), 100.0)])[None]
    learner = CodebookLearner(1, 4, 0.7, dead_code_share)
    for step in range(60):
        codes = learn(learner, codes, clusters(centres, seed=step))
    assert len(torch.cdist(centres, codes[0]).argmin(1).unique()) >= codes_in_use - 1
    assert int((codes[0].abs().amax(1) < 2).sum()) == codes_in_use


def test_a_trained_codebook_survives_a_step_that_uses_few_of_its_codes():
    codes = torch.randn(1, 64, 4, generator=torch.Generator().manual_seed(0))
    updated = learn(CodebookLearner(1, 64, 0.99, 0.1), codes, codes[0, :2].repeat(50, 1))
    torch.testing.assert_close(updated, codes)


def test_padding_and_steps_that_are_not_finite_teach_the_codebooks_nothing():
    codes, learner = torch.eye(2)[None], CodebookLearner(1, 2, 0.5, 0.0)
    latents = torch.tensor([[[1.0, 0], [0, 1], [9, 9]]])
    learner(latents, codes, torch.tensor([[True, True, False]]))
    assert torch.equal(learner.updated_codes(codes, lambda values: values), codes)
    assert torch.equal(learn(learner, codes, torch.tensor([[torch.nan, 0]])), codes)
    assert learner.usage.isfinite().all()


# Training


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_exactly(train_codec, runs, kind):
    train_codec(kind, f"resume_from={runs[kind]}/checkpoints/step_000002.ckpt")
    assert_same_weights(runs[kind], "run")


def test_every_part_learns(runs):
    early, late = (checkpoint(runs["encodec"], step)["state_dict"] for step in (2, 4))
    # Real and decoded audio may pull a discriminator's bias equally in both directions.
    unchanged = [name for name in early if torch.equal(early[name], late[name]) and not name.endswith(".bias")]
    parts = ("model.model.encoder.", "model.model.decoder.", "discriminator.scales.0.layers.", "balancer.")
    assert not [name for name in unchanged if name.startswith(parts) or name.endswith(".embed")]
    assert all(any(name.startswith(part) for name in early) for part in parts)


def test_micro_batches_do_not_change_a_step(train_codec):
    exact = ("optim.steps=2", "rvq.dead_code_share=0", "balancer.balance_grads=false", "dataset.segment_duration=0.1")
    train_codec("encodec", *exact, run="whole")
    train_codec("encodec", *exact, "dataset.micro_batch_size=1")
    for name in ("train/msspec", "train/discriminator", "train/commitment", "grad_norm"):
        assert dict(metrics("run", name)) == pytest.approx(dict(metrics("whole", name)), rel=1e-3, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_resume_exactly_and_follow_one_device(train_codec, kind):
    # The second rank's second micro-batch is empty.
    shared = ("dataset.batch_size=3", "rvq.dead_code_share=0", "checkpoint.every_steps=2")
    ranks = (*shared, "trainer.devices=2", "dataset.micro_batch_size=1")
    assert "2 x cpu with DDP" in train_codec(kind, *ranks, run="whole")
    train_codec(kind, *ranks, "resume_from=whole/checkpoints/step_000002.ckpt")
    assert_same_weights("whole", "run")
    train_codec(kind, *shared, run="one")
    assert dict(metrics("run", "valid/loss")) == pytest.approx(dict(metrics("one", "valid/loss")), rel=0.05)
    assert metrics("whole", "train/loss")[0] == pytest.approx(metrics("one", "train/loss")[0], rel=1e-4)


def test_the_codec_hears_the_discriminator_only_after_its_warm_up(train_codec):
    train_codec("encodec", "adversarial={warmup:2,every:2}")
    assert [step for step, _ in metrics("run", "train/adv")] == [3, 4]
    assert [step for step, _ in metrics("run", "train/discriminator")] == [1, 3]


def test_stereo_under_autocast_trains_without_a_discriminator(train_codec):
    no_discriminator = ("losses.adv.weight=0", "losses.feat.weight=0")
    train_codec("encodec", "channels=2", "autocast=true", "autocast_dtype=bfloat16", "optim.steps=1", *no_discriminator)
    assert not any(name.startswith("discriminator") for name in checkpoint("run")["state_dict"])
    assert metrics("run", "grad_norm")[0][1] > 0


def test_samples_are_round_trips_of_real_clips(runs):
    (real,) = runs["mini"].glob("references/*.wav")
    sample = soundfile.read(runs["mini"] / "samples/step_000004/0000.wav")[0]
    expected = audiotrain.load_codec(runs["mini"]).round_trip(soundfile.read(real, dtype="float32")[0])[1]
    assert len(sample) == len(expected)
    assert np.abs(np.fft.rfft(sample)).argmax() == np.abs(np.fft.rfft(expected)).argmax()
    board = EventAccumulator(str(next(runs["mini"].rglob("events.*")).parent)).Reload()
    assert board.Tags()["audio"] == ["real/0", "round_trip/0"]


@pytest.mark.slow
def test_the_mini_codec_learns_attacks_that_the_spectral_codec_smears(cli, data):
    Path("songs").mkdir()
    for track in (11, 12, 14):
        samples = audio.read(data / f"music/audio/warzone_track{track}.opus", 32000, 100, 30 * 32000)
        audio.write(Path(f"songs/{track}.wav"), samples, 32000)
    audio.write(Path("unseen.wav"), audio.read(data / "music/audio/warzone_track13.opus", 32000, 150, 320_000), 32000)
    quick = ("model.width=96", "rvq.bins=64", "optim.steps=150", "dataset.batch_size=6", "dataset.segment_duration=1")
    cli("solver=compression/mini", "dset=songs", "run_dir=run", "generate.every_steps=0", *quick)
    test_set = {"datasource.evaluate": "unseen.wav"}
    scores = audiotrain.compare("spectral", "codec.codebook_size=64", "run", dset="songs", overrides=test_set)
    spectral, mini = (results["codec"]["onset_correlation"] for results in scores.values())
    assert mini > spectral + 0.15


def test_the_mini_codec_meets_the_contract_in_chunks_too(runs):
    codec = audiotrain.load_codec(runs["mini"])
    check_codec(codec)
    tune = torch.from_numpy(TUNE)[None]
    tokens = codec.encode(tune)
    start, stop = (20 - codec.context) * codec.hop, (30 + codec.context) * codec.hop
    assert torch.equal(codec.encode(tune[:, start:stop])[..., codec.context : -codec.context], tokens[..., 20:30])
    assert sum(len(samples) for _, samples in decode_stream(codec, [tokens[0]], frames=10)) == len(TUNE)
    assert np.isfinite(codec.round_trip(np.zeros(1, np.float32))[1]).all()
    with pytest.raises(UserError, match="each channel by itself"):
        codec.round_trip(np.zeros((640, 2)))


@pytest.mark.parametrize(("rate", "codebooks", "size"), [(32000, 4, 2048), (22050, 7, 512), (42880, 3, 1024)])
def test_a_new_encodec_has_the_codebooks_that_were_asked_for(rate, codebooks, size):
    codec = settings.encodec(rate, {"n_filters": 2, "dimension": 2}, codebooks, size)
    assert (codec.codebooks, len(codec.model.quantizer.layers)) == (codebooks, codebooks)


def test_a_codec_and_a_loss_of_ones_own_train(train_codec, train_lm, own_registry):
    audiotrain.register("codec", "frames")(mylab.Frames)
    own = ("model._target_=mylab.Frames", "model.dim=3", "losses.huber={_target_:torch.nn.HuberLoss,weight:3}")
    printed = train_codec(None, *own, *SMALL_DISCRIMINATOR, "dataset.segment_duration=0.3")
    assert "evaluate run --plugin mylab" in printed
    assert len(metrics("run", "train/huber")) == 4
    assert audiotrain.load_codec("run").codes.shape == (2, 8, 3)
    assert "frames, frozen: 2 x 8 codes" in train_lm("run", "dataset.segment_duration=0.1")


def test_a_codec_that_encodes_otherwise_than_it_trains_is_refused(train_codec, own_registry, monkeypatch):
    audiotrain.register("codec", "frames")(mylab.Frames)
    encode = mylab.Frames.encode
    monkeypatch.setattr(mylab.Frames, "encode", lambda self, audio: encode(self, audio).flip(1))
    printed = train_codec(None, "model._target_=mylab.Frames", "dataset.segment_duration=0.3", code=2)
    assert "Frames.encode gives other tokens" in printed


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("encodec", ["seanet.n_filter=4"], "no key seanet.n_filter. Did you mean seanet.n_filters?"),
        ("encodec", ["rvq.bins=1000"], "rvq.bins=1000 cannot work: it must be a power of 2"),
        ("encodec", ["msstftd.n_ffts=[64]"], "one hop for each"),
        ("encodec", ["losses.mell.weight=1"], "no loss mell. Did you mean mel?"),
        ("encodec", ["losses.msspec.weight=0", "losses.l1.weight=0"], "no loss that compares audio"),
        ("encodec", ["dataset.segment_duration=0.01"], "at least 0.064 s"),
        ("encodec", [DECODER_ONLY], "Name a trained codec with init_from"),
        ("encodec", ["codec=mimi"], "init_from=kyutai/mimi"),
        ("encodec", ["init_from=elsewhere"], "leave out seanet.n_filters"),
        ("mini", ["seanet.n_filters=4"], "no key seanet.n_filters"),
        (None, ["init_from=elsewhere", "freeze=[encoder,quantiser]"], "freeze has quantiser"),
        ("mini", ["losses.l1=1"], "squared error, so leave out losses.l1.weight"),
        ("mini", ["model=small"], "Could not override 'model'"),
        (None, ["init_from=elsewhere", "lora.rank=2"], "LoRA does not apply"),
        (None, ["init_from=mimi"], "such as kyutai/mimi"),
        (None, ["codec=mini"], "compression_model_checkpoint=PATH"),
        (None, ["init_from=./elsewhere"], "elsewhere does not exist"),
    ],
)
def test_mistakes_are_named(train_codec, kind, overrides, message):
    assert message in train_codec(kind, *overrides, code=2)


def test_a_resumed_run_keeps_its_size(train_codec, runs):
    shutil.copytree(runs["encodec"], "run")
    assert "model.codebook_size: 16 -> 32" in train_codec("encodec", "rvq.bins=32", "optim.steps=5", code=2)


def test_a_runs_config_trains_the_same_codec_again(cli, runs):
    cli("--config-dir", runs["mini"], "--config-name", "config", "run_dir=again")
    assert_same_weights(runs["mini"], "again")


def test_the_core_does_not_know_the_plug_in():
    package = ROOT / "audiotrain/plugins/compression"
    sources = [path for path in ROOT.glob("audiotrain/**/*.py") if package not in path.parents]
    assert {path.name for path in sources if "plugins.compression" in path.read_text()} <= {"audiocraft.py"}


# As another solver's codec


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_takes_the_codec_whole_and_inherits_no_licence(cli, train_lm, runs, kind):
    shutil.copytree(runs[kind], "my codec")
    assert f"{kind}, frozen: 4 x 16 codes" in train_lm("my codec")
    shutil.rmtree("my codec")
    train_lm("my codec", "optim.steps=2")
    codec = audiotrain.load("lm").codec
    torch.testing.assert_close(codec.state_dict(), audiotrain.load_codec(runs[kind]).state_dict(), atol=0, rtol=0)
    cli("export", "lm", "model")
    assert "It holds no one else's weights" in Path("model/README.md").read_text()


@pytest.mark.parametrize("solver", ["musicgen", "musicgen/mini", "magnet/mini", "tts", "tts/mini", "tts/voice"])
def test_the_checkpoint_alone_chooses_the_codec_of_any_solver(solver):
    codec = compose_settings([f"solver={solver}", "compression_model_checkpoint=runs/mine"]).codec
    assert codec == {"_target_": "audiotrain.checkpoints.loading.load_codec", "checkpoint": "runs/mine"}


def test_a_codec_of_another_kind_than_the_chosen_one_is_refused(train_lm, runs):
    assert "holds a mini codec, and codec= has chosen mimi" in train_lm(runs["mini"], "codec=mimi", code=2)
    assert "has 4 codebooks, and cannot use 2" in train_lm(runs["mini"], "codec.codebooks=2", code=2)


def test_a_run_does_not_resume_under_another_codec(train_lm, trained, runs):
    shutil.copytree(trained, "lm")
    assert "codec.checkpoint: facebook/encodec_32khz ->" in train_lm(runs["mini"], "optim.steps=9", code=2)


def test_a_model_gives_its_codec_without_fitting_it_again(train_lm, trained):
    train_lm(trained, "datasource.min_duration=1")
    assert audiotrain.load("lm").codec.fingerprint() == audiotrain.load(trained).codec.fingerprint()


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_is_the_same_codec_and_says_what_it_is(cli, runs, kind):
    assert "compression_model_checkpoint=out" in cli("export", runs[kind], "out")
    np.testing.assert_array_equal(*(audiotrain.load_codec(path).round_trip(TUNE)[1] for path in ("out", runs[kind])))
    assert "0.8 kbit/s" in Path("out/README.md").read_text()
    assert str(runs[kind].parent) not in Path("out/config.json").read_text()
    for location in ("out", runs[kind]):
        assert "is a codec" in cli("generate", location, "--out", "a.wav", code=2)


def test_transformers_reads_an_export_as_an_encodec_model(cli, train_lm, runs):
    from transformers import AutoProcessor, EncodecModel

    cli("export", runs["encodec"], "out", "--format", "transformers")
    inputs = AutoProcessor.from_pretrained("out")(TUNE, sampling_rate=32000, return_tensors="pt")
    with torch.no_grad():
        theirs = EncodecModel.from_pretrained("out")(**inputs)
    tokens, decoded = audiotrain.load_codec(runs["encodec"]).round_trip(TUNE)
    assert len(tokens.unique()) > 4
    assert torch.equal(theirs.audio_codes[0, 0], tokens)
    np.testing.assert_allclose(theirs.audio_values[0, 0], decoded, atol=1e-6)
    train_lm("out", "codec=encodec_32khz")
    assert audiotrain.load("lm").sources == {}


@pytest.mark.parametrize(("format", "message"), [("transformers", "no model for the mini"), ("piper", "cannot be")])
def test_a_format_that_cannot_hold_the_codec_leaves_no_folder(cli, runs, format, message):
    assert message in cli("export", runs["mini"], "out", "--format", format, code=2)
    assert not Path("out").exists()


def test_a_damaged_export_is_named(runs):
    config = audiotrain.export(runs["mini"], "out") / "config.json"
    stored = json.loads(config.read_text())
    config.write_text(json.dumps(stored | {"codec": stored["codec"] | {"width": "wide"}}))
    with pytest.raises(UserError, match=r"damaged.*codec\.width"):
        audiotrain.load_codec("out")


# Fine-tuning a decoder


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_and_its_cache_fit_a_fine_tuned_decoder(cli, train_codec, train_lm, runs, kind):
    train_lm(runs[kind], "cache.path=cache")
    train_codec(None, f"init_from={runs[kind]}", DECODER_ONLY, "optim.lr=1e-2", run="tuned")
    (tokens, before), (tuned_tokens, after) = (
        audiotrain.load_codec(path).round_trip(TUNE) for path in (runs[kind], "tuned")
    )
    assert torch.equal(tokens, tuned_tokens)
    assert not np.allclose(before, after, atol=1e-3)

    cached = sorted(Path("cache").glob("*/tokens/*/*"))
    train_lm("tuned", "cache.path=cache", run="second")
    assert cached
    assert sorted(Path("cache").glob("*/tokens/*/*")) == cached

    np.testing.assert_array_equal(audiotrain.load("lm", decoder="tuned").codec.round_trip(TUNE)[1], after)
    cli("export", "lm", "model", "--decoder", "tuned")
    np.testing.assert_array_equal(audiotrain.load("model").codec.round_trip(TUNE)[1], after)
    assert "fine-tuned decoder" in Path("model/README.md").read_text()
    assert "as --decoder" in train_lm("tuned", "init_from=lm", run="third", code=2)


def test_a_decoders_upsampling_layers_learn_only_with_a_warm_discriminator(train_codec, runs):
    base = audiotrain.load_codec(runs["encodec"]).state_dict()

    def changed_layers(run, step):
        tuned = audiotrain.load_codec(run, step=step, weights="raw").state_dict()
        return {int(name.split(".")[3]) for name in base if not torch.equal(base[name], tuned[name])}

    start = (f"init_from={runs['encodec']}", DECODER_ONLY, "checkpoint.every_steps=2")
    train_codec(None, *start, run="plain")
    train_codec(None, *start, *SMALL_DISCRIMINATOR, "losses.adv=4", "losses.feat=4", "adversarial.warmup=2")
    assert changed_layers("plain", 4) == changed_layers("run", 2) == {0, 1}
    assert len(changed_layers("run", 4)) == 11


def test_a_decoder_for_other_tokens_is_refused(cli, train_codec, train_lm, runs):
    train_lm(runs["mini"])
    train_codec(None, f"init_from={runs['mini']}", "freeze=[encoder]", "optim.steps=1", run="tuned")
    assert "makes other tokens" in cli("generate", "lm", "--decoder", "tuned", "--out", "a.wav", code=2)


def test_a_fine_tune_keeps_its_bases_licence_and_outlives_the_base(cli, train_codec, train_lm):
    save_dac("dac", encoder_hidden_size=2, decoder_hidden_size=16, n_codebooks=3, codebook_size=16)
    start = ("init_from=dac", "rvq.n_q=2")
    assert f"Add '{DECODER_ONLY}'" in train_codec(None, *start, code=2)
    base = audiotrain.load_codec("dac", codebooks=2)
    train_codec(None, *start, DECODER_ONLY, "optim.steps=1")
    shutil.rmtree("dac")
    train_codec(None, *start, DECODER_ONLY, "optim.steps=2")
    cli("export", "run", "out", "--format", "transformers")
    tuned = audiotrain.load_codec("out")
    assert tuned.fingerprint() == base.fingerprint()
    assert not np.array_equal(tuned.round_trip(TUNE)[1], base.round_trip(TUNE)[1])
    train_lm("run")
    assert audiotrain.load("lm").sources == tuned.sources == {"codec": "dac", "fine-tuned codec": "dac"}
    assert "The fine-tuned codec comes from `dac`" in Path("out/README.md").read_text()


def test_a_codec_without_a_trained_decoder_cannot_be_fine_tuned(train_codec, trained):
    assert "spectral codec" in train_codec(None, f"init_from={trained}", DECODER_ONLY, code=2)


@pytest.mark.slow
def test_mimis_decoder_adapts_to_new_audio_and_its_tokens_stay(cli, train_codec, data):
    skip_unless_on_the_hub("kyutai/mimi")
    song = data / "music/audio/wesnoth_love_theme.ogg"
    unchanged = ("optim.steps=1", "optim.lr=1e-12")
    start = ("init_from=kyutai/mimi", DECODER_ONLY, f"dset={song}", "dataset.segment_duration=0.8")
    for run, steps in (("base", unchanged), ("tuned", ("optim.steps=12",))):
        train_codec(None, *start, "dataset.batch_size=2", "dataset.valid.num_samples=5", *steps, run=run)
    assert metrics("tuned", "valid/msspec")[-1][1] < 0.98 * metrics("base", "valid/msspec")[-1][1]
    tuned = audiotrain.load_codec("tuned")
    assert tuned.fingerprint() == audiotrain.load_codec("kyutai/mimi").fingerprint()
    assert set(tuned.sources.values()) == {"kyutai/mimi"}
