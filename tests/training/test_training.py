import json
import math
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import yaml
from helpers import assert_same_weights, checkpoint, finish, launch, make_songs, metrics, tone, train_command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import audiotrain
from audiotrain.nn.attention import Attention
from audiotrain.training.callbacks.schedule import CosineSchedule
from audiotrain.training.optimizers import orthogonalise

PLAIN = ("optim.optimizer=adamw", "optim.lr=1e-3")
# Five clips from 20 to 100 frames and one validation clip. On two ranks, one rank's last micro-batch is empty.
UNEVEN = (*PLAIN, "dataset.batch_size=5", "dataset.segment_duration=2", "valid.every_steps=2")


@pytest.mark.slow
def test_a_run_prints_a_summary_and_the_next_command_and_no_warnings(songs):
    printed = finish(launch(*train_command(songs, "run", "logging.log_tensorboard=true", "generate.every_steps=2")))
    starts = [line.split()[0] for line in printed.splitlines() if line[0] != " " and "% " not in line]
    assert starts == [
        "Data",
        "Condition",
        "Codec",
        "Model",
        "Training",
        "Device",
        "Run",
        "Disk",
        "Step",
        "Done",
        "Next:",
    ]
    assert "captions and tags (genre) on 7 of 7 clips" in printed
    assert "label artist: Ana, Bo" in printed


def test_a_run_folder_holds_config_metrics_samples_and_tensorboard(trained):
    assert yaml.safe_load((trained / "config.yaml").read_text())["optim"]["steps"] == 6
    for name in ("train/ce", "lr", "grad_norm", "time/step", "time/data_wait"):
        assert [step for step, _ in metrics(trained, name)] == [1, 2, 3, 4, 5, 6]
    assert [path.name for path in trained.glob("checkpoints/*")] == ["step_000006.ckpt"]
    assert soundfile.info(trained / "samples/step_000003/0001.wav").duration == 1
    board = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert [event.step for event in board.Audio("generated/0")] == [3, 6]
    assert board.Scalars("valid/ce")[0].value == pytest.approx(metrics(trained, "valid/ce")[0][1])


def test_the_loss_is_a_mean_over_real_tokens(trained):
    assert metrics(trained, "train/ce")[0][1] == pytest.approx(math.log(32), abs=0.4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lr"), [("adamw", 1e-2), ("dadam", 1), ("muon", 1e-2)])
def test_each_optimizer_learns(train, name, lr):
    train(f"optim.optimizer={name}", f"optim.lr={lr}", "optim.steps=100")
    losses = [loss for _, loss in metrics("run", "train/ce")]
    assert sum(losses[-10:]) / 10 < losses[0] - 0.7


def test_muon_evens_out_singular_values():
    for shape in ((2, 16, 64), (2, 64, 16)):
        values = torch.linalg.svdvals(orthogonalise(torch.randn(shape, generator=torch.manual_seed(0)) * 1e-3))
        assert 0.6 < values.min() < values.max() < 1.25


def test_the_schedule_warms_up_and_then_follows_a_cosine():
    rate = CosineSchedule(lr=2.0, steps=110, warmup=10, lr_min_ratio=0.1).rate
    assert [rate(done) for done in (0, 4, 9, 10, 60)] == pytest.approx([0.2, 1.0, 2.0, 2.0, 1.1])
    assert rate(109) == pytest.approx(0.2, abs=1e-3)
    assert CosineSchedule(lr=2.0, steps=110, warmup=10, scheduler=None).rate(3) == 2.0


def test_gradients_are_clipped_to_max_norm(train):
    train(*PLAIN, "optim.steps=1", "optim.max_norm=0.01")
    moments = [state["exp_avg"] for state in checkpoint("run")["optimizer_states"][0]["state"].values()]
    assert metrics("run", "grad_norm")[0][1] > 0.1
    assert torch.nn.utils.get_total_norm(moments) == pytest.approx(0.1 * 0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("override", "dtype"),
    [
        ("autocast_dtype=bfloat16", torch.bfloat16),
        pytest.param("callbacks.precision._target_=doubles.Float16OnCpu", torch.float16, marks=pytest.mark.slow),
    ],
)
def test_mixed_precision_autocasts_clips_true_gradients_and_resumes_exactly(train, override, dtype):
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: seen.add((module.training, out.dtype)) if isinstance(module, Attention) else None
    ):
        train(*PLAIN, override, "generate.every_steps=4")
    assert seen == {(True, dtype), (False, dtype), (False, torch.float32)}  # Steps, validation and samples.
    train(*PLAIN, run="full")
    assert metrics("run", "grad_norm")[0][1] == pytest.approx(metrics("full", "grad_norm")[0][1], rel=0.05)
    train(*PLAIN, override, "trainer.max_steps=2", run="halves")
    train(*PLAIN, override, run="halves")
    assert_same_weights("run", "halves")


