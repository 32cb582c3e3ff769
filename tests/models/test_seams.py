"""A user's own attention, block, language model, loss and conditioners, from `mylab`, through a model's whole life."""

import io
import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import mylab
import numpy as np
import pytest
import soundfile
import torch
from helpers import BRIEF, ROOT, assert_same_weights, checkpoint, family_command, metrics, train_command
from serving import serving
from torch.nn import functional as F

import audiotrain
from audiotrain import audio
from audiotrain.checkpoints.loading import open_model
from audiotrain.commands.main import main
from audiotrain.nn import CodeLanguageModel, Context, LanguageModel, Sampling, TransformerConfig
from audiotrain.nn.conditioners import Prompt
from audiotrain.nn.decoding import continue_tokens
from audiotrain.nn.fast_decoding import Int8Linear
from audiotrain.utils.rebuildable import Spec

GATED = "model.attention._target_=mylab.Gated"
LOUDNESS = "conditioners.loudness._target_=mylab.Loudness"
EVERYTHING = (
    *(GATED, "model.attention.start=0.3", "+model.block._target_=mylab.SwiGLU", "model._target_=mylab.Capped"),
    *("+losses.z._target_=mylab.ZLoss", "losses.z.weight=0.01", "losses.probe._target_=mylab.Probe"),
    *(LOUDNESS, "+conditioners.position._target_=mylab.Position", "conditioners.position.cycles=2"),
)
SPEECH = ("tts", "voice", "parler")
SAMPLES = ("generate.every_steps=4", "logging.log_tensorboard=true")
TOKENS = torch.arange(24).view(1, 4, 6)


@pytest.fixture(scope="module")
def custom_run(songs, tmp_path_factory, shared_cache):
    """A music run with every kind of custom part. Tests must not change it."""
    run = tmp_path_factory.mktemp("custom") / "run"
    assert main(train_command(songs, run, *EVERYTHING)) == 0
    return run


def language_model(variant=LanguageModel, rotary=True, **classes):
    torch.manual_seed(0)
    specs = {group: Spec(cls, {}) for group, cls in classes.items()}
    options = {"code_width": 3} if variant is CodeLanguageModel else {}
    size = TransformerConfig(32, 2, 4, rotary=rotary)
    return variant.build(specs, config=size, codebooks=4, codebook_size=24, conditioned=True, **options).eval()


# Training, resuming and storing


@pytest.mark.parametrize("family", ["music", *(pytest.param(name, marks=pytest.mark.slow) for name in SPEECH)])
def test_every_seam_trains_resumes_exactly_exports_and_generates_in_every_family(cli, songs, family):
    command = (*family_command(family, songs), *EVERYTHING)
    printed = cli(*command, "run_dir=whole", *SAMPLES, "dataset.generate.num_samples=1")
    for line in ("model.attention: mylab.Gated", "conditioners.loudness: mylab.Loudness", "losses.z: mylab.ZLoss"):
        assert line in printed
    assert "--plugin mylab" in printed.splitlines()[-1]
    assert list(Path("whole/samples").rglob("*.wav"))
    cli(*command, "run_dir=run", "trainer.max_steps=2")
    halfway = checkpoint("run")["state_dict"]
    cli(*command, "run_dir=run")
    assert_same_weights("whole", "run")
    assert len(metrics("run", "train/z")) == len(metrics("run", "train/probe")) == 4
    for name in ("lm.transformer.blocks.0.self_attention.gate", "losses.probe.head.weight"):
        assert not torch.equal(halfway[f"model.{name}"], checkpoint("run")["state_dict"][f"model.{name}"])

    cli("export", "run", "export", "--plugin", "mylab")
    assert "`mylab.Gated` as `model.attention`" in Path("export/README.md").read_text()
    model, exported = audiotrain.load("run", plugins=[mylab]), audiotrain.load("export", plugins="mylab")
    assert type(exported.lm.transformer.blocks[0].self_attention) is mylab.Gated
    assert isinstance(exported.lm, mylab.Capped)
    options = {"duration": 0.3, "seed": 0, "conditions": {"loudness": torch.ones(100, 1)}}
    assert torch.equal(model.generate_tokens("abc", **options), exported.generate_tokens("abc", **options))
    cli("generate", "export", "--plugin", "mylab", "--text", "abc", "--duration", 0.2, "--out", "a.wav")


