"""The masked model, as a network and through a run's whole life."""

import ast
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, SMALLEST, assert_same_weights, metrics, train_command
from serving import serving
from torch.nn import functional as F

import audiotrain
from audiotrain.commands.main import main
from audiotrain.nn import Context, Sampling, TransformerConfig
from audiotrain.plugins.magnet.model import Magnet

PACKAGE = ROOT / "audiotrain/plugins/magnet"
MINI = ("solver=magnet/mini", "model.decoding_steps=[3,2]")
SIZE = 24


def magnet(layers=2, **options):
    torch.manual_seed(0)
    size = TransformerConfig(32, layers, 4)
    lm = Magnet(size, 4, SIZE, True, delay_pattern=[0] * 4, **{"decoding_steps": [4, 2]} | options)
    if lm.conv_context:
        torch.nn.init.normal_(lm.conv.weight, std=0.3)
    return lm.eval()


def random_tokens(rows, frames, seed=0):
    return torch.randint(SIZE, (rows, 4, frames), generator=seeded(seed))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def text_states(rows):
    return Context(torch.randn(1, 3, 32, generator=seeded(1)).expand(rows, -1, -1), torch.ones(rows, 3).bool())


@pytest.fixture(scope="module")
def masked_run(songs, tmp_path_factory, shared_cache):
    """Tests must not change it."""
    run = tmp_path_factory.mktemp("magnet") / "run"
    assert main(train_command(songs, run, *MINI, "generate.every_steps=4")) == 0
    return run


# The network


@pytest.mark.parametrize(("stage", "last_changed"), [(0, 19), (1, 3), (3, 3)])
@torch.no_grad()
def test_only_the_first_stage_attends_to_the_whole_clip(stage, last_changed):
    lm, tokens, stages = magnet(layers=1, subcodes_context=3), random_tokens(1, 20), torch.tensor([stage])
    other = tokens.clone()
    other[0, 0, 0] += 1
    change = (lm.stage_states(tokens, stages, None) - lm.stage_states(other, stages, None)).abs().amax(-1)[0]
    assert change.nonzero().flatten().tolist() == list(range(last_changed + 1))


@torch.no_grad()
def test_restricted_attention_still_sees_a_prefix():
    lm, tokens = magnet(layers=1, subcodes_context=1), random_tokens(1, 20)
    contexts = [
        text_states(1)._replace(prefix=torch.randn(1, 2, 32), prefix_mask=torch.ones(1, 2).bool()) for _ in "ab"
    ]
    one, other = (lm.stage_states(tokens, torch.tensor([2]), context) for context in contexts)
    assert ((one - other).abs().amax(-1) > 1e-4).all()


@pytest.mark.parametrize("gap_prob", [0, 0.5])
def test_training_scores_spans_of_one_stream_at_the_stated_rate(gap_prob):
    lm, tokens = magnet(span_len=4, gap_prob=gap_prob, first_stage_prob=0.4).train(), random_tokens(600, 30)
    stages, frames = lm.draw_masks(tokens)
    assert frames.float().mean() / 4 == pytest.approx(lm.scored_share, rel=0.08)
    assert (stages == 0).float().mean() == pytest.approx(0.4 + 0.6 / 4, abs=0.06)
    scored = lm.compute_predictions(tokens[:20], None).mask
    assert torch.equal(scored, F.one_hot(stages[:20], 4).bool()[..., None] & frames[:20, None])
    if not gap_prob:  # Only an end may cut a span short.
        rows = ["".join(map(str, row)) for row in frames.int().tolist()]
        assert min(len(run) for row in rows for run in row.strip("1").split("0") if run) == 4


@pytest.mark.parametrize("is_training", [True, False])
def test_the_model_never_reads_what_it_must_predict(is_training):
    lm, tokens = magnet(conv_context=2).train(is_training), random_tokens(6, 20)
    drawn = lm.draw_masks(tokens)
    lm.draw_masks = lambda _: drawn
    output = lm.compute_predictions(tokens, None)
    for stream in range(4):
        hidden = output.mask & (torch.arange(4) == stream)[:, None]
        is_later = (torch.arange(4) > stream)[:, None]
        other = lm.compute_predictions(torch.where(hidden | is_later, (tokens + 1) % SIZE, tokens), None)
        assert torch.equal(output.logits[hidden], other.logits[hidden])


@pytest.mark.parametrize("is_training", [True, False])
def test_a_rows_loss_does_not_depend_on_its_batch_or_its_padding(is_training):
    lm, tokens = magnet(conv_context=2, gap_prob=0.5).train(is_training), random_tokens(6, 20)
    lengths = [20, 13, 7, 2, 1, 0]
    for row, length in zip(tokens, lengths, strict=True):
        row[:, length:] = lm.padding_token
    alone = [lm.loss(row[None, :, : max(length, 1)], None) for row, length in zip(tokens, lengths, strict=True)]
    output = lm.compute_predictions(tokens, None)
    torch.testing.assert_close(output.cross_entropy(), sum(alone))
    from_logits = F.cross_entropy(output.logits.flatten(0, 2), output.targets.flatten(), reduction="sum")
    torch.testing.assert_close(from_logits, sum(alone))


