"""Recordings with no transcripts: what is said before minutes go into labelling them."""

import shutil
from pathlib import Path

import pytest
from helpers import tone

import audiotrain

VOICE = ("solver=tts/voice", "dset=talk", "datasource.label.asr=openai/whisper-tiny")


@pytest.fixture(autouse=True)
def talk(own_folder):
    tone("talk/all.wav", seconds=5)


def test_check_says_that_training_will_label_them(cli):
    assert "will cut and transcribe them first" in cli("check", "talk", "solver=tts/voice")
    assert audiotrain.check("talk", "tts/voice").awaits_labels
    assert "No clip is usable" in cli("check", "talk", "solver=tts/voice", "datasource.label.use=false", code=2)


def test_a_missing_extra_is_named_before_anything_is_transcribed(cli, monkeypatch):
    monkeypatch.setattr("audiotrain.tasks.aligned_speech.VOICE_PACKAGES", ["not_installed"])
    assert ".[voice]" in cli(*VOICE, code=2)
    assert ".[voice]" in cli("doctor", *VOICE, code=2)
    assert not Path("runs").exists()


def test_they_are_not_labelled_into_a_run_of_other_recordings(cli, small_voice):
    shutil.copytree(small_voice, "run")
    assert "trained on other recordings" in cli(*VOICE, "run_dir=run", code=2)
    assert "trained on other recordings" in cli("doctor", *VOICE, "run_dir=run", code=2)
    assert not Path("run/labels").exists()


def test_another_recogniser_than_made_the_runs_table_is_said_to_be_unused(cli):
    table = Path("run/labels/talk/metadata.csv")
    table.parent.mkdir(parents=True)
    Path("run/.audiotrain-run").touch()
    table.write_text("file_name,text,labelled_by\ngone.wav,Hello.,model-labelled by openai/whisper-small\n")
    assert "whisper-tiny is not used" in cli(*VOICE, "run_dir=run", code=2)
    assert "is not used" not in cli(*VOICE, "run_dir=run", "datasource.label.asr=openai/whisper-small", code=2)