def test_a_class_that_is_not_at_hand_is_refused_by_name_and_never_imported(cli, custom_run, monkeypatch):
    for command in (("generate", custom_run, "--out", "a.wav"), ("export", custom_run, "x"), ("evaluate", custom_run)):
        printed = cli(*command, code=2)
        assert "mylab." in printed
        assert "--plugin mylab" in printed
        assert "damaged" not in printed
    with pytest.raises(audiotrain.UserError, match=r"mylab\.SwiGLU"):
        audiotrain.load(custom_run, plugins=[mylab.Capped, mylab.Gated])

    config = Path(audiotrain.export(custom_run, "export", plugins=[mylab]), "config.json")
    config.write_text(config.read_text().replace("mylab:Gated", "planted:Thing"))
    Path("planted.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    assert "planted.Thing" in cli("generate", "export", "--plugin", "mylab", "--out", "a.wav", code=2)
    assert not Path("imported").exists()
    assert "nowhere cannot be imported" in cli("generate", "export", "--plugin", "nowhere", "--out", "a.wav", code=2)


def test_a_class_may_move_to_a_file_in_the_working_folder_but_an_edit_that_does_not_fit_is_named(
    cli, custom_run, monkeypatch
):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    source = Path(mylab.__file__).read_text()
    Path("moved_lab.py").write_text(source)
    Path("edited_lab.py").write_text(source.replace("self.narrow", "self.smaller"))
    cli("generate", custom_run, "--plugin", "moved_lab", "--duration", 0.1, "--out", "a.wav")
    printed = cli("generate", custom_run, "--plugin", "edited_lab.py", "--out", "a.wav", code=2)
    assert "SwiGLU" in printed
    assert "damaged" not in printed


@pytest.mark.slow
@pytest.mark.usefixtures("own_registry")
def test_a_registered_class_is_stored_by_its_kind_and_a_notebooks_class_resumes(train, songs, monkeypatch):
    for name, base in (("Mine", mylab.Gated), ("Level", mylab.Loudness)):
        cls = type(name, (base,), {"__module__": "__main__"})
        monkeypatch.setattr(sys.modules["__main__"], name, cls, raising=False)
    audiotrain.register("attention", "mine")(sys.modules["__main__"].Mine)
    choices = ("model.attention._target_=__main__.Mine", "conditioners.level._target_=__main__.Level")
    train(*choices, "trainer.max_steps=2")
    run = audiotrain.train(overrides=train_command(songs, "run", *choices))
    assert checkpoint(run)["audiotrain"]["model"]["classes"] == {"attention": {"kind": "mine", "start": 0.5}}
    assert run.load().generate(duration=0.1).any()
    with pytest.raises(audiotrain.UserError, match=r"plugins=\[Level\]"):
        audiotrain.load(run.path)


def test_tied_weights_stay_tied_and_averaged(train):
    train("model._target_=mylab.Tied", "transformer_lm.num_layers=2")
    first, second = audiotrain.load("run", plugins=[mylab]).lm.transformer.blocks
    assert first.up.weight is second.up.weight
    assert torch.equal(second.up.weight, checkpoint("run")["ema"]["lm.transformer.blocks.0.up.weight"])


def test_a_module_that_is_swapped_in_by_hand_is_stored_too(trained):
    model = audiotrain.load(trained)
    model.lm.transformer.blocks[0].self_attention = mylab.Gated(dim=32, heads=model.lm.config.num_heads, start=0.1)
    exported = audiotrain.load(audiotrain.export(model, "export"), plugins=[mylab])
    assert torch.equal(exported.lm(TOKENS, None), model.lm(TOKENS, None))


@pytest.mark.parametrize("format", ["transformers", "audiocraft"])
def test_another_librarys_format_is_refused_with_the_custom_parts_named(cli, custom_run, format):
    printed = cli("export", custom_run, "out", "--format", format, "--plugin", "mylab", code=2)
    assert "model.attention is mylab.Gated" in printed
    assert "conditioners.loudness is mylab.Loudness" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([GATED, "model.attention.strat=1"], "no key model.attention.strat. Did you mean model.attention.start"),
        (["model.attention.start=1"], "model.attention._target_"),
        (["model._target_=mylab.Capped", "model.codebooks=3"], "no key model.codebooks"),
        (["model.block._target_=mylab.Gated"], "subclass of audiotrain.nn.Block"),
        (["model._target_=mylab.Gone"], "model._target_ cannot be imported"),
        (["model._target_=audiotrain.nn.CodeLanguageModel"], "this model family does not use"),
        (["model.block._target_=mylab.Convolving", "model.block.left=1"], "depends on later tokens"),
        (["losses.z._target_=mylab.Gated"], "subclass of audiotrain.Loss"),
        (["losses.z._target_=mylab.ZLoss", "losses.z.wieght=1"], "no key losses.z.wieght"),
        (["losses.pitch.weight=0"], "no loss pitch"),
        (["losses.ce.weight=high"], "losses.ce.weight=high"),
        (["conditioners.x._target_=mylab.ZLoss"], "audiotrain.FrameConditioner or audiotrain.TextEncoder"),
        (["conditioners.x._target_=audiotrain.FrameConditioner"], "extract"),
        ([LOUDNESS, "conditioners.loudness.dropout=2"], "conditioners.loudness.dropout=2"),
        (["codebooks_pattern.delay.delays=[0,1]"], "each of the codec's 4 codebooks"),
        (["codebooks_pattern.delay.delays=[0,1,2,3]", "codebooks_pattern.modeling=parallel"], "has no delays"),
    ],
)
def test_a_key_that_cannot_work_is_named(train, overrides, words):
    assert words in train(*overrides, code=2)