def test_validation_scores_every_stream_under_masks_that_no_seed_changes():
    lm, tokens = magnet(), random_tokens(2, 20)
    first = lm.compute_predictions(tokens, None).mask
    torch.manual_seed(5)
    lm.step_seed = 7
    assert torch.equal(first, lm.compute_predictions(tokens, None).mask)
    assert first.any(2).all()


def test_infill_keeps_the_other_tokens_and_gives_each_row_what_it_gives_alone():
    lm, tokens = magnet(order_noise=2, conv_context=2), random_tokens(3, 20)
    masked = torch.zeros_like(tokens).bool()
    masked[0, :, 4:14] = masked[1, 2:, 1::2] = True
    filled = lm.infill(tokens, masked, text_states(3), Sampling(), [seeded(row) for row in range(3)])
    assert torch.equal(filled[~masked], tokens[~masked])
    assert filled.max() < SIZE
    assert (filled != tokens)[masked].float().mean() > 0.8
    for row in range(3):
        alone = lm.infill(tokens[None, row], masked[None, row], text_states(1), Sampling(), seeded(row))
        assert torch.equal(alone[0], filled[row])
    ignored = lm.infill(tokens.masked_fill(masked, 0), masked, text_states(3), Sampling(), list(map(seeded, range(3))))
    assert torch.equal(ignored, filled)


def test_each_pass_keeps_its_likeliest_spans_while_guidance_and_temperature_fall(monkeypatch):
    lm, passes = magnet(decoding_steps=[3, 1], min_cfg_coef=2), []
    sureness = torch.tensor([1.0, 6, 2, 5, 3, 4]).repeat_interleave(3) / 10

    def guided_logits(tokens, stage, context, guidance):
        passes.append((stage, guidance, (tokens[0, stage, ::3] == SIZE).nonzero().flatten().tolist()))
        return F.pad(sureness[None, :, None], (0, SIZE - 1))

    monkeypatch.setattr(lm, "_guided_logits", guided_logits)
    next(lm.generate(random_tokens(1, 0), 18, None, Sampling(temperature=3, top_k=1, guidance=10), seeded(0)))
    stages, guidances, open_spans = zip(*passes, strict=True)
    assert stages == (0, 0, 0, 1, 2, 3)
    assert guidances == pytest.approx([10, 2 + 8 * 3**0.5 / 2, 6, 10, 10, 10])
    assert open_spans[:3] == ([0, 1, 2, 3, 4, 5], [0, 2, 3, 4, 5], [0, 2, 4])
    assert lm._annealed(Sampling(temperature=3), 2 / 3).temperature == pytest.approx(1)


@pytest.mark.slow
def test_it_learns_to_fill_a_gap_from_the_tokens_round_it():
    lm = magnet(layers=1, conv_context=2, gap_prob=0.5).train()
    clips = torch.arange(SIZE).view(6, 4, 1).expand(-1, -1, 12)  # Each holds one chord.
    optimizer = torch.optim.Adam(lm.parameters(), 1e-2)
    for lm.step_seed in range(200):
        optimizer.zero_grad()
        lm.loss(clips, None).backward()
        optimizer.step()
    masked = (torch.arange(12) >= 6).expand_as(clips)
    assert torch.equal(lm.eval().infill(clips, masked, None, Sampling(temperature=0), seeded(0)), clips)


# A run


def test_a_run_makes_samples_exports_and_generates_without_naming_a_plug_in(cli, masked_run):
    assert list(masked_run.glob("samples/**/*.wav"))
    cli("export", masked_run, "export")
    assert json.loads(Path("export/config.json").read_text())["classes"]["model"]["kind"] == "magnet"
    cli("generate", "export", "--text", "flute", "--duration", 2.3, "--out", "a.wav")
    assert soundfile.info("a.wav").frames == 2.3 * 32000
    for library in ("transformers", "audiocraft"):
        assert "its model is audiotrain.plugins.magnet" in cli("export", masked_run, "out", "--format", library, code=2)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_past_the_window_a_stream_and_a_batch_give_a_seeds_own_tokens(masked_run, precision):
    model = audiotrain.load(masked_run, precision=precision)
    tokens = model.generate_tokens("flute", duration=1.7, seed=4)
    assert torch.equal(torch.cat([chunk.tokens for chunk in model.stream("flute", duration=1.7, seed=4)], 1), tokens)
    if precision == "float32":
        batch = model.generate_tokens(["flute", "flute"], duration=1.7, seed=3)
        assert torch.equal(batch[1], tokens)
        assert not torch.equal(batch[0], tokens)


def test_a_prompt_is_continued(masked_run, songs):
    model = audiotrain.load(masked_run)
    one, other = (model.generate_tokens(prompt_audio=songs / f"{n}.wav", duration=0.4, seed=0) for n in (6, 7))
    assert one.shape == (4, 20)
    assert not torch.equal(one, other)


