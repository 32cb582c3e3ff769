import os
import resource
import shutil
from pathlib import Path

import pytest
from helpers import assert_same_weights, checkpoint, metrics, tone

import audiotrain
from audiotrain.checkpoints import folder

HARD = ("optim.steps=10", "transformer_lm.dropout=0.1", "dataset.micro_batch_size=2", "optim.ema.updates=3")
EVERY = ("checkpoint.every_steps=2", "checkpoint.keep_last=null")


def steps_saved(run="run"):
    return [int(path.stem[5:]) for path in sorted(Path(run).glob("checkpoints/*.ckpt"))]


@pytest.mark.parametrize(
    "more",
    [
        (),
        pytest.param(("optim.optimizer=adamw", "cache.use=false"), marks=pytest.mark.slow),
        pytest.param(("optim.optimizer=dadam", "optim.lr=1"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_ten_steps_equal_four_then_six_with_any_workers(train, more):
    train(*HARD, *more, run="whole")
    train(*HARD, *more, "trainer.max_steps=4", "dataset.num_workers=2")
    assert "resuming from step 4" in train(*HARD, *more, "dataset.num_workers=2")
    assert_same_weights("whole", "run")
    assert metrics("run", "train/ce") == metrics("whole", "train/ce")


def test_the_same_command_with_more_steps_continues_and_prints_the_difference(train):
    train()
    assert "already at step 4" in train()
    assert "changed optim.steps: 4 -> 6" in train("optim.steps=6", "optim.adam.weight_decay=0.3")
    assert [step for step, _ in metrics("run", "train/ce")] == [1, 2, 3, 4, 5, 6]
    assert checkpoint("run")["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0.3


def test_resume_from_picks_a_checkpoint_and_sets_later_ones_aside(train):
    train(*EVERY, "optim.steps=6")
    again = (*EVERY, "resume_from=run/checkpoints/step_000002.ckpt", "optim.lr=1e-4")
    assert "resuming from step 2" in train(*again, "optim.steps=3")
    assert steps_saved() == [2, 3]
    assert {path.name for path in Path("run/superseded/1").iterdir()} >= {"step_000004.ckpt", "step_000006.ckpt"}
    assert "resuming from step 3" in train(*again, "optim.steps=4")
    assert [step for step, _ in metrics("run", "train/ce")] == [1, 2, 3, 4]


@pytest.mark.slow
def test_resume_from_branches_into_a_new_folder_but_never_over_another_run(train):
    train(*EVERY, run="first")
    train("resume_from=first/checkpoints/step_000002.ckpt", run="branch")
    assert_same_weights("first", "branch")
    assert "holds another run" in train("resume_from=branch", run="first", code=2)


def test_another_model_in_the_same_folder_is_refused(train):
    train()
    changes = ("transformer_lm.dim=64", "codec.mels=48", "optim.optimizer=adamw")
    printed = train(*changes, "optim.steps=6", code=2)
    assert all(change.partition("=")[0] in printed for change in changes)
    assert "run_dir" in printed


def test_moved_data_resumes_and_changed_data_needs_consent(train, songs):
    train()
    assert "resuming" in train("optim.steps=5", dset=shutil.copytree(songs, "moved"))
    tone("moved/new.wav")
    assert "data has changed" in train("optim.steps=6", dset="moved", code=2)
    assert "changed data" in train("optim.steps=6", "datasource.allow_change=true", dset="moved")


def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_used(train):
    train(*EVERY, run="whole")
    newest = shutil.copytree("whole", Path("run")) / "checkpoints/step_000004.ckpt"
    newest.write_bytes(newest.read_bytes()[:9000])
    assert "step_000004.ckpt is damaged" in train(*EVERY)
    assert_same_weights("whole", "run")


def test_the_best_checkpoint_is_kept_and_the_newest_resumed(train):
    often = ("checkpoint.every_steps=2", "valid.every_steps=2", "checkpoint.keep_last=2")
    train(*often)
    train(*often, "optim.steps=10", "optim.lr=0.9", "optim.ema.use=false")
    best = min(metrics("run", "valid/ce"), key=lambda pair: pair[1])[0]
    assert best < 8
    assert steps_saved() == [best, 8, 10]
    assert "resuming from step 10" in train(*often, "optim.steps=11")


def test_checkpoints_are_also_saved_by_the_clock(train):
    train("checkpoint.every_minutes=1e-9", "checkpoint.keep_last=null")
    assert steps_saved() == [1, 2, 3, 4]


def test_a_second_job_in_the_same_folder_is_refused(train, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_WAIT_SECONDS", 0)
    with folder.RunFolder(Path("run")).locked():
        assert "Another job" in train(code=2)


def test_a_failed_save_is_explained_and_harms_no_earlier_checkpoint(train):
    train()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        printed = train("optim.steps=6", code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write run/checkpoints/step_000006.ckpt" in printed
    assert os.listdir("run/checkpoints") == ["step_000004.ckpt"]
    assert checkpoint("run")["global_step"] == 4


def test_a_flipped_byte_in_a_checkpoints_weights_is_noticed(train):
    train("checkpoint.every_steps=2")
    newest = Path("run/checkpoints/step_000004.ckpt")
    content = bytearray(newest.read_bytes())
    content[content.index(checkpoint("run")["ema"]["lm.heads.weight"].numpy().tobytes()[:64]) + 9] ^= 1
    newest.write_bytes(content)
    printed = train("checkpoint.every_steps=2")
    assert "step_000004.ckpt is damaged" in printed
    assert "resuming from step 2" in printed


# At this rate the model learns its seven clips by heart within the run.
OVERFITS = ("optim.steps=400", "optim.lr=5e-2", "valid.every_steps=5", "optim.patience=3")


@pytest.mark.slow
def test_a_run_that_overfits_stops_keeps_its_best_step_and_stays_stopped(train):
    assert "without a new best" in train(*OVERFITS)
    best_step, _ = min(metrics("run", "valid/ce"), key=lambda row: row[1])
    assert checkpoint("run")["global_step"] == best_step + 3 * 5 < 400
    assert audiotrain.load("run").origin["step"] == best_step
    again = train(*OVERFITS)
    assert "raise optim.patience" in again
    assert "generate run --text" in again

    train(*OVERFITS, f"trainer.max_steps={best_step + 5}", run="halves")
    train(*OVERFITS, run="halves")
    assert_same_weights("run", "halves")

    train(*OVERFITS, "optim.patience=4")
    assert checkpoint("run")["global_step"] > best_step + 3 * 5


def test_patience_with_no_validation_clips_says_so(train):
    assert "optim.patience has no effect" in train("optim.patience=2", "datasource.valid_fraction=0")