def test_a_subclass_keeps_its_own_initialisation_and_the_seed_gives_the_stock_layers_the_same():
    class Silent(audiotrain.nn.Attention):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.out.weight.data.zero_()

    block = language_model(block=mylab.SwiGLU, attention=Silent).transformer.blocks[1]
    assert (block.gate.weight == 0.01).all()
    assert not block.self_attention.out.weight.any()
    gated = language_model(attention=mylab.Gated).state_dict()
    assert all(torch.equal(weight, gated[name]) for name, weight in language_model().state_dict().items())


# No fast path bypasses an override


@pytest.mark.parametrize(
    ("classes", "uses_the_cache"),
    [
        ({"attention": mylab.Gated}, True),
        ({"attention": mylab.Windowed}, True),
        ({"block": mylab.SwiGLU}, True),
        ({"block": mylab.Shifting}, True),
        ({"model": mylab.Capped}, True),
        ({"model": mylab.Capped, "variant": CodeLanguageModel}, True),
        ({"attention": mylab.IgnoresTheCache}, False),
        ({"attention": mylab.WindowedOnlyInTraining}, False),
        ({"block": mylab.Convolving}, False),
    ],
    ids=lambda value: "-".join(cls.__name__ for cls in value.values()) if isinstance(value, dict) else "",
)
@torch.no_grad()
def test_decoding_gives_what_the_teacher_forced_pass_gives(classes, uses_the_cache):
    lm = language_model(**classes)
    lm.fast = True
    for weight in [*lm.parameters(), *lm.buffers()]:
        weight += 0.1 * torch.randn_like(weight)
    context = Context(torch.randn(2, 3, 32), torch.ones(2, 3, dtype=torch.bool))
    prefix = torch.randint(24, (2, 4, 3))
    steps = []
    with lm.transformer.register_forward_pre_hook(lambda _, arguments: steps.append(arguments[0].shape[1])):
        new = continue_tokens(lm, prefix, 20, context, Sampling(temperature=0, guidance=3), torch.Generator())
    assert (steps[-1] == 1) == uses_the_cache

    tokens = torch.cat([prefix, new], 2)
    guided = torch.lerp(lm.teacher_forced_logits(tokens, None), lm.teacher_forced_logits(tokens, context), 3)
    assert torch.equal(guided.argmax(-1)[..., 3:], new)