@pytest.mark.slow
def test_evaluate_scores_every_codebook_of_even_one_clip(cli, masked_run):
    shutil.copytree(masked_run, "run")
    scores = json.loads(cli("evaluate", "run", "--scorer", "none", "--limit", 1, "--json"))
    assert min(scores["real"]["perplexity"]) > 5


@pytest.mark.slow
def test_resuming_is_exact_and_micro_batches_change_nothing(train):
    settings = (*MINI, "optim.optimizer=adamw", "optim.lr=1e-3", "optim.adam.eps=1e-4")
    train(*settings, run="whole")
    train(*settings, "trainer.max_steps=2")
    train(*settings)
    assert_same_weights("whole", "run")
    train(*settings, "dataset.micro_batch_size=1", run="split")
    assert_same_weights("whole", "split", tolerance=1e-5)
    for name in ("train/ce", "valid/ce"):
        assert dict(metrics("split", name)) == pytest.approx(dict(metrics("whole", name)), rel=1e-4)


@pytest.mark.slow
def test_a_lora_makes_it_stereo(cli, train, masked_run):
    train(*MINI, f"init_from={masked_run}", "lora.rank=2", "channels=2")
    cli("export", "run", "adapter", "--adapter")
    assert audiotrain.load("adapter").generate("flute", duration=0.2).shape == (2, 6400)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.span_len=0", "model.span_len=0 cannot work: it must be a whole number of 1 or more"),
        ("model.decoding_steps=20", "it must be a list"),
        ("model.gap_prob=2", "a number from 0 to 1"),
        ("codebooks_pattern.modeling=delay", "codebooks_pattern.modeling=parallel"),
    ],
)
def test_a_setting_that_cannot_work_is_named(train, setting, words):
    assert words in train(*MINI, setting, code=2)


@pytest.mark.slow
def test_bars_and_loops_are_exact_and_the_server_plays_what_python_does(cli):
    cli(*SMALLEST, *MINI, "dset=demo", "run_dir=run")
    model = audiotrain.load("run")
    slow, fast = (model.generate_tokens(bpm=bpm, duration=1, seed=0) for bpm in (80, 150))
    assert not torch.equal(slow, fast)
    assert model.generate("flute", bpm=128, bars=1, loop=True, seed=1).shape == (60000,)
    with serving("run") as server:
        request = {"input": "flute", "duration": 1.4, "seed": 1, "response_format": "wav"}
        served, _ = soundfile.read(io.BytesIO(server.get("/v1/audio/music", request)))
    streamed = np.concatenate([chunk.samples for chunk in model.stream("flute", duration=1.4, seed=1)])
    assert np.corrcoef(served, streamed)[0, 1] > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", ["false", "true"])
def test_two_ranks_equal_one(train, fsdp):
    settings = (*MINI, "optim.optimizer=adamw", "optim.lr=1e-3", "optim.adam.eps=1e-4")
    train(*settings, run="one")
    train(*settings, "trainer.devices=2", f"fsdp.use={fsdp}")
    assert_same_weights("one", "run", tolerance=1e-5)


@pytest.mark.slow
def test_the_full_recipe_trains_on_encodec_and_t5(cli, songs, encodec_folder, t5_folder):
    parts = (f"compression_model_checkpoint={encodec_folder}", f"conditioners.description.t5.name={t5_folder}")
    small = ("model=tiny", "dataset.segment_duration=0.4", "dataset.batch_size=2", "optim.steps=2")
    cli("solver=magnet", f"dset={songs}", "run_dir=run", *parts, *small, "conditioners.melody.use=true")
    assert audiotrain.load("run").generate("flute", duration=0.2, melody=songs / "7.wav").shape == (6400,)


# It is a plug-in like any other


def test_it_imports_only_public_names_and_the_core_never_imports_it():
    public = {"audiotrain": audiotrain.__all__, "audiotrain.nn": audiotrain.nn.__all__}
    for path in PACKAGE.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert not any(name.name.startswith("audiotrain") for name in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("audiotrain"):
                assert {name.name for name in node.names} <= set(public[node.module])
    sources = [path for path in ROOT.glob("audiotrain/**/*.py") if PACKAGE not in path.parents]
    assert [path.name for path in sources if "plugins.magnet" in path.read_text()] == ["registry.py"]


def test_a_copy_under_another_name_trains_the_same_weights(cli, train, masked_run, monkeypatch):
    shutil.copytree(PACKAGE, "my_magnet")
    monkeypatch.syspath_prepend(Path.cwd())
    train(*MINI, "solver._target_=my_magnet.solver.MagnetSolver", "model._target_=my_magnet.model.Magnet")
    assert_same_weights(masked_run, "run")
    assert "--plugin my_magnet.model" in cli("generate", "run", "--out", "a.wav", code=2)
    copy = audiotrain.load("run", plugins=["my_magnet.model"])
    assert type(copy.lm).__module__ == "my_magnet.model"
    assert torch.equal(*(model.generate_tokens("flute", seed=0) for model in (copy, audiotrain.load(masked_run))))
