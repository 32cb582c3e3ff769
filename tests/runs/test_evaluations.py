import json
import shutil
from pathlib import Path

from audiotrain.checkpoints.folder import RunFolder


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
