"""`solver._target_`: a researcher's own LightningModule gets everything that the built-in one has."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, checkpoint, metrics, train_command
from lightning.pytorch import Trainer

import audiotrain
from audiotrain.checkpoints.folder import RunFolder

# Several micro-batches, and a stop between two updates of the average.
HARD = ("optim.steps=6", "dataset.micro_batch_size=2", "optim.ema.updates=2", "valid.every_steps=3")
ADAMW = ("optim.optimizer=adamw", "optim.lr=1e-2")


def solver(name):
    return f"solver._target_=own_solvers.{name}"


def job_of(songs, name, *overrides):
    return audiotrain.build(overrides=train_command(songs, "run", solver(name), *overrides))


def assert_same_runs(run, other):
    assert_same_weights(run, other)
    states = [[one["state"] for one in checkpoint(name)["optimizer_states"]] for name in (run, other)]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    rows = [audiotrain.Run(name).metrics for name in (run, other)]
    losses = [
        [{key: row[key] for key in row if key.startswith(("train/", "lr", "grad"))} for row in one] for one in rows
    ]
    assert losses[0] == losses[1]


def test_a_subclass_that_overrides_nothing_trains_as_the_default_does(train):
    train(run="default")
    assert "own_solvers.Unchanged" in train(solver("Unchanged"))
    assert_same_runs("default", "run")
    assert metrics("run", "valid/ce") == metrics("default", "valid/ce")


@pytest.mark.parametrize(
    ("name", "more", "logged"),
    [
        ("Masked", ["solver.share=0.3"], ["train/masked", "train/loss", "valid/masked", "valid/loss"]),
        ("WithAHead", [], ["train/loss", "valid/ce"]),
        ("OwnScheduler", [], ["train/ce", "valid/ce"]),
        ("Bigram", ["cache.use=false"], ["train/next", "valid/loss"]),
        ("Autoencoder", ["autocast_dtype=bfloat16"], ["train/l1", "train/l2", "train/loss", "valid/loss"]),
        ("Adversarial", [], ["train/generator", "train/critic", "grad_norm_2", "valid/loss"]),
        ("PlainLightning", [], ["train/loss", "valid/loss"]),
    ],
)
def test_any_solver_logs_validates_keeps_a_best_step_and_resumes_exactly(train, name, more, logged):
    settings = (solver(name), *HARD, *more)
    train(*settings, "checkpoint.every_steps=3", run="whole")
    shutil.copytree("whole", "run", ignore=shutil.ignore_patterns("step_000006.ckpt"))
    assert "resuming from step 3" in train(*settings)
    assert_same_runs("whole", "run")
    for key in (*logged, "lr", "grad_norm", "time/step"):
        assert [step for step, _ in metrics("run", key)] == ([3, 6] if key.startswith("valid") else [1, 2, 3, 4, 5, 6])
    assert metrics("run", logged[-1]) == metrics("whole", logged[-1])
    assert audiotrain.Run("run").step == 6
    assert RunFolder(Path("run")).best() in (3, 6)


def test_arguments_are_checked_by_name_before_the_data_is_read(train):
    empty = Path("empty")
    empty.mkdir()
    assert "Did you mean solver.share?" in train(solver("Masked"), "solver.shar=1", dset=empty, code=2)
    assert "subclass of audiotrain.Solver" in train("solver._target_=torch.nn.Identity", dset=empty, code=2)


def test_a_solver_with_its_own_model_and_no_loss_is_refused(train):
    assert "override compute_losses or training_step" in train(solver("NoLoss"), code=2)


def test_a_solver_with_no_validation_loss_says_that_it_does_not_validate(train):
    assert "validation is off" in train(solver("NeverValidates"))


def test_a_solver_with_weights_outside_the_model_trains_them_and_its_model_still_generates(songs):
    job = job_of(songs, "WithAHead")
    before = job.solver.head.weight.clone()
    model = job.train().load()
    assert not torch.equal(job.solver.head.weight, before)
    assert model.generate("a flute tune", duration=0.1).any()


def test_losses_are_weighted_and_normalised_over_the_whole_step(train):
    settings = (solver("Autoencoder"), "solver.buffers=false", *ADAMW, "dataset.batch_size=5")
    train(*settings, run="one")
    train(*settings, "dataset.micro_batch_size=2")
    for name in ("train/loss", "valid/loss", "grad_norm"):
        assert dict(metrics("run", name)) == pytest.approx(dict(metrics("one", name)), rel=1e-4)
    last = audiotrain.Run("run").metrics[-1]
    for stage in ("train", "valid"):
        assert last[f"{stage}/loss"] == pytest.approx(last[f"{stage}/l1"] + 2 * last[f"{stage}/l2"])


def test_audio_batches_hold_the_clips_samples_and_need_no_codec(songs):
    settings = (
        "channels=2",
        "augment.speeds=[1]",
        "augment.transforms={shift:null,gain:null}",
        "dataset.batch_size=7",
        "cache.path=cache",
    )
    job = job_of(songs, "Autoencoder", *settings, "dataset.segment_duration=1.5", "dataset.sample_on_duration=false")
    batch = next(iter(job.datamodule.train_dataloader()))
    assert batch.audio.shape == (7, 2, 6000)
    assert batch.scored == 2 * batch.mask.sum() == 2 * batch.lengths.sum()
    assert not (batch.audio * ~batch.mask).any()
    row = int(batch.lengths.argmin())
    whole_clip = batch.clips[row].read(4000, channels=2)
    np.testing.assert_allclose(batch.audio[row, :, : batch.lengths[row]], whole_clip, atol=1e-6)
    assert not [*Path("cache").glob("*/codecs/*"), *Path("cache").glob("*/tokens/*")]


def test_what_needs_a_language_model_steps_aside_and_says_where_the_weights_are(train, cli, songs):
    settings = (
        solver("Autoencoder"),
        "generate.every_steps=2",
        "evaluate.every_steps=2",
        "dataset.micro_batch_size=auto",
    )
    printed = train(*settings, "logging.log_tensorboard=true") + train(*settings)
    assert "Next:" not in printed
    assert "Warning" not in printed
    assert not Path("run/samples").exists()
    assert not metrics("run", "flops")
    for command in (("generate", "run", "--out", "a.wav"), ("export", "run", "out"), ("evaluate", "run")):
        refusal = cli(*command, code=2)
        assert "own_solvers.Autoencoder" in refusal
        assert "state_dict" in refusal
        assert "damaged" not in refusal
    assert "valid/l1" in cli("compare", "run")
    cli("report", "run")

    trained = job_of(songs, "Autoencoder").model.state_dict()
    stored = checkpoint("run")
    torch.testing.assert_close({f"model.{name}": value for name, value in trained.items()}, stored["state_dict"])
    assert trained["1.num_batches_tracked"] == 4
    assert stored["ema"].keys() == {name for name in trained if name.endswith(("weight", "bias"))}


def test_a_checkpoint_of_another_model_is_refused_by_its_solvers_name(train):
    train(solver("Autoencoder"), "optim.steps=1")
    for change in ([solver("Autoencoder"), "solver.width=4"], []):
        printed = train(*change, code=2)
        assert "own_solvers.Autoencoder" in printed
        assert "damaged" not in printed


def test_doctor_tries_the_part_that_applies(songs):
    diagnosis = audiotrain.doctor(overrides=train_command(songs, "run", solver("Adversarial")))
    assert diagnosis.ok, str(diagnosis)
    assert "saving and resuming" in str(diagnosis)
    assert "generating" not in str(diagnosis)
    assert diagnosis.estimate.cache_bytes == 0 < diagnosis.estimate.seconds_per_step


def test_patience_stops_a_solver_of_ones_own(train):
    settings = (
        solver("Autoencoder"),
        *ADAMW,
        "optim.lr=0.9",
        "optim.steps=40",
        "valid.every_steps=1",
        "optim.patience=2",
    )
    assert "without a new best" in train(*settings)
    best_step, _ = min(metrics("run", "valid/loss"), key=lambda row: row[1])
    assert checkpoint("run")["global_step"] == best_step + 2


def test_two_optimizers_share_the_schedule_and_each_is_clipped_and_skipped_alone(train):
    every = (
        "checkpoint.every_steps=1",
        "checkpoint.keep_last=null",
        "optim.max_norm=0.01",
        "dataset.micro_batch_size=2",
    )
    printed = train(solver("Adversarial"), "solver.poison=2", *ADAMW, *every)
    assert "step 2 is skipped for optimizer 2" in printed
    assert "4 segments at once" in printed
    first, second = (checkpoint("run", step) for step in (1, 2))
    assert torch.equal(first["state_dict"]["critic.weight"], second["state_dict"]["critic.weight"])
    assert not torch.equal(first["state_dict"]["model.0.weight"], second["state_dict"]["model.0.weight"])
    for optimizer, peak in zip(first["optimizer_states"], (0.01, 0.04), strict=True):
        assert optimizer["param_groups"][0]["lr"] == pytest.approx(peak / 2)  # Half way through the warm-up.
        moments = [state["exp_avg"] for state in optimizer["state"].values()]
        assert torch.nn.utils.get_total_norm(moments) == pytest.approx(0.1 * 0.01, rel=1e-3)


def test_two_optimizers_count_one_step_under_a_bare_trainer(songs):
    job = job_of(songs, "Adversarial")
    Trainer(max_steps=3, logger=False, enable_checkpointing=False).fit(job.solver, datamodule=job.datamodule)
    assert job.model[1].num_batches_tracked == job.solver.global_step == 3


@pytest.mark.parametrize(
    ("interval", "rates"), [("step", [0.5, 0.25, 0.125, 0.0625]), ("epoch", [0.5, 0.5, 0.25, 0.25])]
)
def test_lightnings_own_scheduler_replaces_the_configured_schedule(train, interval, rates):
    settings = (solver("OwnScheduler"), f"solver.interval={interval}", "optim.updates_per_epoch=2")
    train(*settings, "trainer.max_steps=1")
    train(*settings)
    assert [rate for _, rate in metrics("run", "lr")] == rates


def test_fsdp_refuses_a_model_of_ones_own(train):
    assert "shards only the built-in" in train(solver("Autoencoder"), "trainer.devices=2", "fsdp.use=true", code=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Masked", "WithAHead", "Adversarial"])
def test_any_solver_resumes_exactly_on_two_ranks(train, name):
    settings = (solver(name), *HARD, "dataset.micro_batch_size=1", "trainer.devices=2", "checkpoint.keep_last=null")
    assert "2 x cpu with DDP" in train(*settings, "checkpoint.every_steps=3", run="whole")
    train(*settings, "resume_from=whole/checkpoints/step_000003.ckpt")
    assert_same_weights("whole", "run")
    assert audiotrain.Run("run").metrics[-1]["grad_norm"] == audiotrain.Run("whole").metrics[-1]["grad_norm"]


@pytest.mark.slow
def test_two_ranks_give_a_model_of_ones_own_the_gradient_of_one_device(train):
    settings = (solver("Autoencoder"), "solver.buffers=false", *ADAMW, "dataset.batch_size=5")
    train(*settings, run="one")
    train(*settings, "dataset.micro_batch_size=1", "trainer.devices=2")
    for name in ("train/loss", "valid/loss", "grad_norm"):
        assert dict(metrics("run", name)) == pytest.approx(dict(metrics("one", name)), rel=1e-4)
