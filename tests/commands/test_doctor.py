import json
import os
import shutil
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, STEREO_MELODY, finish, launch, speech_command, train_command, wait_for

import audiotrain
from audiotrain.nn.cpu_step import CpuStep

pytestmark = pytest.mark.slow


def everything(folder="."):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


def statuses(diagnosis):
    return {finding.name: finding.status for finding in diagnosis.checks}


def test_a_sound_job_passes_is_estimated_and_leaves_nothing(cli, songs, train):
    settings = ("optim.steps=40", "checkpoint.every_steps=20", "generate.every_steps=20", "transformer_lm.dim=128")
    report = json.loads(cli("doctor", *train_command(songs, "runs/a", *settings, "logger=csv"), "--json"))
    assert not list(Path().iterdir())
    assert report["ok"]
    assert report["versions"]["torch"] == torch.__version__
    assert report["devices"][0]["device"] == "cpu"
    names = {check["name"] for check in report["checks"]}
    assert names >= {"training", "saving and resuming", "generating", "training kernels", "decoding step"}

    estimate = report["estimate"]
    assert estimate["steps"] == 40
    assert estimate["seconds"] > estimate["seconds_by_part"]["steps"] > 0
    assert estimate["memory_bytes"] > estimate["checkpoint_bytes"]
    train(*settings)
    assert estimate["checkpoint_bytes"] == pytest.approx(Path("run/checkpoints/step_000040.ckpt").stat().st_size, 0.1)
    assert estimate["disk_bytes"] > sum(path.stat().st_size for path in Path("run/checkpoints").iterdir())


def test_only_a_few_clips_are_encoded_and_the_rest_are_estimated(recordings):
    settings = speech_command(recordings, "run", "cache.path=cache", "optim.steps=20", "valid.every_steps=20")

    def token_bytes():
        return sum(path.stat().st_size for path in Path("cache").glob("*/tokens/*/*.data"))

    estimate = audiotrain.doctor(overrides=settings).estimate
    encoded_for_the_trial = token_bytes()
    audiotrain.train(overrides=settings)
    assert encoded_for_the_trial < token_bytes() / 5
    assert estimate.disk_bytes == estimate.checkpoint_bytes + estimate.cache_bytes  # So short a job saves only once.
    assert estimate.cache_bytes == pytest.approx(token_bytes() - encoded_for_the_trial, rel=0.1)


def test_a_started_run_is_unchanged_and_its_remaining_steps_are_estimated(songs, train):
    train("optim.steps=20", "trainer.max_steps=4")
    before = everything()
    estimate = audiotrain.doctor(overrides=train_command(songs, "run", "optim.steps=20")).estimate
    assert estimate.steps == 16
    (refused,) = audiotrain.doctor(overrides=train_command(songs, "run", "transformer_lm.dim=64")).failures
    assert "set run_dir to a new folder" in refused.fix
    assert everything() == before


@pytest.mark.parametrize(
    ("setting", "failed", "fix"),
    [
        ("Album", "settings", "put quotes round that path"),
        ("trainer.accelerator=cuda", "settings", "no GPU is visible"),
        ("optim.lrr=1", "settings", "optim.lr"),
        ("dset=nowhere", "settings", "Give a folder"),
        ("datasource.min_duration=100", "data", "datasource."),
        ("transformer_lm.dim=1000000", "model", "smaller model"),
        ("callbacks.greedy._target_=doubles.Greedy", "training", "dataset.micro_batch_size=2"),
        ("callbacks.forgetful._target_=doubles.Forgetful", "saving and resuming", "state that it does not save"),
    ],
)
def test_what_fails_is_named_with_its_fix(cli, songs, setting, failed, fix):
    report = json.loads(cli("doctor", *train_command(songs, "run", setting), "--json", code=2))
    (failure,) = [check for check in report["checks"] if check["status"] == "failed"]
    assert (report["ok"], failure["name"]) == (False, failed)
    assert fix in failure["detail"] + failure["fix"]
    assert failure["fix"]
    assert not list(Path().iterdir())


def test_the_first_trials_model_is_freed_before_the_second_is_built(songs, monkeypatch):
    models, alive = [], []

    def build_model(*arguments, build=audiotrain.Solver.build_model):
        alive.append(sum(model() is not None for model in models))
        model = build(*arguments)
        models.append(weakref.ref(model))
        return model

    monkeypatch.setattr(audiotrain.Solver, "build_model", build_model)
    assert audiotrain.doctor(overrides=train_command(songs, "run")).ok
    assert alive == [0, 0]


def test_a_disk_that_is_too_small_fails(songs, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(1000, 0, 1000))
    assert [finding.name for finding in audiotrain.doctor(overrides=train_command(songs, "run")).failures] == ["disk"]


def test_a_model_that_would_be_killed_for_memory_is_not_tried(songs, monkeypatch):
    monkeypatch.setattr("audiotrain.commands.doctor.trial.memory_of", lambda device: 1000)
    diagnosis = audiotrain.doctor(overrides=train_command(songs, "run"))
    assert "dataset.micro_batch_size=auto" in diagnosis.failures[0].fix
    assert "training" not in statuses(diagnosis)


def test_a_fast_path_that_is_wrong_fails_the_job(songs, monkeypatch):
    right = CpuStep.__call__
    monkeypatch.setattr(CpuStep, "__call__", lambda *arguments: 1.01 * right(*arguments))
    (failure,) = audiotrain.doctor(overrides=train_command(songs, "run")).failures
    assert failure.name == "decoding step"


