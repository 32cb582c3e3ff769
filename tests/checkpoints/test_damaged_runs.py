"""What people and crashes leave in a run's folder, and what changes under a run."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import RELEASE, assert_same_weights, checkpoint, finish, launch, small, tone, train_command
from lightning import Callback

import audiotrain
from audiotrain.utils.errors import UserError


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


def add_stray_byte(run):
    with open(run / "metrics.jsonl", "ab") as file:
        file.write(b'\xff\n[1]\n{"step": "x"}\n')
    return "metrics.jsonl"


def tear_an_evaluation(run):
    (run / "evaluations").mkdir()
    (run / "evaluations/step_000006_ema.json").write_text('{"step": 6, "wei')
    return "step_000006_ema.json"


def copy_samples(run):
    return shutil.copytree(run / "samples/step_000006", run / "samples/step_000006 copy").name


def misname_a_checkpoint(run):
    return shutil.copy(run / "checkpoints/step_000006.ckpt", run / "checkpoints/step_000009.ckpt").name


def test_stray_and_damaged_files_get_a_warning_and_every_command_still_works(cli, train, trained, run):
    names = [damage(run) for damage in (add_stray_byte, tear_an_evaluation, copy_samples, misname_a_checkpoint)]
    printed = cli("report", run) + cli("compare", run, trained) + cli("export", run, "model") + train("optim.steps=10")
    assert [name for name in names if name not in printed] == []
    assert "resuming from step 6" in printed
    assert checkpoint(run)["global_step"] == 10


@pytest.mark.slow
@pytest.mark.parametrize("start", ["scratch", "lora"])
def test_a_run_in_a_folder_whose_name_is_not_utf_8_resumes(train, cli, trained, start):
    run = os.fsdecode(b"caf\xe9")
    overrides = ["generate.every_steps=2", "logging.log_tensorboard=true"]
    overrides += [f"init_from={trained}", "lora.rank=2"] if start == "lora" else []
    train(*overrides, run=run)
    assert "resuming from step 4" in train(*overrides, "optim.steps=5", run=run)
    cli("report", run)
    cli("export", run, f"{run}/model")
    cli("generate", f"{run}/model", "--duration", "0.2", "--out", f"{run}/a.wav")


def test_tokens_that_are_overwritten_during_a_run_stop_it(songs):
    class Overwrite(Callback):
        def on_train_start(self, trainer, pl_module):
            for path in Path("cache").glob("v1/tokens/*/*.data"):
                with open(path, "r+b") as file:
                    file.write(bytes(path.stat().st_size))

    with pytest.raises(UserError, match="was changed or removed while this run was using it"):
        audiotrain.train(**small(songs, cache__path="cache", optim__steps=40), callbacks=[Overwrite()])


@pytest.mark.slow
def test_a_file_that_breaks_under_a_loader_worker_is_named_and_the_command_exits(songs):
    shutil.copytree(songs, "songs")
    settings = ("cache.use=false", "dataset.num_workers=1", "callbacks.breaks._target_=doubles.BreaksSongs")
    printed = finish(launch(*train_command("songs", "run", *settings)), code=2)
    assert re.search(r"Cannot read \S*songs/\d\.wav", printed.splitlines()[-1])


@pytest.mark.slow
def test_new_words_under_allow_change_are_learnt(train, cli, songs):
    shutil.copytree(songs, "songs")
    train(dset="songs")
    for path in Path("songs").glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"description": "a zither tune"}))
    train("optim.steps=5", "datasource.allow_change=true", dset="songs")
    assert "zither" not in cli("generate", "run", "--text", "a zither tune", "--duration", 0.1, "--out", "a.wav")
    assert "banjo" in cli("generate", "run", "--text", "a banjo tune", "--duration", 0.1, "--out", "a.wav")


@pytest.mark.slow
def test_the_average_includes_the_last_step_and_stopping_there_changes_nothing(train):
    schedule = ("optim.steps=25", "optim.ema.updates=10")
    train(*schedule, "trainer.max_steps=10")
    at_ten = checkpoint("run")["ema"]
    train(*schedule, "trainer.max_steps=19")
    assert not any(torch.equal(at_ten[name], weight) for name, weight in checkpoint("run")["ema"].items())
    train(*schedule)
    train(*schedule, run="unbroken")
    assert_same_weights("run", "unbroken")


@pytest.mark.slow
def test_a_released_run_keeps_its_clips_where_its_folder_now_reads_otherwise(cli):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    command = json.loads(Path("runs.json").read_text())["music"]
    tone("songs/...And Then/one.wav")  # That release passed over it.
    printed = cli(*command, "trainer.max_steps=4")
    assert "resuming from step 3" in printed
    assert "1 file added: ...And Then/one.wav" in printed
    assert "datasource.allow_change=true" in printed
    assert "perplexity" in cli("evaluate", "music", "--scorer", "none")

    before = checkpoint("music")["audiotrain"]["data"]["digest"]
    assert "resuming from step 4" in cli(*command, "datasource.allow_change=true")
    assert checkpoint("music")["audiotrain"]["data"]["digest"] != before
