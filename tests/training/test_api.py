"""`train`, `build`, `check`, `evaluate` and `export`, in the caller's process."""

import functools
import gc
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import SMALLEST, assert_same_weights, checkpoint, small, tone, train_command
from lightning.pytorch import Callback, Trainer

import audiotrain

SCRIPT = """
import os, sys, lightning, torch, audiotrain
from audiotrain.codec.spectral import Spectral

@audiotrain.register("codec", "in_main")
class InMain(Spectral):
    pass

class Ranks(lightning.Callback):
    def on_train_end(self, trainer, module):
        self.seen = trainer.world_size
        open(f"rank_{trainer.global_rank}", "a").write("x")

print("before")
before = dict(os.environ), torch.get_num_threads()
ranks = Ranks()
settings = [*sys.argv[1:], "trainer.devices=2", "callbacks.named._target_=__main__.Ranks"]
run = audiotrain.train(overrides=[*settings, "trainer.max_steps=2"], callbacks=[ranks])
run = audiotrain.build(overrides=settings).train()
assert before == (dict(os.environ), torch.get_num_threads()) and not torch.distributed.is_initialized()
print("after", run.step, ranks.seen, type(run.load().codec).__name__)
"""


class Signals(Callback):
    def __init__(self, number, times=1):
        self.number = number
        self.times = times

    def on_train_batch_start(self, trainer, *_):
        for _ in range(self.times if trainer.global_step == 1 else 0):
            signal.raise_signal(self.number)


class Fails(Callback):
    def on_validation_batch_start(self, *_):
        raise ZeroDivisionError


def global_state():
    return {
        "handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "random": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        "warnings": list(warnings.filters),
        "logging": [logging.getLogger(name).level for name in ("", "lightning", "lightning.pytorch", "hydra")],
        "transformers": (transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()),
        "gc": (gc.isenabled(), gc.get_freeze_count()),
    }


def test_train_returns_the_run_and_equals_the_command(train, songs):
    train(run="command")
    overrides = dict(setting.split("=") for setting in SMALLEST[1:])
    overrides = {key: int(value) for key, value in overrides.items() if value.isdigit()}
    overrides |= {"logging.log_tensorboard": False, "run_dir": Path("python")}
    run = audiotrain.train(solver="musicgen/mini", dset=songs, overrides=overrides)
    assert (run.path, run.step) == (Path("python").absolute(), 4)
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]
    assert run.load(checkpoint="best").origin["step"] == 4
    assert_same_weights("command", "python")


def test_build_shows_the_job_without_touching_the_run_folder_and_the_job_trains_once(songs):
    job = audiotrain.build(**small(songs))
    assert job.config.optim.steps == job.config["optim"]["steps"] == 4
    assert next(iter(job.datamodule.train_dataloader())).tokens.shape[:2] == (4, 4)
    assert not Path("run").exists()
    assert job.train().step == 4
    with pytest.raises(audiotrain.UserError, match="trains once"):
        job.train()


def test_a_job_constructs_one_trainer_and_a_finished_run_builds_no_model(songs, monkeypatch):
    calls = []

    def count(owner, name):
        method = getattr(owner, name)

        @functools.wraps(method)
        def counted(*arguments, **options):
            calls.append(name)
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(Trainer, "__init__")
    count(audiotrain.Solver, "build_model")
    audiotrain.build(**small(songs)).train()
    assert calls == ["__init__", "build_model"]
    audiotrain.train(**small(songs))
    assert calls[2:] == ["__init__"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"trainer__max_time": "soon"}, "trainer.* settings cannot work"),
        ({"trainer__devices": 0}, "trainer.* settings cannot work"),
        ({"trainer__accelerator": "abacus"}, "trainer.* settings cannot work"),
        ({"trainer__devices": 2, "trainer__strategy": "ddp_spawn"}, "is not supported"),
    ],
)
def test_a_mistake_in_the_trainers_options_is_raised_before_the_data_is_read(mistake, words):
    Path("empty").mkdir()
    with pytest.raises(audiotrain.UserError, match=words):
        audiotrain.train(**small("empty", **mistake))


@pytest.mark.slow
def test_a_built_job_trains_under_its_trainers_options(songs):
    class Looks(Callback):
        def on_train_start(self, *_):
            self.deterministic = torch.are_deterministic_algorithms_enabled()

    looks = Looks()
    settings = small(songs, trainer__deterministic="true", trainer__max_time="00:00:00:01", optim__steps=9999)
    assert audiotrain.build(**settings, callbacks=[looks]).train().step < 9999
    assert looks.deterministic


def test_a_job_does_not_overwrite_what_another_trained_since_it_was_built(songs):
    job = audiotrain.build(**small(songs))
    audiotrain.train(**small(songs, optim__steps=6))
    with pytest.raises(audiotrain.UserError, match="Another job has trained"):
        job.train()
    assert audiotrain.Run("run").step == 6


def test_check_returns_the_clips_and_problems_and_raises_if_none_is_usable(songs):
    tone(shutil.copytree(songs, Path("songs")) / "bare.wav")
    audit = audiotrain.check("songs")
    assert (len(audit.clips), [problem.reason for problem in audit.problems]) == (9, ["no caption"])
    assert "9 usable" in str(audit)
    assert len(audiotrain.check("songs", solver="tts").clips) < 9
    with pytest.raises(audiotrain.UserError, match="9 too short"):
        audiotrain.check("songs", overrides={"datasource.min_duration": 60})