def test_the_loss_is_that_of_an_overridden_forward_and_of_logits_that_a_subclass_changes():
    lm = language_model(model=mylab.Capped)
    output = lm.compute_predictions(TOKENS, None)
    expected = F.cross_entropy(lm.teacher_forced_logits(TOKENS, None).flatten(0, 2), TOKENS.flatten(), reduction="sum")
    torch.testing.assert_close(output.cross_entropy(), expected)
    assert output.states.shape == (1, 6, 32)

    output = language_model().compute_predictions(TOKENS, None)
    output.logits = torch.zeros(1, 4, 6, 24)
    assert output.cross_entropy().item() == pytest.approx(24 * np.log(24))


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_smaller_weights_keep_a_custom_models_results(custom_run, precision):
    plain, small = (audiotrain.load(custom_run, plugins=[mylab], precision=one) for one in ("float32", precision))
    expected = plain.lm(TOKENS, None)
    assert (small.lm(TOKENS, None) - expected).norm() < 0.05 * expected.norm()
    assert not isinstance(small.lm.transformer.blocks[0].narrow, Int8Linear)
    assert small.generate(duration=0.1, conditions={"loudness": torch.ones(5, 1)}).any()


# Fine-tuning


def test_a_fine_tune_swaps_a_class_in_and_its_new_parameters_train_under_lora(cli, songs, trained):
    command = ("solver=musicgen/mini", *BRIEF, f"dset={songs}", f"init_from={trained}", "lora.rank=2", *EVERYTHING)
    printed = cli(*command, "run_dir=whole")
    assert "model.attention is now mylab.Gated" in printed
    assert "self_attention.gate" in printed
    cli(*command, "run_dir=run", "trainer.max_steps=2")
    cli(*command, "run_dir=run")
    assert_same_weights("whole", "run")

    audiotrain.export("run", "adapter", adapter=True, plugins=[mylab])
    unmerged = open_model("adapter", plugins=[mylab]).eval()
    block = unmerged.lm.transformer.blocks[0]
    assert torch.equal(block.up.weight, audiotrain.load(trained).lm.transformer.blocks[0].up.weight)
    assert block.self_attention.gate.item() != pytest.approx(0.3, abs=1e-4)
    assert (block.gate.weight != 0.01).any()
    assert unmerged.conditioner.projection("loudness").weight.any()
    torch.testing.assert_close(audiotrain.load("run", plugins=[mylab]).lm(TOKENS, None), unmerged.lm(TOKENS, None))


@pytest.mark.slow
def test_a_fine_tune_of_a_custom_model_inherits_its_classes_and_lora_keeps_their_biases(cli, songs, custom_run):
    command = ("solver=musicgen/mini", *BRIEF, f"dset={songs}", f"init_from={custom_run}", "run_dir=run", "lora.rank=2")
    assert "--plugin mylab" in cli(*command, code=2)
    cli(*command, "--plugin", "mylab", "optim.lr=1e-20", "trainer.max_steps=2")
    cli(*command, "--plugin", "mylab", "optim.lr=1e-20")
    assert "model.lm.transformer.blocks.0.gate.lora_in" in checkpoint("run")["state_dict"]
    base, tuned = (audiotrain.load(run, plugins=[mylab]) for run in (custom_run, "run"))
    assert tuned.custom_parts() == base.custom_parts()
    torch.testing.assert_close(tuned.lm(TOKENS, None), base.lm(TOKENS, None))
    other = "conditioners.loudness._target_=mylab.Position"
    assert "cannot be changed in a fine-tune" in cli(*command, "--plugin", "mylab", "run_dir=other", other, code=2)


