import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from helpers import assert_same_weights, checkpoint, finish, launch, metrics, tone, train_command, wait_for

from audiotrain.checkpoints.folder import RunFolder

HARD = ("optim.steps=10", "transformer_lm.dropout=0.1", "dataset.micro_batch_size=2", "optim.ema.updates=3")
EVERY = ("checkpoint.every_steps=2", "checkpoint.keep_last=null")


def steps_saved(run="run"):
    return [int(path.stem[5:]) for path in sorted(Path(run).glob("checkpoints/*.ckpt"))]


def logged(run, steps):
    path = Path(run, "metrics.jsonl")
    return lambda: path.exists() and path.read_text().count("\n") >= steps


@pytest.mark.parametrize(
    "more", [(), ("optim.optimizer=adamw",), ("optim.optimizer=dadam", "optim.lr=1"), ("cache.use=false",)], ids=str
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


def test_resume_from_branches_into_a_new_folder_but_never_over_another_run(train):
    train(*EVERY, run="first")
    train("resume_from=first/checkpoints/step_000002.ckpt", run="branch")
    assert_same_weights("first", "branch")
    assert "holds another run" in train("resume_from=branch", run="first", code=2)


@pytest.mark.parametrize("change", ["transformer_lm.dim=64", "codec.mels=48", "optim.optimizer=adamw"])
def test_another_model_in_the_same_folder_is_refused(train, change):
    train()
    printed = train(change, "optim.steps=6", code=2)
    assert change.partition("=")[0] in printed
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


def test_a_second_job_in_the_same_folder_is_refused(songs):
    with RunFolder(Path("run")).locked():
        assert "Another job" in finish(launch(*train_command(songs, "run")), code=2)


def test_a_failed_save_is_explained_and_harms_no_earlier_checkpoint(train, songs):
    train()

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    printed = finish(launch(*train_command(songs, "run", "optim.steps=6"), preexec_fn=little_room), code=2)
    assert "Cannot write run/checkpoints/step_000006.ckpt" in printed
    assert os.listdir("run/checkpoints") == ["step_000004.ckpt"]
    assert checkpoint("run")["global_step"] == 4


def test_a_killed_run_ends_on_the_same_weights_and_metrics(train, songs):
    settings = (*HARD, "optim.steps=40", "checkpoint.every_steps=3")
    train(*settings, run="whole")
    process = launch(*train_command(songs, "run", *settings))
    wait_for(logged("run", 8), process)
    process.kill()
    process.communicate()
    assert "resuming" in train(*settings)
    assert_same_weights("whole", "run")
    assert metrics("run", "train/ce") == metrics("whole", "train/ce")


def test_ctrl_c_saves_and_says_how_to_continue(songs):
    process = launch(*train_command(songs, "run", "optim.steps=9999", "dataset.num_workers=1"), start_new_session=True)
    wait_for(logged("run", 2), process)
    os.killpg(process.pid, signal.SIGINT)  # As a terminal does: to the loader's workers too.
    assert "The same command continues" in finish(process, code=130)
    assert steps_saved() == [metrics("run", "train/ce")[-1][0]]


def test_sigterm_to_one_rank_saves_on_all_and_the_run_resumes_on_one(train, songs):
    settings = ("optim.steps=60", "optim.optimizer=adamw", "optim.lr=1e-3")
    process = launch(*train_command(songs, "run", *settings, "trainer.devices=2"))
    wait_for(logged("run", 2), process)
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(children[0]), signal.SIGTERM)
    assert "Stopped by SIGTERM" in finish(process, code=143)
    assert steps_saved()[0] < 60
    train(*settings)
    train(*settings, run="whole")
    assert dict(metrics("run", "train/ce")) == pytest.approx(dict(metrics("whole", "train/ce")), abs=1e-4)
