"""The defaults that follow a CPU: bfloat16 where it has matrix units, and small fine-tunes."""

import pytest
import torch
from helpers import checkpoint, metrics, small

import audiotrain
from audiotrain.config.compose import compose_settings
from audiotrain.utils import devices


@pytest.fixture
def amx(monkeypatch):
    """Sets whether the processor has AMX. Narrow models count as wide, since bfloat16 is slow without it."""
    monkeypatch.setattr(devices, "MIN_BFLOAT16_WIDTH", 8)
    return lambda has_amx: monkeypatch.setattr(devices, "has_amx", lambda: has_amx)


@pytest.mark.parametrize(
    ("listed", "granted", "allowed", "width", "expected"),
    [
        (True, True, "ALL", 256, True),
        (True, True, "avx512_core_amx", 1024, True),
        (True, True, "ALL", 128, False),
        (True, True, "AVX512_CORE_BF16", 1024, False),
        (True, False, "ALL", 1024, False),
        (False, True, "ALL", 1024, False),
    ],
)
def test_bfloat16_needs_a_wide_model_and_usable_matrix_units(monkeypatch, listed, granted, allowed, width, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": listed})
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: granted)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", allowed)
    assert devices.bfloat16_is_faster(torch.device("cpu"), width) == expected


def test_with_matrix_units_a_run_is_in_bfloat16_follows_float32_and_resumes_exactly(train, amx):
    amx(True)
    assert "cpu, bfloat16" in train(run="whole")
    train("trainer.max_steps=2")
    assert "cpu, bfloat16" in train()
    torch.testing.assert_close(checkpoint("run")["state_dict"], checkpoint("whole")["state_dict"], atol=0, rtol=0)

    assert "cpu, float32" in train("autocast_dtype=float32", run="exact")
    rounded, exact = (dict(metrics(run, "train/ce")) for run in ("run", "exact"))
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("is_of_an_earlier_release", [False, True])
def test_a_float32_run_stays_so_where_a_new_run_would_take_bfloat16(train, amx, is_of_an_earlier_release):
    amx(False)
    run = "run/checkpoints/step_000002.ckpt"
    assert "cpu, float32" in train("trainer.max_steps=2")
    if is_of_an_earlier_release:
        stored = torch.load(run)
        del stored["audiotrain"]["dtype"]
        torch.save(stored, run)
    amx(True)
    assert "cpu, float32" in train()


def test_a_bfloat16_run_takes_float32_on_a_processor_without_matrix_units(train, amx):
    amx(True)
    train("trainer.max_steps=2")
    amx(False)
    assert "cpu, float32" in train()


def test_under_bfloat16_a_loras_base_is_narrowed_without_changing_the_result(songs, trained, amx):
    amx(True)
    settings = [f"dset={songs}", "solver=musicgen/mini", f"init_from={trained}", "lora.rank=2", "optim.steps=2"]
    settings += ["dataset.segment_duration=1", "dataset.batch_size=2", "generate.every_steps=0"]
    for base_dtype, held_as in (("auto", torch.bfloat16), ("float32", torch.float32)):
        job = audiotrain.build(overrides=[*settings, f"lora.base_dtype={base_dtype}", f"run_dir={base_dtype}"])
        job.train()
        assert job.model.lm.transformer.blocks[0].up.weight.dtype == held_as
        exported = audiotrain.export(job.model, f"{base_dtype}_adapter", adapter=True)
        assert audiotrain.load(exported.path).generate("a flute", duration=0.1).any()
    assert dict(metrics("auto", "train/ce")) == pytest.approx(dict(metrics("float32", "train/ce")), rel=1e-4)


@torch.no_grad()
def test_with_matrix_units_a_masked_pass_is_in_bfloat16_unless_float32_is_asked_for(trained, amx):
    tokens = torch.randint(8, (1, 4, 20))

    def states(has_amx, precision):
        amx(has_amx)
        lm = audiotrain.load(trained, precision=precision).lm
        return lm.bidirectional_states(tokens[:, :1].expand(-1, lm.codebooks, -1), None)

    exact = states(False, "auto")
    assert torch.equal(states(True, "float32"), exact)
    assert 0 < (states(True, "auto") - exact).norm() < 0.02 * exact.norm()


def test_a_fine_tune_on_a_cpu_has_small_batches_says_how_long_it_takes_and_keeps_them(cli, songs, trained):
    command = ["solver=musicgen", f"dset={songs}", f"init_from={trained}", "lora.rank=2", "generate.every_steps=0"]
    printed = cli(*command, "run_dir=run", "trainer.max_steps=4")
    assert "steps of 1 x 10 s" in printed
    assert "cpu_defaults=false gives" in printed
    assert "for 2 more steps of" in printed
    resumed = cli(*command, "run_dir=run", "trainer.max_steps=5")
    assert "steps of 1 x 10 s" in resumed
    assert "changed cpu_defaults" not in resumed

    for_a_gpu = audiotrain.build(overrides=[*command, "run_dir=other", "cpu_defaults=false"]).config.dataset
    assert (for_a_gpu.batch_size, for_a_gpu.segment_duration) == (16, 30)


def test_the_key_precision_is_answered_with_the_right_key(cli):
    assert "Use autocast_dtype" in cli("solver=musicgen/mini", "dset=demo", "precision=bf16", code=2)


def test_bfloat16_without_matrix_units_is_said_to_be_slow(train, monkeypatch):
    monkeypatch.setattr("audiotrain.training.callbacks.optimization.has_amx", lambda: False)
    assert "no AMX" in train("autocast_dtype=bfloat16", "trainer.max_steps=1")


def test_training_from_scratch_keeps_its_defaults_on_a_cpu(songs):
    assert not audiotrain.build(**small(songs)).config.cpu_defaults


@pytest.mark.parametrize(("solver", "batch"), [("magnet", (1, 10)), ("tts", (2, 20)), ("musicgen/mini", (8, 4))])
def test_each_solver_has_its_own_batches_for_a_cpu(solver, batch):
    dataset = compose_settings([f"solver={solver}", "init_from=base", "cpu_defaults=true"]).dataset
    assert (dataset.batch_size, dataset.segment_duration) == batch