def test_a_new_conditioner_changes_nothing_at_the_first_step(train, trained):
    train(f"init_from={trained}", "optim.steps=1", run="plain")
    train(f"init_from={trained}", "optim.steps=1", LOUDNESS, "conditioners.position._target_=mylab.Position")
    assert metrics("run", "train/ce") == metrics("plain", "train/ce")


# Losses


def test_weights_scale_the_gradient_and_not_what_is_logged(train):
    train("optim.steps=1", run="plain")
    train("optim.steps=1", "losses.ce.weight=0.5", "losses.z._target_=mylab.ZLoss", "losses.z.weight=0")
    assert metrics("run", "train/ce") == metrics("plain", "train/ce")
    assert metrics("run", "grad_norm")[0][1] == pytest.approx(metrics("plain", "grad_norm")[0][1] / 2)
    assert metrics("run", "train/z")[0][1] > np.log(32) ** 2 / 2


@pytest.mark.slow
def test_a_loss_with_parameters_is_not_needed_for_loading_and_cannot_join_a_resumed_run(train):
    train("losses.probe._target_=mylab.Probe")
    assert not audiotrain.load("run").losses
    printed = train("losses.probe._target_=mylab.Probe", "losses.more._target_=mylab.Probe", "optim.steps=5", code=2)
    assert "losses" in printed
    assert "damaged" not in printed


# Frame conditioners


@pytest.fixture(scope="module")
def swells(tmp_path_factory):
    """A tone that is loud or quiet at random, for a fifth of a second at a time."""
    folder = tmp_path_factory.mktemp("swells")
    for number in range(8):
        audio.write(folder / f"{number}.wav", swell(np.random.default_rng(number).integers(2, size=12)), 32000)
    return folder


def swell(is_loud):
    gains = np.repeat(np.where(is_loud, 0.4, 0.02), 6400)
    return (gains * np.sin(2 * np.pi * 400 * np.arange(len(gains)) / 32000)).astype(np.float32)


class LoudOrQuiet(audiotrain.Codec):
    """No frame hints at the next, so only a condition can tell the model what comes."""

    sample_rate, hop, codebooks, codebook_size = 32000, 6400, 1, 2

    def encode(self, audio):
        return (audio.unflatten(1, (-1, self.hop)).std(2) > 0.1).long()[:, None]

    def decode(self, tokens):
        return torch.stack([torch.from_numpy(swell(row[0])) for row in tokens])


@pytest.mark.slow
@pytest.mark.usefixtures("own_registry")
def test_a_model_follows_a_tensor_or_a_recording_past_its_window_and_also_plays_without(cli, swells):
    audiotrain.register("codec", "loud_or_quiet")(LoudOrQuiet)
    command = [setting for setting in train_command(swells, "run", LOUDNESS) if not setting.startswith("codec.")]
    cli(*command, "codec=loud_or_quiet", "optim.steps=40", "optim.lr=1e-2", "cache.variants=1", "generate.lm.temp=0")
    pattern = [1, 0, 0, 1, 1, 0, 1, 0, 1, 1, 1, 0]
    audio.write("guide.wav", swell(pattern), 32000)
    cli("generate", "run", "--plugin", "mylab", "--condition", "loudness=guide.wav", "--out", "a.wav")
    model = audiotrain.load("run", plugins=[mylab])
    assert model.to_tokens(audio.read("a.wav", 32000)).tolist() == [pattern]
    features = mylab.Loudness().extract(torch.from_numpy(swell(pattern)), 32000, 12)
    assert model.generate_tokens("", conditions={"loudness": features}, prompt_audio=swells / "0.wav").tolist() == [
        pattern
    ]
    assert model.generate().any()
    command = ("generate", "run", "--plugin", "mylab", "--condition", "loudness=guide.wav", "--out", "guide.wav")
    assert "would replace" in cli(*command, code=2)


