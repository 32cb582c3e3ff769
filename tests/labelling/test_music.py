from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from helpers import tone

import audiotrain
from audiotrain import audio
from audiotrain.labelling import music

RATE = 16000
MAJOR = [(0, 4, 7), (5, 9, 12), (7, 11, 14), (0, 4, 7)]
MINOR = [(0, 3, 7), (5, 8, 12), (7, 11, 14), (0, 3, 7)]


def chords(progression, tonic, bpm, seconds=12):
    time = np.arange(round(60 / bpm * RATE)) / RATE
    beats = []
    for beat in range(round(seconds * bpm / 60)):
        notes = progression[beat // 4 % 4]
        beats.append(sum(np.sin(2 * np.pi * 130.81 * 2 ** ((tonic + note) / 12) * time) for note in notes))
    return (0.1 * np.concatenate(np.array(beats) * np.exp(-8 * time))).astype(np.float32)


def labelled(**options):
    labels = audiotrain.label("album", "out", **{"clap": "none"} | options)
    return {Path(row["file_name"]).stem: row for row in labels.rows}


def test_keys_tempos_and_loudness_are_measured_and_become_captions(train):
    audio.write("album/bright.wav", chords(MAJOR, 2, 132), RATE)
    audio.write("album/dark.wav", 0.2 * chords(MINOR, 6.3, 96), RATE)  # It is tuned sharp.
    rows = labelled()
    assert [(row["key"], row["bpm"]) for row in rows.values()] == [("D major", "132"), ("F# minor", "96")]
    assert rows["dark"]["keywords"] == "quiet"
    assert rows["dark"]["labelled_by"].startswith("model-labelled by ")
    assert "tags (key, bpm, keywords) on 2 of 2" in train("optim.steps=1", "datasource.valid_fraction=0", dset="out")


def test_what_is_in_doubt_is_left_out():
    audio.write("album/noise.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 12 * RATE).astype(np.float32), RATE)
    tone("album/drone.wav", 12)
    tone("album/blip.wav", 0.3)
    audio.write("album/medley.wav", np.concatenate([chords(MAJOR, 0, 100, 30), chords(MAJOR, 6, 137, 30)]), RATE)
    assert {(row["key"], row["bpm"]) for row in labelled().values()} == {("", "")}


@pytest.mark.parametrize("name", ["song.json", "metadata.jsonl"])
def test_a_files_own_tags_win(name):
    Path("album").mkdir()
    with soundfile.SoundFile("album/song.flac", "w", RATE, 1) as file:
        file.artist = "Ana"
        file.genre = "Polka"
        file.write(chords(MAJOR, 2, 132))
    Path("album", name).write_text('{"file_name": "song.flac", "description": "A quick dance", "bpm": 66}')
    row = labelled()["song"]
    assert [row[name] for name in ("text", "artist", "genre", "bpm", "key")] == [
        "A quick dance",
        "Ana",
        "Polka",
        "66",
        "D major",
    ]


def test_real_music_is_told_from_speech_and_a_voice_over_it_is_flagged(data):
    backing = audio.read(data / "music/audio/warzone_track13.opus", RATE, 60, 20 * RATE)
    voice = audio.read(data / "asterisk-en/audio/agent-alreadyon.flac", RATE)
    audio.write("album/instrumental.wav", backing, RATE)
    audio.write("album/song.wav", backing + np.pad(voice, (0, len(backing) - len(voice))), RATE)
    assert [row["flag"] for row in labelled().values()] == ["", "vocals"]


def test_a_clap_gives_the_tags_that_it_is_sure_of(clap_folder, monkeypatch):
    audio.write("album/song.wav", chords(MAJOR, 2, 132), RATE)
    for sharpness, has_tags in ((0, False), (1e6, True)):
        monkeypatch.setattr(music, "SHARPNESS", sharpness)
        row = labelled(clap=str(clap_folder), cache=f"cache-{sharpness}")["song"]
        assert (row["genre"] in music.CHOICES["genre"][1]) == has_tags
        assert clap_folder.name in row["labelled_by"]


def test_music_is_recognised_and_a_clap_that_cannot_load_is_said(cli, monkeypatch):
    monkeypatch.setattr(music, "DEFAULT_CLAP", "./no/such/clap")
    audio.write("album/song.wav", chords(MAJOR, 2, 132), RATE)
    printed = cli("label", "album", "out")
    assert "taken as music" in printed
    assert "come only from the files' own tags" in printed
    assert "./no/such/clap" in cli("label", "album", "out", "--clap", "./no/such/clap", code=2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["album", "album/labels"], "source data is never written to"),
        (["album", "mine"], "not an empty folder"),
        (["albun", "out"], "Did you mean album?"),
        (["mine", "out"], "No audio was found"),
        (["album", "out", "--task", "music", "--language", "en"], "--language is for speech"),
        (["album", "out", "--script", "gone.txt"], "gone.txt"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, arguments, cause):
    tone("album/a.wav")
    Path("mine").mkdir()
    Path("mine/metadata.csv").write_text("mine")
    assert cause in cli("label", *arguments, code=2)
    assert Path("mine/metadata.csv").read_text() == "mine"
    assert not Path("out").exists()


@pytest.mark.parametrize(("name", "codec"), [("two.mkv", "flac"), ("two.ogg", "libopus")])
def test_a_file_with_several_audio_tracks_needs_a_choice(cli, name, codec):
    with av.open(name, "w") as container:
        streams = [container.add_stream(codec, RATE, layout="mono") for _ in range(2)]
        for stream, tonic in zip(streams, (0, 2), strict=True):
            frame = av.AudioFrame.from_ndarray(chords(MAJOR, tonic, 132, 8)[None], "flt", "mono")
            frame.rate, frame.pts = RATE, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    assert "has 2 audio tracks" in cli("label", name, "out", code=2)
    (row,) = audiotrain.label(name, "out", task="music", clap="none", track=2).rows
    assert row["key"] == "D major"
