"""Recordings with no transcripts: what is said before minutes go into labelling them."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import checkpoint, metrics, tone

import audiotrain
from audiotrain import audio
from audiotrain.checkpoints.clip_lists import read_clip_list
from audiotrain.utils.errors import UserError

VOICE = ("solver=tts/voice", "dset=talk", "datasource.label.asr=openai/whisper-tiny")


@pytest.fixture(autouse=True)
def talk(own_folder):
    tone("talk/all.wav", seconds=5)


def test_check_says_that_training_will_label_them(cli):
    assert "will cut and transcribe them first" in cli("check", "talk", "solver=tts/voice")
    assert audiotrain.check("talk", "tts/voice").awaits_labels
    assert "No clip is usable" in cli("check", "talk", "solver=tts/voice", "datasource.label.use=false", code=2)


def test_a_missing_extra_is_named_before_anything_is_transcribed(cli, monkeypatch):
    monkeypatch.setattr("audiotrain.data.review.VOICE_PACKAGES", ["not_installed"])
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
    table.write_text(
        "file_name,text,labelled_by\n../../../talk/all.wav,Hello.,model-labelled by openai/whisper-small\n"
    )
    assert "whisper-tiny is not used" in cli(*VOICE, "run_dir=run", "datasource.min_duration=9", code=2)
    same = "datasource.label.asr=openai/whisper-small"
    assert "is not used" not in cli(*VOICE, "run_dir=run", "datasource.min_duration=9", same, code=2)


def test_a_recording_that_is_too_long_for_its_transcript_is_said_to_be_so_and_is_cut_by_it(cli, monkeypatch):
    tone("talk/all.wav", seconds=618, rate=2000)
    Path("talk/all.txt").write_text("The mill stood by the river, and it was very old. " * 170)
    printed = cli("check", "talk", "solver=tts/voice")
    assert "too long to train on whole" in printed
    assert "no transcripts" not in printed

    def stop(*arguments, script, **options):
        raise UserError(f"Labelling with the script {Path(script).name}.")

    monkeypatch.setattr("audiotrain.labelling.label.label", stop)
    assert "with the script all.txt" in cli(*VOICE, code=2)


SMALL_VOICE = (
    "solver=tts/voice",
    "datasource.label.asr=openai/whisper-tiny",
    "transformer_lm={dim:32,num_layers:1}",
    "conditioners.description.phones={dim:32,num_layers:1}",
    "optim.steps=4",
    "schedule.cosine.warmup=2",
    "dataset.batch_size=4",
    "generate.every_steps=0",
    "logging.log_tensorboard=false",
    "trainer.accelerator=cpu",
)


def record(path, data, first):
    """Six real sentences in one file."""
    with open(data / "asterisk-en/metadata.csv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if 40 < len(row["text"]) < 60][first : first + 6]
    sounds = [np.pad(audio.read(data / "asterisk-en" / row["file_name"], 16000), (12000, 0)) for row in rows]
    audio.write(Path(path), np.concatenate(sounds), 16000, overwrite=True)


def trained_files(run):
    digest = checkpoint(run)["audiotrain"]["data"]["digest"]
    clips = read_clip_list(Path(run, "checkpoints/any"), digest).clips
    return {Path(clip.path).relative_to(Path.cwd()).as_posix() for clip in clips}


def test_a_runs_labels_follow_the_recordings_and_not_their_folders_name(cli, data):
    run = "runs/tts-voice-recordings"
    record("alice/recordings/talk.wav", data, 0)
    cli(*SMALL_VOICE, "dset=alice/recordings")
    assert metrics(run, "valid/error")

    record("bob/recordings/talk.wav", data, 10)
    assert "trained on other recordings" in cli(*SMALL_VOICE, "dset=bob/recordings", f"run_dir={run}", code=2)
    assert not audiotrain.check("bob/recordings", "tts/voice", {"run_dir": run}).clips
    cli(*SMALL_VOICE, "dset=bob/recordings")
    assert trained_files("runs/tts-voice-bob-recordings") == {"bob/recordings/talk.wav"}

    record("alice/recordings/more.wav", data, 20)
    assert "more.wav" in cli("check", "alice/recordings", "solver=tts/voice")
    assert "more.wav" in cli(*SMALL_VOICE, "dset=alice/recordings", code=2)
    cli(*SMALL_VOICE, "dset=alice/recordings", "datasource.allow_change=true")
    assert trained_files(run) == {"alice/recordings/talk.wav", "alice/recordings/more.wav"}

    Path("alice").rename("moved")
    assert "resuming" in cli(*SMALL_VOICE, "dset=moved/recordings", "optim.steps=9")
    record("moved/recordings/talk.wav", data, 30)
    assert "edited: " in cli(*SMALL_VOICE, "dset=moved/recordings", "optim.steps=10", code=2)