@pytest.mark.parametrize("cache", ["true", "false"])
def test_a_crop_has_the_features_of_its_own_augmented_audio_and_of_its_place_in_the_whole_clip(swells, cache):
    conditioners = (LOUDNESS, "conditioners.position._target_=mylab.Position")
    job = audiotrain.build(overrides=train_command(swells, "run", *conditioners, f"cache.use={cache}"))
    batches = job.datamodule.batches
    framing = batches.source.framing
    segments = [segment for step in range(3) for segment in batches.segments(step)]
    assert len({segment.audio.speed for segment in segments}) > 1
    for segment in segments:
        features = batches.source.full_prompt(segment).features
        window = framing.read(segment.audio, segment.first, segment.frames)
        heard = framing.augmented([window], batches.augmentation, torch.device("cpu"))[0, 0]
        expected = mylab.Loudness().extract(heard, 32000, window.frames)[window.keep.start : window.keep.stop]
        np.testing.assert_allclose(features["loudness"][1 : segment.frames], expected[1:], atol=0.02)
        angle = 2 * np.pi * segment.first / framing.frames(segment.audio)
        assert features["position"][0] == pytest.approx([np.sin(angle), np.cos(angle)], abs=1e-5)


@pytest.mark.slow
def test_features_are_extracted_again_only_after_the_code_or_the_arguments_change(songs, monkeypatch):
    def entries_after(source, *more):
        lab = ModuleType("lab")
        exec(source, vars(lab))
        monkeypatch.setitem(sys.modules, "lab", lab)
        settings = ("conditioners.position._target_=lab.Position", "cache.path=cache", "cache.variants=1")
        audiotrain.build(overrides=train_command(songs, "run", *settings, *more))
        return sum(path.stat().st_size for path in Path("cache/v1/conditions").glob("*.index"))

    source = Path(mylab.__file__).read_text()
    first = entries_after(source)
    assert entries_after(source, "conditioners.position.dropout=0.5") == first
    assert entries_after(source, "conditioners.position.cycles=3") == 2 * first
    assert entries_after(source.replace("angles.sin()", "angles.tanh()")) == 3 * first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("result", "words"),
    [(lambda frames: torch.ones(frames), "not the shape"), (lambda frames: torch.zeros(frames, 1).log(), "infinity")],
)
def test_features_that_cannot_be_used_are_refused_with_their_class_and_file(train, monkeypatch, result, words):
    monkeypatch.setattr(mylab.Loudness, "extract", lambda self, samples, rate, frames: result(frames))
    printed = train(LOUDNESS, "cache.use=false", code=2)
    assert ".wav, Loudness.extract must return" in printed
    assert words in printed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"conditions": {"loudnes": torch.ones(9, 1)}}, "Did you mean loudness"),
        ({"conditions": {"loudness": torch.ones(9)}}, r"\[frames, 1\], not the shape \[9\]"),
        ({"conditions": {"loudness": torch.ones(9, 1)}, "duration": 1}, "has 9 frames.* needs 50"),
        ({"conditions": {"loudness": "gone.wav"}}, "gone.wav"),
        ({"conditions": torch.ones(9, 1)}, "dictionary"),
    ],
)
def test_a_condition_that_cannot_be_used_is_explained(custom_run, options, words):
    with pytest.raises(audiotrain.UserError, match=words):
        audiotrain.load(custom_run, plugins=[mylab]).generate("flute", **options)


# Text encoders


def test_a_text_encoder_may_replace_the_main_one_read_a_column_or_read_the_caption_too(cli, train):
    encoders = [f"conditioners.{name}._target_=mylab.Bytes" for name in ("description", "genre", "second")]
    command = (*encoders, "conditioners.description.dim=4")
    assert "genre: from the column genre" in train(*command, "trainer.max_steps=2")
    train(*command)
    model = audiotrain.load("run", plugins=[mylab])
    assert (type(model.conditioner.text), model.conditioner.text.dim) == (mylab.Bytes, 4)
    assert model.context([Prompt("abc", {"genre": "folk"})]).mask.sum() == 3 + 4 + 3
    folk, jazz = (model.generate_tokens("a", conditions={"genre": genre}, seed=0) for genre in ("folk", "jazz"))
    assert not torch.equal(folk, jazz)
    assert "no key conditioners.description.width" in train(
        *command, "conditioners.description.width=1", run="x", code=2
    )


