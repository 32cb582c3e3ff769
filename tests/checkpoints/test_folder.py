import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import RELEASE

from audiotrain import UserError
from audiotrain.checkpoints import folder
from audiotrain.checkpoints.folder import Run, RunFolder, find_base, is_run

RATE = 8000


@pytest.fixture
def run():
    Path("run").mkdir()
    return RunFolder(Path("run"))


def noise(seed):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, RATE // 10).astype(np.float32)


def results(step, wer, weights="ema"):
    scores = {"real": {"wer": 0}, "codec": {"wer": 0}, "model": {"wer": wer}}
    return {"step": step, "weights": weights, "clips": 4, "split": "valid", **scores}


def reference_at(run, step):
    return run.samples.reference(run.samples.at(step)[0])


@pytest.mark.slow
def test_looking_at_runs_imports_no_torch():
    code = "import sys, audiotrain.checkpoints.folder, audiotrain.commands.compare, audiotrain.metrics.base"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"], check=True)


def test_the_holder_of_a_folder_may_enter_again_and_still_keeps_others_out(run, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_WAIT_SECONDS", 0)
    with run.locked():
        with run.locked():
            pass
        with pytest.raises(UserError, match="Another job"), RunFolder(run.path).locked():
            pass
    with RunFolder(run.path).locked():
        pass


@pytest.mark.parametrize(("losses", "since"), [([], 0), ([3, 2], 0), ([3, 2, 2], 1), ([3, 1, 2, 1.5], 2)])
def test_validations_are_counted_from_the_lowest_loss(run, losses, since):
    for step, loss in enumerate(losses):
        run.log({"step": 2 * step, "train/ce": 1})
        run.log({"step": 2 * step + 1, "valid/ce": loss})
    assert run.validations_since_best() == since


def test_a_checkpoint_leads_to_its_run_and_its_base():
    checkpoint = RELEASE / "lora/checkpoints/step_000003.ckpt"
    assert RunFolder.of_checkpoint(checkpoint).path == RELEASE / "lora"
    assert RunFolder.of_checkpoint("checkpoints/an_export") is None
    assert find_base(checkpoint) == RELEASE / "lora/base.safetensors"
    assert find_base(RELEASE / "music/checkpoints/step_000003.ckpt") is None
    assert is_run(RELEASE / "lora")
    assert not is_run(RELEASE / "lora_export")


def test_scores_are_those_of_exactly_these_weights_on_held_out_audio(run):
    run.write_evaluation(results(1_000_000, 0.1))
    run.write_evaluation(results(200_000, 0.2))
    run.write_evaluation(results(3, 0.3), given=True)
    assert [kept["step"] for kept in run.evaluations()] == [200_000, 1_000_000]
    assert [kept["step"] for kept in run.evaluations(given=True)] == [3]
    assert run.scores(200_000, "ema")["model/wer"] == 0.2
    assert run.scores(200_000, "raw") == run.scores(3, "ema") == {}


def test_a_clip_is_stored_once_and_stays_with_its_prompt(run):
    for step in (1, 2):
        run.samples.write(step, 0, "a flute", noise(step), RATE)
        run.samples.write_reference(step, 0, noise(10), noise(11), RATE)
    run.samples.write(3, 0, "a flute", noise(3), RATE)
    assert sorted(path.name for path in Path("run/samples/step_000001").iterdir()) == ["0000.txt", "0000.wav"]
    assert sorted(Path("run/references").glob("*.wav")) == sorted(reference_at(run, 1))
    assert reference_at(run, 1) == reference_at(run, 2) == reference_at(run, 3)

    run.samples.write(4, 0, "typed by hand", noise(4), RATE)
    run.samples.write(5, 0, "a flute", noise(5), RATE)
    run.samples.write_reference(5, 0, noise(12), noise(13), RATE)
    assert reference_at(run, 4) is None
    assert reference_at(run, 5) not in (None, reference_at(run, 3))


def test_rewinding_leaves_nothing_of_later_steps_in_place(run):
    run.checkpoints.mkdir()
    for step in (1, 2):
        run.checkpoint(step).touch()
        run.log({"step": step})
        run.samples.write(step, 0, "a flute", noise(0), RATE)
        run.samples.write_reference(step, 0, noise(step), noise(step), RATE)
        run.write_evaluation(results(step, 0.1))
        run.write_evaluation(results(step, 0.1), given=True)
    run.rewind(1)
    assert run.steps() == run.samples.steps() == [1]
    assert list(run.records()) == [{"step": 1}]
    assert run.evaluations() == run.evaluations(given=True) == [results(1, 0.1)]
    assert sorted(Path("run/references").glob("*.wav")) == sorted(reference_at(run, 1))
    assert len(list(Path("run/superseded/1").iterdir())) == 5


def test_a_run_object_reads_its_folder_and_stands_for_its_path():
    shutil.copytree(RELEASE / "music", "music")
    run = Run("music")
    assert Path(run) == run.path == Path("music").absolute()
    assert run.step == 3
    assert [row["step"] for row in run.metrics] == [1, 2, 3]
    assert run.config["optim"]["lr"] == 0.006
    assert pickle.loads(pickle.dumps(run)) == run
    assert repr(run) == f"<Run {run.path}, at step 3>"
    with pytest.raises(UserError, match="not a run folder: it does not exist"):
        _ = Run("nowhere").step


def test_settings_that_cannot_be_read_are_explained(run):
    run.write_config("optim: [")
    with pytest.raises(UserError, match=r"Cannot read run/config\.yaml"):
        run.read_config()


@pytest.mark.slow
def test_a_quick_evaluation_does_not_replace_a_fuller_one(cli, trained, songs):
    run = RunFolder(shutil.copytree(trained, Path("run")))
    evaluate = ["evaluate", "run", "--scorer", "none", "--dset", songs]
    cli(*evaluate, "--limit", 2)
    full = json.loads(cli(*evaluate, "--json"))
    assert full["clips"] > 2
    assert "keeps its fuller evaluation" in cli(*evaluate, "--limit", 2)
    assert run.evaluations(given=True) == [full]


def test_on_as_many_clips_the_evaluation_with_more_measures_is_kept_or_else_the_newer():
    def keep(**scores):
        facts = {"step": 3, "weights": "ema", "clips": 9, "split": "validation"}
        run.write_evaluation(facts | {"real": scores, "codec": scores, "model": scores})

    run = RunFolder(Path("run"))
    keep(wer=0.3, mos=3.0)
    keep(wer=0.2)
    assert run.scores(3, "ema")["model/wer"] == 0.3
    keep(wer=0.1, mos=3.0)
    assert run.scores(3, "ema")["model/wer"] == 0.1
