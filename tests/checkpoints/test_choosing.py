from pathlib import Path

import pytest
import torch
from helpers import RELEASE

from audiotrain import UserError
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.reading import find_checkpoint, read_checkpoint

STORED = RELEASE / "music/checkpoints/step_000003.ckpt"


def make_run(losses, saved, name="run", **config):
    """A run with validation `losses` by step, and the release's checkpoint under each step in `saved`."""
    run = RunFolder(Path(name))
    run.checkpoints.mkdir(parents=True)
    checkpoint = read_checkpoint(STORED)
    checkpoint["audiotrain"]["config"] |= config
    for step in saved:
        torch.save(checkpoint | {"global_step": step}, run.checkpoint(step))
    for step, loss in losses.items():
        run.log({"step": step, "valid/ce": loss})
    return run


@pytest.fixture
def overfitted():
    """The lowest loss of all has no checkpoint, and the last checkpoint has no loss."""
    return make_run({1: 3.0, 2: 2.0, 3: 1.9, 4: 2.5}, saved=[1, 2, 4, 5])


@pytest.mark.parametrize(("which", "step"), [("last", 5), ("best", 2), (1, 1), ("4", 4), ("000004", 4)])
def test_a_checkpoint_is_chosen_by_name_or_step_without_a_note(overfitted, which, step, capsys):
    for folder in (overfitted.path, overfitted.checkpoints):
        path, checkpoint = find_checkpoint(folder, which)
        assert path == overfitted.checkpoint(step)
        assert checkpoint["global_step"] == step
    assert not capsys.readouterr().err


def test_the_default_is_the_best_that_can_be_read_with_a_note_unless_it_is_the_last(overfitted, capsys):
    assert find_checkpoint(overfitted.path)[0] == overfitted.checkpoint(2)
    (note,) = capsys.readouterr().err.splitlines()
    assert "using step 2" in note
    assert "--checkpoint last" in note

    falling = make_run({1: 2.0, 2: 1.9}, saved=[1, 2], name="falling")
    unvalidated = make_run({}, saved=[1, 2], name="unvalidated")
    for run in (falling, unvalidated):
        assert find_checkpoint(run.path)[0] == run.checkpoint(2)
    assert not capsys.readouterr().err

    overfitted.checkpoint(2).write_bytes(b"torn")
    assert find_checkpoint(overfitted.path)[0] == overfitted.checkpoint(4)


@pytest.mark.parametrize("which", [None, "best"])
def test_a_voice_is_chosen_by_its_error_and_one_that_logged_none_by_its_last_step(which):
    for name, errors, best in (("new", {1: 1.8, 2: 1.5, 3: 1.6}, 2), ("old", {}, 3)):
        run = make_run({1: 4.7, 2: 5.2, 3: 6.0}, saved=[1, 2, 3], name=name)
        run.log({"step": 3, "train/ce": 4.0, "train/duration": 0.1})
        for step, error in errors.items():
            run.log({"step": step, "valid/error": error})
        assert find_checkpoint(run.path, which)[0] == run.checkpoint(best)


def test_a_damaged_last_checkpoint_is_skipped_but_a_chosen_one_is_not(overfitted, capsys):
    overfitted.checkpoint(5).write_bytes(b"torn")
    assert find_checkpoint(overfitted.path, "last")[0] == overfitted.checkpoint(4)
    assert "skipped" in capsys.readouterr().err
    with pytest.raises(UserError, match="is damaged"):
        find_checkpoint(overfitted.path, 5)


@pytest.mark.parametrize(
    ("path", "which", "words"),
    [
        ("run", 3, "no checkpoint of step 3. Choose best, last or a saved step: 1, 2"),
        ("run", 0, "no checkpoint of step 0"),
        ("run", "best", "No checkpoint in run/checkpoints has a validation loss"),
        ("run", "bets", "must be best, last or a step"),
        ("run", -1, "must be best, last or a step"),
        ("run", True, "must be best, last or a step"),
        (STORED, "best", "is a single model"),
        (RELEASE / "music_export", "last", "is a single model"),
    ],
)
def test_a_choice_that_cannot_be_met_is_explained(path, which, words):
    make_run({}, saved=[1, 2])
    with pytest.raises(UserError, match=words):
        find_checkpoint(Path(path), which)


def test_resuming_takes_the_chosen_checkpoint_of_another_run(overfitted, capsys):
    branch = RunFolder(Path("branch"))
    assert branch.find_resume("run", "best").step == 2
    assert branch.find_resume("run").step == 5
    assert not capsys.readouterr().err


def test_a_run_goes_back_only_once_to_the_same_choice():
    run = make_run({}, saved=[1, 2, 3], resume_from="run", from_checkpoint=1)
    assert run.find_resume("run", "1").step == 3
    assert run.find_resume("run", 2).step == 2


def test_a_released_run_counts_as_having_gone_on_from_the_last(overfitted):
    branch = make_run({}, saved=[6], name="branch", resume_from="run")
    assert branch.find_resume("run").step == branch.find_resume("run", "last").step == 6
    with pytest.raises(UserError, match="holds another run"):
        branch.find_resume("run", "best")