def assert_same_gradients(run, other):
    for name in ("train/ce", "valid/ce", "grad_norm"):
        assert dict(metrics(run, name)) == pytest.approx(dict(metrics(other, name)), abs=1e-5)
    assert_same_weights(run, other, tolerance=1e-5)


def test_micro_batches_give_the_gradient_of_one_batch(train):
    train(*UNEVEN, run="one")
    train(*UNEVEN, "dataset.micro_batch_size=2", run="micro")
    assert_same_gradients("one", "micro")


@pytest.mark.slow
def test_two_ranks_give_the_gradient_of_one_batch(train, songs):
    train(*UNEVEN, run="one")
    printed = finish(launch(*train_command(songs, "ranks", *UNEVEN, "dataset.micro_batch_size=1", "trainer.devices=2")))
    assert printed.count("2 x cpu with DDP") == 1
    assert "Warning" not in printed
    assert_same_gradients("one", "ranks")


def test_validation_counts_updates_and_not_micro_batches(train):
    train("dataset.batch_size=3", "dataset.micro_batch_size=1", "valid.every_steps=5", "optim.steps=15")
    assert [step for step, _ in metrics("run", "valid/ce")] == [5, 10, 15]


def test_the_average_follows_its_warmed_up_decay_and_validation_does_not_swap_it(train):
    every = ("checkpoint.every_steps=1", "checkpoint.keep_last=null", "optim.ema.updates=2", "optim.steps=8")
    train(*every, "optim.ema.decay=0.2", "valid.every_steps=1")
    raw = {step: checkpoint("run", step)["state_dict"]["model.lm.heads.weight"] for step in range(1, 9)}
    expected = raw[2]
    for step, decay in ((4, 1 / 10), (6, 2 / 11), (8, 0.2)):
        expected = decay * expected + (1 - decay) * raw[step]
    torch.testing.assert_close(checkpoint("run")["ema"]["lm.heads.weight"], expected)
    assert not any(name.startswith("codec") for name in checkpoint("run")["ema"])
    train(*every, "optim.ema.use=false", "valid.every_steps=1", run="raw")
    assert torch.equal(checkpoint("raw")["state_dict"]["model.lm.heads.weight"], raw[8])
    same = [a == b for a, b in zip(metrics("run", "valid/ce"), metrics("raw", "valid/ce"), strict=True)]
    assert same == [True] * 2 + [False] * 6


@pytest.mark.slow
def test_samples_come_from_the_averaged_weights(train):
    train("generate.every_steps=20", "optim.steps=20", "generate.prompts=a flute tune", "seed=5")
    sample = soundfile.read("run/samples/step_000020/0000.wav")[0]
    ema, raw = (audiotrain.load("run", weights=w).generate("a flute tune", seed=5) for w in ("ema", "raw"))
    assert abs(sample - ema).max() < 1e-3 < abs(sample - raw).max()


@pytest.mark.parametrize("optimizer", [PLAIN, (), ("optim.optimizer=dadam", "optim.lr=1")])
def test_a_non_finite_gradient_is_skipped_counted_and_its_clips_named(train, songs, optimizer):
    printed = train(
        *optimizer,
        "callbacks.poison={_target_:doubles.Poison,steps:[2]}",
        "checkpoint.every_steps=1",
        "checkpoint.keep_last=null",
    )
    assert "step 2 is skipped" in printed
    assert str(songs) in printed
    assert metrics("run", "skipped") == [(2, 1)]
    assert "NaN" not in Path("run/metrics.jsonl").read_text()
    torch.testing.assert_close(checkpoint("run", 2)["state_dict"], checkpoint("run", 1)["state_dict"], atol=0, rtol=0)
    assert all(t.isfinite().all() for part in ("state_dict", "ema") for t in checkpoint("run")[part].values())


def test_several_non_finite_steps_in_a_row_stop_the_run(train):
    poison = "callbacks.poison={_target_:doubles.Poison,steps:[3,4]}"
    assert "2 steps in a row" in train(poison, "optim.max_skipped=2", "checkpoint.every_steps=2", code=2)
    assert checkpoint("run")["global_step"] == 2


def test_running_out_of_memory_names_the_setting_and_a_value(train):
    assert "dataset.micro_batch_size=2" in train("callbacks.greedy._target_=doubles.Greedy", code=2)


