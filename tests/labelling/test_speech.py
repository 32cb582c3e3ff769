import csv
import shutil
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import launch, tone, wait_for

import audiotrain
from audiotrain import audio
from audiotrain.errors import UserError
from audiotrain.labelling.speech import activity, recogniser
from audiotrain.metrics.intelligibility import error_rates

RATE = 16000
ASR = "openai/whisper-tiny"


class Reading(NamedTuple):
    path: Path
    texts: list[str]
    spans: list[tuple[float, float]]
    music: tuple[float, float]
    guest: tuple[float, float]


@pytest.fixture(scope="module")
def reading(data, tmp_path_factory):
    """An MP3 of ten real sentences. Music follows the fifth, and another speaker comes last."""
    with open(data / "asterisk-en/metadata.csv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if 40 < len(row["text"]) < 60 and row["text"].count(".") == 1]
    rows = [row for row in rows if row["text"][0].isupper()][::2][:10]
    sounds = [audio.read(data / "asterisk-en" / row["file_name"], RATE) for row in rows]
    sounds.insert(5, audio.read(data / "music/audio/warzone_track13.opus", RATE, 60, 5 * RATE))
    sounds.append(audiotrain.check(data / "layouts/coqui-ljspeech").clips[3].read(RATE))
    ends = np.cumsum([len(sound) / RATE + 0.7 for sound in sounds])
    spans = [(end - len(sound) / RATE, end) for end, sound in zip(ends, sounds, strict=True)]
    path = tmp_path_factory.mktemp("reading") / "talk.mp3"
    audio.write(path, np.concatenate([np.pad(sound, (round(0.7 * RATE), 0)) for sound in sounds]), RATE)
    return Reading(path, [row["text"] for row in rows], spans[:5] + spans[6:-1], spans[5], spans[-1])


@pytest.fixture(scope="module")
def labels(reading, tmp_path_factory):
    return audiotrain.label(reading.path, tmp_path_factory.mktemp("labels"), asr=ASR)


def span_of(row):
    return float(row["start"]), float(row["end"])


def test_each_sentence_becomes_a_clip_with_its_words(reading, labels):
    rows = [row for row in labels.rows if not row["flag"]]
    assert np.abs(np.array([span_of(row) for row in rows]) - reading.spans).max() < 0.5
    assert error_rates(reading.texts, [row["text"] for row in rows], "en")["wer"] < 0.15
    assert {(row["language"], row["labelled_by"]) for row in rows} == {("en", f"model-labelled by {ASR}")}
    assert all(0.4 < float(row["confidence"]) <= 1 for row in rows)


def test_music_is_left_out_and_another_voice_is_flagged(reading, labels):
    (music,) = labels.left_out
    assert music.reason == "music or noise"
    assert music.start < reading.music[0] < reading.music[1] < music.end
    is_guest = [span_of(row)[1] > reading.guest[0] for row in labels.rows]
    assert [(row["flag"], row["speaker"]) == ("second speaker", "other") for row in labels.rows] == is_guest
    assert any(is_guest)


def test_a_script_gives_its_own_words_and_what_it_lacks_is_left_out(reading):
    written = [text.replace(".", "!") for text in reading.texts[1:]]
    skipped = "The lighthouse keeper counted the gulls on the rail, and wrote the number in his book."
    Path("script.md").write_text("\n\n".join([*written[:3], skipped, *written[3:]]), encoding="utf-16")
    labels = audiotrain.label(reading.path, "out", asr=ASR, language="English", script="script.md")
    assert [row["text"] for row in labels.rows] == written
    starts = [reading.spans[0][0], reading.music[0], reading.guest[0]]
    assert all(any(abs(stretch.start - start) < 1 for stretch in labels.left_out) for start in starts)

    Path("script.md").write_text(skipped)
    with pytest.raises(UserError, match=r"of the speech is found in script\.md"):
        audiotrain.label(reading.path, "out", asr=ASR, language="en", script="script.md")


def test_a_killed_label_carries_on_to_the_same_table(reading, labels, cli):
    command = ["label", reading.path, "out", "--asr", ASR, "--language", "en", "--cache", "cache"]
    process = launch(*command)
    wait_for(lambda: any(index.stat().st_size > 100 for index in Path("cache").glob("v1/labels/*.index")), process)
    process.kill()
    process.communicate()
    assert not Path("out/metadata.csv").exists()
    assert "Carrying on: 8 of " in cli(*command)
    with open("out/metadata.csv", encoding="utf-8-sig") as file:
        assert [row["text"] for row in csv.DictReader(file)] == [row["text"] for row in labels.rows]


def test_a_voice_labels_its_recording_keeps_corrections_and_says_so_on_its_card(reading, labels, cli):
    command = ["solver=tts/voice", f"dset={reading.path}", "run_dir=run", f"datasource.label.asr={ASR}"]
    command += ["model=mini", "generate.every_steps=0", "dataset.batch_size=2", "cache.variants=1"]
    assert "audiotrain label PATH OUT" in cli(*command, "datasource.label.use=false", code=2)
    table = Path("run/labels/talk.mp3/metadata.csv")
    assert f"To correct them, edit {table}" in cli(*command, "optim.steps=1")

    table.write_text(table.read_text().replace(labels.rows[0]["text"], labels.rows[0]["text"].upper()))
    assert "The data has changed" in cli(*command, "optim.steps=2", code=2)
    shutil.move("run", "moved")
    cli("export", "moved", "voice")
    assert "model-labelled by openai/whisper-tiny" in Path("voice/README.md").read_text().replace("\\", "")


def test_transcribed_clips_that_a_limit_drops_are_not_labelled_anew(cli):
    tone("data/a.wav", 2).with_suffix(".txt").write_text("These words are known.")
    assert "1 too long" in cli("solver=tts/voice", "dset=data", "run_dir=run", "datasource.max_duration=1", code=2)
    assert not Path("run/labels").exists()


def test_a_real_loop_is_a_fault_and_not_a_transcript(data):
    word = audio.read(data / "asterisk-en/audio/activated.flac", RATE)
    heard = recogniser.Recogniser(ASR, torch.device("cpu")).transcribe([np.tile(word, 16), word], "en")
    assert [transcript.fault for transcript in heard] == [recogniser.LOOP, ""]


def test_an_unknown_language_and_a_recording_without_speech_are_named(cli):
    audio.write("hiss.wav", np.random.default_rng(0).uniform(-0.1, 0.1, 5 * RATE).astype(np.float32), RATE)
    assert "Did you mean english?" in cli("label", "hiss.wav", "out", "--asr", ASR, "--language", "englsh", code=2)
    assert "No speech was found in hiss.wav" in cli("label", "hiss.wav", "out", "--asr", ASR, code=2)


def test_voice_activity_is_what_sileros_own_package_gives(data):
    if not hasattr(torch.jit, "load"):
        pytest.skip("this torch cannot load Silero's TorchScript model")
    theirs = torch.jit.load(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))
    word = audio.read(data / "asterisk-en/audio/activated.flac", RATE)
    frames = activity.framed(np.pad(word / np.abs(word).max(), RATE // 2))
    silence = np.zeros((activity.WARM_UP_FRAMES, activity.FRAME), np.float32)
    expected = [theirs(frame, RATE).item() for frame in torch.from_numpy(np.concatenate([silence, frames]))]
    assert min(expected) < 0.1 < 0.9 < max(expected)
    assert activity.speech_in(frames) == pytest.approx(expected[len(silence) :], abs=1e-4)
