"""Tempo, loops and in-painting at /v1/audio/music."""

import base64
import io
import json
import threading
import wave
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from serving import MUSIC_MODEL, drums, serving_in_thread, tempo_in, wav_chunks

import audiotrain
from audiotrain import audio
from audiotrain.audio import beats
from audiotrain.serve import music

pytestmark = pytest.mark.slow  # Tracking beats imports librosa.

MUSIC = "/v1/audio/music"
RATE = 32000


@pytest.fixture(scope="module")
def server(masked_run):
    with serving_in_thread(masked_run, MUSIC_MODEL, max_duration=6) as started:
        yield started


def upload(samples, rate, subtype="PCM_16", format="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return base64.b64encode(file.getvalue()).decode()


SONG = upload(drums(3, 8000), 8000)


def test_each_model_lists_what_it_takes_and_the_beat_grid_is_no_condition(server):
    masked, plain = server.get("/v1/models")["data"]
    assert masked["controls"] == ["bpm", "bars", "meter", "loop", "chords", "melody", "inpaint", "vary", "recording"]
    assert list(masked["conditions"]) == ["melody"]
    assert plain["controls"] == ["loop"]


def test_a_loop_is_the_models_own_to_the_sample_with_its_tempo_and_loop_points(server, masked_run):
    options = {"bpm": 133, "meter": "3/4", "chords": "Am F", "loop": True, "seed": 1}
    content = server.get(MUSIC, options)
    length = round(6 * 60 / 133 * RATE)
    with wave.open(io.BytesIO(content)) as file:
        assert file.getnframes() == length
    assert tempo_in(content) == (6, "3/4", 133)
    assert int.from_bytes(wav_chunks(content)["smpl"][48:52], "little") == length - 1
    expected = audiotrain.load(masked_run).generate(**options)
    np.testing.assert_allclose(soundfile.read(io.BytesIO(content))[0], expected.clip(-1, 1), atol=1e-3)


@pytest.mark.parametrize(("format", "rate"), [("mp3", RATE), ("flac", RATE), ("opus", 48000)])
def test_bars_are_exact_and_carry_the_captions_tempo_in_other_formats(server, format, rate):
    Path("sound").write_bytes(server.get(MUSIC, {"input": "drums, 133 bpm", "bars": 1, "response_format": format}))
    assert len(audio.read("sound", rate)) == round(4 * 60 / 133 * RATE) * rate // RATE
    with av.open("sound") as file:
        tags = file.metadata | file.streams.audio[0].metadata
    assert tags.get("BPM", tags.get("TBPM")) == "133"


def test_seconds_of_music_with_a_tempo_are_still_streamed(server):
    content = server.get(MUSIC, {"bpm": 90, "duration": 2, "response_format": "wav"})
    assert content[4:8] == b"\xff" * 4
    assert tempo_in(content) == (0, "4/4", 90)
    assert len(soundfile.read(io.BytesIO(content))[0]) == 2 * RATE


def test_the_longest_music_that_the_limit_allows_is_made_and_bars_cut_a_longer_melody(server):
    body = {"bars": 3, "melody": upload(drums(7, 8000), 8000), "response_format": "wav"}
    assert soundfile.info(io.BytesIO(server.get(MUSIC, body))).frames == 6 * RATE


@pytest.mark.parametrize(
    ("body", "message", "param"),
    [
        ({"bars": 4}, "limit of 6 s. Set bars to 3 or fewer", "bars"),
        ({"bars": 10**12}, "limit of 6 s", "bars"),
        ({"bars": 1, "input": "slow, 30 bpm"}, "would last 8 s", "bars"),
        ({"bars": 1, "meter": "13/4"}, "would last 6.5 s", "bars"),
        ({"chords": ["Am", "F", "C", "G"]}, "would last 8 s", "chords"),
        ({"loop": True, "duration": 6, "bpm": 64}, "would last 7.5 s", "loop"),
        ({"loop": True, "input": "30 bpm"}, "would last 8 s", "loop"),
        ({"loop": True, "response_format": "opus"}, "seam", "response_format"),
        ({"bars": 1, "response_format": "aac"}, "exact", "response_format"),
        ({"bpm": 0}, "from 30 to 300", "bpm"),
        ({"bars": 1, "duration": 2}, "only one", "bars"),
        ({"meter": "waltz"}, "time signature", "meter"),
        ({"chords": "Am H"}, "'H'", "chords"),
        ({"chords": "Am", "melody": SONG}, "chords and melody", "chords"),
        ({"model": "music_export", "bpm": 120}, "no beat grid", "bpm"),
        ({"model": "music_export", "recording": SONG, "vary": 0}, "masked model", "vary"),
        ({"inpaint": "1-2"}, "needs a recording", "recording"),
        ({"recording": SONG}, "Say how", "inpaint"),
        ({"recording": SONG, "vary": 0.3, "bars": 1}, "own length", "bars"),
        ({"recording": SONG, "vary": 2}, "from 0 to 1", "vary"),
        ({"recording": SONG, "inpaint": "soon"}, "such as 4-6", "inpaint"),
        ({"recording": SONG, "inpaint": [2, 5]}, "The recording lasts 3.00 s", "recording"),
        ({"recording": "", "vary": 0.3}, "not an audio file", "recording"),
        ({"recording": upload(np.zeros(7000), 1000), "inpaint": "1-2"}, "limit of 6 s", "recording"),
        ({"recording": upload(np.zeros((8000, 6)), 8000), "vary": 0.3}, "6 channels", "recording"),
    ],
)
def test_a_refusal_names_the_field_and_never_a_flag(server, body, message, param):
    error = server.get(MUSIC, body, status=400)["error"]
    assert message in error["message"]
    assert "--" not in error["message"]
    assert error["param"] == param


@pytest.mark.parametrize(("subtype", "format"), [("PCM_16", None), ("PCM_24", "wav"), ("PCM_24", "flac")])
def test_inpainting_keeps_the_uploads_rate_channels_and_samples(server, subtype, format):
    song = upload(np.stack([drums(3.001, 44100), -drums(3.001, 44100)], 1), 44100, subtype, "FLAC")
    response = server.open(MUSIC, {"recording": song, "inpaint": [1, 1.5], "response_format": format})
    assert (response.getheader("X-Sample-Rate"), response.getheader("X-Channels")) == ("44100", "2")
    before, _ = soundfile.read(io.BytesIO(base64.b64decode(song)), dtype="int32")
    after, rate = soundfile.read(io.BytesIO(response.read()), dtype="int32")
    assert (rate, after.shape) == (44100, before.shape)
    changed = np.flatnonzero((after != before).any(1)) / rate
    assert 1 <= changed[0] < 1.01 and 1.49 < changed[-1] < 1.5


def test_a_varied_loop_keeps_its_tags_and_its_seam(server):
    loop = server.get(MUSIC, {"bpm": 133, "bars": 1, "loop": True})
    varied = server.get(MUSIC, {"recording": base64.b64encode(loop).decode(), "vary": 0.5})
    old, new = wav_chunks(loop), wav_chunks(varied)
    assert (new["acid"], new["smpl"]) == (old["acid"], old["smpl"])
    assert new["data"] != old["data"]
    assert (new["data"][:2], new["data"][-2:]) == (old["data"][:2], old["data"][-2:])


def test_a_variation_repeats_with_its_seed_and_its_notes_name_fields(server):
    body = {"recording": SONG, "vary": 0.5, "bpm": 90, "seed": 1}
    response = server.open(MUSIC, body)
    assert response.read() == server.get(MUSIC, body) != server.get(MUSIC, body | {"seed": 2})
    notes = " ".join(json.loads(response.getheader("X-Notes")))
    assert "bpm" in notes and "--" not in notes


def test_a_recording_is_uploaded_and_never_named(server):
    path = Path("song.wav").absolute()
    soundfile.write(path, drums(3, 8000), 8000)
    playlists = [f"ffconcat version 1.0\nfile '{name}'\n" for name in (path, path.name)]
    for recording in (str(path), *(base64.b64encode(text.encode()).decode() for text in [str(path), *playlists])):
        assert "recording" in server.refusal(MUSIC, {"recording": recording, "vary": 0})
    assert "needs a recording" in server.refusal(MUSIC, {"input": str(path), "vary": 0})
    too_large = base64.b64encode(bytes(10_000_001)).decode()
    assert "10,000,000 bytes" in server.refusal(MUSIC, {"recording": too_large, "vary": 0}, status=413)


def test_other_clients_get_their_music_while_the_beat_tracker_loads(server, monkeypatch):
    is_loading, may_load = threading.Event(), threading.Event()
    track_beats = beats.track_beats

    def slow_at_first(*arguments):
        is_loading.set()
        may_load.wait()
        return track_beats(*arguments)

    monkeypatch.setattr(beats, "track_beats", slow_at_first)
    music._start_beat_tracker.cache_clear()
    waiting = threading.Thread(target=server.get, args=(MUSIC, {"recording": SONG, "vary": 0.3}))
    waiting.start()
    try:
        assert is_loading.wait(60)
        assert server.get(MUSIC, {"bars": 1})
    finally:
        may_load.set()
        waiting.join()