@pytest.mark.parametrize("family", ["melody", "parler"])
def test_other_model_families_pass(songs, recordings, family):
    parler = ["solver=tts", f"init_from={ROOT}/tests/stored/parler", f"dset={recordings}", "dataset.batch_size=2"]
    diagnosis = audiotrain.doctor(
        overrides=parler if family == "parler" else train_command(songs, "run", *STEREO_MELODY)
    )
    assert diagnosis.ok, str(diagnosis)


def test_a_job_with_the_users_own_classes_passes(songs):
    classes = ("model.attention._target_=mylab.Gated", "model._target_=mylab.Capped", "losses.z._target_=mylab.ZLoss")
    diagnosis = audiotrain.doctor(overrides=train_command(songs, "run", *classes, "losses.z.weight=1e-3"))
    assert diagnosis.ok, str(diagnosis)
    assert statuses(diagnosis)["training kernels"] == "ok"


@pytest.mark.parametrize(
    "setting",
    [f"solver._target_=own_solvers.{name}" for name in ("WithAHead", "Bigram", "Autoencoder")]
    + ["optim._target_=torch.optim.RMSprop"],
)
def test_a_job_with_the_users_own_solver_or_optimizer_passes(songs, setting):
    diagnosis = audiotrain.doctor(overrides=train_command(songs, "run", setting))
    assert diagnosis.ok, str(diagnosis)
    assert diagnosis.estimate.seconds > 0


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_an_error_in_a_class_from_an_installed_package_is_traced_to_its_line(songs, monkeypatch, method):
    Path("site").mkdir()
    lines = ["import audiotrain.nn", "class Broken(audiotrain.nn.Attention):", f"    def {method}(self, *args, **kw):"]
    package = f"broken_{method.strip('_')}"
    Path(f"site/{package}.py").write_text("\n".join([*lines, "        super().__init__(1 / 0)"]))
    monkeypatch.syspath_prepend(Path("site").absolute())
    monkeypatch.setattr("sysconfig.get_path", lambda name: "/")  # Every file then counts as installed.
    overrides = train_command(songs, "run", f"model.attention._target_={package}.Broken")
    (failure,) = audiotrain.doctor(overrides=overrides).failures
    assert f"Fix Broken.{method}, at line 4 of" in failure.fix


def test_a_lora_of_musicgen_in_bfloat16_on_two_ranks_passes(songs, musicgen_folder):
    settings = (f"dset={songs}", f"init_from={musicgen_folder}", "lora.rank=2", "dataset.segment_duration=0.4")
    printed = finish(launch("doctor", *settings, "autocast_dtype=bfloat16", "trainer.devices=2"))
    for line in ("2 x cpu with DDP", "ok       cached T5 states", "ok       mixed precision", "Time     about"):
        assert line in printed
    assert not list(Path().iterdir())


def test_one_long_recording_is_tried_on_an_excerpt(data, monkeypatch):
    monkeypatch.setattr("audiotrain.commands.doctor.trial.EXCERPT_SECONDS", 20)
    paths = sorted((data / "asterisk-en/audio").glob("conf-*.flac"))[5:25]
    sounds = [np.pad(soundfile.read(path)[0], (0, 12000)) for path in paths]
    Path("talk").mkdir()
    soundfile.write("talk/all.flac", np.concatenate(sounds), soundfile.info(paths[0]).samplerate)
    settings = {"datasource.label.asr": "openai/whisper-tiny", "speech.language": "en", "dataset.batch_size": 4}
    diagnosis = audiotrain.doctor("tts/voice", "talk", settings)
    assert diagnosis.ok, str(diagnosis)
    assert diagnosis.estimate.seconds_by_part["labelling"] > 0
    assert list(everything()) == [Path("talk/all.flac")]


def test_sigterm_leaves_nothing_behind(songs):
    process = launch("doctor", *train_command(songs, "run"))
    wait_for(lambda: list(Path().glob(".audiotrain-doctor-*/run")), process)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=120)
    assert process.returncode in (130, 143)
    assert not list(Path().iterdir())


class Mute(audiotrain.Codec):
    sample_rate, hop, codebooks, codebook_size = 8000, 160, 1, 4

    def encode(self, audio):
        return torch.zeros(len(audio), 1, audio.shape[1] // self.hop, dtype=torch.long)

    def decode(self, tokens):
        return torch.zeros(len(tokens), tokens.shape[2] * self.hop)


class Faulty(Mute):
    def fit(self, excerpts):
        return torch.ones(2, 3) @ torch.ones(2, 3)


def with_codec(songs, kind):
    settings = [setting for setting in train_command(songs, "run") if not setting.startswith("codec.")]
    return [*settings, f"codec={kind}"]


def test_a_codec_that_gives_silence_is_pointed_out(songs, own_registry):
    audiotrain.register("codec", "mute")(Mute)
    assert statuses(audiotrain.doctor(overrides=with_codec(songs, "mute")))["codec"] == "warning"


def test_an_error_in_a_plug_in_is_traced_to_its_line(songs, own_registry):
    audiotrain.register("codec", "faulty")(Faulty)
    (failure,) = audiotrain.doctor(overrides=with_codec(songs, "faulty")).failures
    assert failure.fix.startswith("Fix Faulty.fit, at line")
    assert "torch.ones(2, 3) @" in failure.traceback


def test_an_installed_plug_in_trains_on_two_ranks(songs, example_package):
    settings = [*with_codec(songs, "mulaw"), "dataset.segment_duration=0.05", "trainer.devices=2"]
    variables = os.environ | {"PYTHONPATH": f"{example_package}{os.pathsep}{os.environ['PYTHONPATH']}"}
    assert "2 x cpu with DDP" in finish(launch("doctor", *settings, env=variables))


def test_a_finished_run_gets_a_warning(songs, trained):
    diagnosis = audiotrain.doctor(overrides=train_command(songs, trained, "optim.steps=6"))
    assert "Raise optim.steps" in str(diagnosis)