@pytest.mark.survives_errors
def test_a_failure_in_sampling_does_not_end_training(train):
    train("optim.steps=1", "generate.every_steps=0")
    Path("run/samples").write_text("in the way")
    assert "no samples at step 2" in train("generate.every_steps=2")
    assert checkpoint("run")["global_step"] == 4


@pytest.mark.parametrize(("count", "held"), [(1, "validation is off"), (2, "validation is off"), (15, "validation on")])
def test_a_few_clips_fill_a_batch_of_sixteen(train, count, held):
    assert held in train("dataset.batch_size=16", dset=make_songs(Path("few"), count))
    assert len(metrics("run", "train/ce")) == 4


def test_a_bare_folder_trains_an_unconditional_model_and_says_so(train, cli):
    tone("bare/a.flac", 2, 44100, 2)
    tone("bare/b.wav", 2)
    assert "unconditional" in train("conditioners.description.model=t5", dset="bare")
    assert not any("cross" in name or "conditioner" in name for name in checkpoint("run")["state_dict"])
    assert "the text has no effect" in cli("generate", "run", "--text", "calm", "--out", "a.wav")


@pytest.mark.slow
def test_a_label_steers_generation(train, cli):
    for artist, pitch in (("Low", 220), ("High", 1760)):
        Path("two").mkdir(exist_ok=True)
        soundfile.write(f"two/{artist}.wav", 0.3 * torch.sin(2 * torch.pi * pitch * torch.arange(8000) / 8000), 8000)
        Path(f"two/{artist}.json").write_text(f'{{"artist": "{artist}"}}')
    train("optim.steps=80", "optim.lr=2e-2", dset="two")
    for artist, pitch in (("Low", 220), ("High", 1760)):
        cli("generate", "run", "--label", f"artist={artist}", "--out", "a.wav", "--seed", 0)
        assert torch.fft.rfft(torch.tensor(soundfile.read("a.wav")[0])).abs().argmax() == pytest.approx(pitch, rel=0.25)


def test_a_label_that_no_clip_has_is_refused(train):
    assert "Did you mean artist?" in train("conditioners.labels.names=[artst]", code=2)


def test_sources_mix_by_weight(train, songs):
    tone("other/a.wav", 2)
    assert "training on 8 clips" in train("datasource.weights=[3,1]", dset=f"[{songs},other]")


@pytest.mark.slow
def test_a_failed_codec_download_names_the_spectral_codec_and_swaps_nothing(songs):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("empty").absolute())}
    printed = finish(launch("solver=musicgen", f"dset={songs}", "run_dir=run", env=offline), code=2)
    assert "Cannot download facebook/encodec_32khz" in printed
    assert "codec=spectral" in printed
    assert "Traceback" not in printed


def test_training_never_writes_to_its_data(train, songs):
    copy = shutil.copytree(songs, Path("copy"))
    before = {path: path.stat().st_mtime_ns for path in [copy, *copy.rglob("*")]}
    train(dset=copy)
    assert {path: path.stat().st_mtime_ns for path in [copy, *copy.rglob("*")]} == before


@pytest.mark.survives_errors
def test_a_failure_in_logging_does_not_end_training(train):
    assert "could not be logged" in train("loggers.broken._target_=doubles.BrokenLogger")
    assert len(metrics("run", "train/ce")) == 4


def test_every_logged_step_says_where_its_time_went(trained):
    for record in map(json.loads, (trained / "metrics.jsonl").read_text().splitlines()):
        parts = [record[f"time/{name}"] for name in ("data_wait", "forward", "backward", "optimizer")]
        assert min(parts) > 0
        assert sum(parts) <= record["time/step"]
        assert 1.6 <= record["audio_seconds_per_second"] * record["time/step"] <= 4.001  # Four segments of up to 1 s.
        assert record["utilisation"] > 0


@pytest.mark.slow
def test_a_run_that_waits_for_data_says_so_once_with_the_remedy(train):
    printed = train("optim.steps=25", "cache.use=false", f"augment.transforms.slow._target_={__name__}.Slow")
    assert printed.count("waiting for data. Set cache.use=true") == 1


class Slow:
    def __call__(self, audio, rate):
        time.sleep(0.03)
        return audio


def test_one_switch_writes_a_profiler_trace(train):
    train("profile=true", "optim.steps=7")
    names = [event.get("name", "") for event in json.loads(Path("run/trace.json").read_text())["traceEvents"]]
    assert np.char.startswith(names, "aten::_fused_adamw_").sum() == 3 * 2  # Two groups.