def test_evaluate_takes_a_run_or_a_loaded_model_and_returns_the_scores(trained):
    run = audiotrain.Run(shutil.copytree(trained, "run"))
    scores = audiotrain.evaluate(run, scorer="none")
    assert len(scores["model"]["perplexity"]) == 4
    assert "codec round trip" in str(scores)
    assert audiotrain.evaluate(run.load(), scorer="none") == scores
    with pytest.raises(audiotrain.UserError, match="already loaded"):
        audiotrain.evaluate(run.load(), checkpoint="best")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"solver": "musicgen/mni", "dset": "demo"}, "musicgen/mini"),
        ({"dset": "nowhere"}, "does not exist"),
        ({"dset": "demo", "overrides": {"optim.lrr": 1}}, "optim.lr"),
        ({"dset": "demo", "callbacks": [Signals]}, "instance"),
        ({}, "There is no data"),
    ],
)
@pytest.mark.parametrize("function", ["train", "build"])
def test_a_mistake_raises_a_user_error(function, arguments, words):
    with pytest.raises(audiotrain.UserError, match=words):
        getattr(audiotrain, function)(**arguments)


@pytest.mark.slow
def test_every_call_leaves_the_process_as_it_found_it(songs, request):
    def calls(run):
        yield audiotrain.check(songs)
        yield audiotrain.build(**small(songs, run))
        yield audiotrain.train(**small(songs, run, trainer__deterministic="true", generate__every_steps=4))
        yield audiotrain.evaluate(run, scorer="none")
        yield audiotrain.export(run, f"{run}-export")
        yield audiotrain.load(f"{run}-export")
        yield audiotrain.compare(run)
        with pytest.raises(ZeroDivisionError):
            audiotrain.train(**small(songs, run, optim__steps=5), callbacks=[Fails()])
        yield audiotrain.train(**small(songs, run, optim__steps=5))  # The failure has let go of the folder.

    list(calls("first"))  # Libraries set things up as they are first imported.
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, previous))
    before = global_state()
    for result in calls("second"):
        assert global_state() == before, result


def test_ctrl_c_saves_and_raises_keyboard_interrupt(songs):
    with pytest.raises(KeyboardInterrupt):
        audiotrain.train(**small(songs), callbacks=[Signals(signal.SIGINT)])
    assert checkpoint("run")["global_step"] == 2


def test_a_second_ctrl_c_raises_at_once_and_ctrl_c_still_works(songs):
    with pytest.raises(KeyboardInterrupt):
        audiotrain.train(**small(songs), callbacks=[Signals(signal.SIGINT, times=2)])
    assert not list(Path("run").glob("checkpoints/*"))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_its_step_reaches_the_callers_handler_and_exits(songs, request, capsys, number):
    saved_by_then = []
    previous = signal.signal(number, lambda *_: saved_by_then.append(checkpoint("run")["global_step"]))
    request.addfinalizer(lambda: signal.signal(number, previous))
    with pytest.raises(SystemExit, match=str(128 + number)):
        audiotrain.train(**small(songs), callbacks=[Signals(number)])
    assert saved_by_then == [2]
    assert f"Stopped by {number.name}" in capsys.readouterr().out


def test_a_thread_can_train(songs):
    thread = threading.Thread(target=audiotrain.train, kwargs=small(songs))
    thread.start()
    thread.join()
    assert checkpoint("run")["global_step"] == 4


@pytest.mark.slow
def test_a_script_with_no_guard_trains_twice_on_two_devices_with_its_own_classes(songs):
    Path("script.py").write_text(SCRIPT)
    settings = [word for word in small(songs)["overrides"] if not word.startswith("codec")]
    command = [sys.executable, "script.py", *settings, "codec=in_main", "codec.codebook_size=32", "codec.mels=60"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("before") == 1
    assert done.stdout.endswith("after 4 2 InMain\n")
    assert Path("rank_0").read_text() == Path("rank_1").read_text() == "xxx"


@pytest.mark.slow
def test_a_mistake_on_another_rank_is_raised_in_the_caller(songs):
    with pytest.raises(audiotrain.UserError, match="only the second rank"):
        audiotrain.train(**small(songs, trainer__devices=2, callbacks__picky___target_="doubles.RefusesSecondRank"))


def test_a_callback_that_cannot_be_copied_to_other_ranks_is_refused(songs):
    callback = Callback()
    callback.lock = threading.Lock()
    with pytest.raises(audiotrain.UserError, match="cannot be copied"):
        audiotrain.train(**small(songs, trainer__devices=2), callbacks=[callback])


WITHOUT_A_GUARD = """
import multiprocessing, sys
import audiotrain
from audiotrain.codec.spectral import Spectral

@audiotrain.register("codec", "in_main")
class InMain(Spectral):
    pass

print("the script has started")
multiprocessing.set_start_method(sys.argv[1], force=True)
audiotrain.train(overrides=sys.argv[2:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_a_script_without_a_main_guard_trains_with_loader_workers(train, songs, start_method):
    Path("script.py").write_text(WITHOUT_A_GUARD)
    settings = train_command(songs, "workers", "dataset.num_workers=1", "codec._target_=__main__.InMain")
    done = subprocess.run([sys.executable, "script.py", start_method, *settings], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the script has started") == 1
    assert "Warning" not in done.stderr
    train()
    assert_same_weights("run", "workers")