@pytest.mark.slow
def test_a_text_encoder_may_read_the_transcripts(train_voice):
    train_voice("conditioners.description._target_=mylab.Bytes", "speech.ctc_weight=1", "optim.steps=1")
    assert audiotrain.load("run", plugins=[mylab]).generate("abc", duration=0.2).any()


# A model that is not autoregressive


def test_a_masked_model_learns_samples_during_training_exports_and_generates(cli, train, swells):
    train("model._target_=mylab.Masked", "model.passes=3", "optim.steps=30", "generate.every_steps=30", dset=swells)
    losses = [loss for _, loss in metrics("run", "valid/ce")]
    assert losses[-1] < 0.9 * np.log(32)
    assert list(Path("run/samples").rglob("*.wav"))
    model = audiotrain.load(audiotrain.export("run", "export", plugins=[mylab]), plugins=[mylab])
    passes = []
    with model.lm.transformer.register_forward_hook(lambda *_: passes.append(1)):
        assert model.generate(duration=1.5, seed=0).shape == (48000,)
    assert len(passes) == 2 * 3  # For each of two windows.
    scores = json.loads(cli("evaluate", "run", "--plugin", "mylab", "--scorer", "none", "--limit", 2, "--json"))
    assert 1 < scores["real"]["perplexity"][0] < 32


@pytest.mark.parametrize(
    ("tokens", "words"),
    [(torch.zeros(1, 4, 3).long(), "gave 3"), (torch.full((1, 4, 5), 24), "codec lacks"), (1, "shape")],
)
def test_what_a_custom_generate_yields_is_checked(tokens, words):
    lm = language_model()
    lm.generate = lambda *_: [tokens]
    with pytest.raises(audiotrain.UserError, match=words):
        continue_tokens(lm, TOKENS, 5, None, Sampling(), None)


# Other processes


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", ["false", "true"])
def test_two_ranks_equal_one_and_resume(train, fsdp):
    settings = (*EVERYTHING, "optim.optimizer=adamw", "optim.lr=1e-3", "optim.adam.eps=1e-4")
    train(*settings, run="one")
    on_two = (*settings, "trainer.devices=2", f"fsdp.use={fsdp}", "dataset.micro_batch_size=1", *SAMPLES)
    train(*on_two, "trainer.max_steps=2")
    train(*on_two)
    assert_same_weights("one", "run", tolerance=1e-5)
    for name in ("train/ce", "train/z", "train/probe", "grad_norm"):
        assert dict(metrics("run", name)) == pytest.approx(dict(metrics("one", name)), rel=1e-4)
    assert type(audiotrain.load("run", plugins=[mylab]).lm.transformer.blocks[0]) is mylab.SwiGLU


@pytest.mark.slow
def test_the_server_plays_custom_and_masked_models_as_python_does(train, custom_run):
    train("model._target_=mylab.Masked", run="masked")
    with serving(custom_run, "masked", "--plugin", "mylab") as server:
        for name, run in (("run", custom_run), ("masked", "masked")):
            request = {"model": name, "input": "flute", "duration": 0.4, "seed": 1, "response_format": "wav"}
            served, _ = soundfile.read(io.BytesIO(server.get("/v1/audio/music", request)))
            expected = audiotrain.load(run, plugins=[mylab]).generate("flute", duration=0.4, seed=1)
            assert np.corrcoef(served, expected)[0, 1] > 0.99


@pytest.mark.slow
def test_importing_the_package_needs_no_torch_until_a_base_class_is_used():
    program = "import sys, audiotrain; assert 'torch' not in sys.modules; audiotrain.nn.Attention, audiotrain.Loss"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
