import subprocess
import sys

import numpy as np
import pytest
from drums import band, distances, steady

from audiotrain import audio
from audiotrain.audio import beats as tracking
from audiotrain.audio.beats import RATE, track_beats
from audiotrain.utils.cache_store import compiling_folder, locked


def track(beats, seconds, meter=4, first_place=0, **stated):
    return track_beats([band(beats, seconds, meter, first_place, RATE)], **stated)


@pytest.mark.parametrize("bpm", [82, 113, 147])
@pytest.mark.parametrize("phase", [0.0, 0.3, 0.55, 0.8])
def test_the_beats_of_a_short_clip_are_found_wherever_it_is_cut(bpm, phase):
    beats = steady(bpm, 5.9, phase * 60 / bpm)
    assert distances(track(beats, 6)["time"], beats[1:-1]).max() < 0.015


def test_a_drifting_tempo_is_followed():
    beats = np.cumsum(60 / np.linspace(96, 120, 70))
    found = track(beats, beats[-1] + 0.3)
    assert distances(found["time"], beats).max() < 0.03
    assert 60 / found["period"][[5, -5]] == pytest.approx([98, 118], abs=2)


@pytest.mark.parametrize(("meter", "first_place"), [(4, 0), (4, 3), (3, 0), (3, 1)])
def test_the_meter_and_the_downbeats_are_found(meter, first_place):
    beats = steady(120, 24, 0.2)
    found = track(beats, 24, meter, first_place)
    assert set(found["meter"]) == {meter}
    downbeats = beats[-first_place % meter :: meter]
    assert distances(found["time"][found["place"] == 0], downbeats).max() < 0.02


def test_a_stated_tempo_chooses_between_half_and_double_and_a_wrong_one_is_ignored():
    def tempo(played, stated):
        return np.median(60 / track(steady(played, 12), 12, bpm=stated)["period"])

    assert tempo(170, 170) == pytest.approx(170, abs=1)
    assert tempo(170, 85) == pytest.approx(85, abs=1)
    assert tempo(124, 115) == pytest.approx(124, abs=1)


TIME = np.arange(10 * RATE) / RATE


@pytest.mark.parametrize(
    "samples",
    [
        0 * TIME,
        np.random.default_rng(0).normal(0, 0.1, len(TIME)),
        0.3 * np.sin(2 * np.pi * 261.6 * TIME),
        0.2 * sum(np.sin(2 * np.pi * hertz * TIME) for hertz in (261.6, 329.6, 392)),
        band(np.cumsum(np.random.default_rng(0).uniform(0.2, 0.9, 17)), 10, rate=RATE),
        band(steady(120, 1.5), 1.5, rate=RATE),
    ],
    ids=["silence", "noise", "tone", "chord", "free time", "too short"],
)
def test_audio_with_no_clear_beat_has_none(samples):
    assert not len(track_beats([samples.astype(np.float32)]))


def test_only_the_part_with_a_beat_gets_beats_even_past_the_first_piece(monkeypatch):
    monkeypatch.setattr(tracking, "PIECE_SECONDS", 32)
    beats = steady(110, 45, 20)
    noise = np.random.default_rng(0).normal(0, 0.003, 45 * RATE).astype(np.float32)
    found = track_beats(np.array_split(band(beats, 45, rate=RATE) + noise, 7))["time"]
    assert found.min() > 15
    assert np.percentile(distances(found, beats), 95) < 0.02


@pytest.mark.parametrize(("name", "bpm"), [("singularity_Coherence.ogg", 140), ("warzone_track13.opus", 130)])
def test_real_songs_keep_their_tempo_and_their_bar_lines(data, name, bpm):
    """Both were sequenced at a fixed tempo, and begin with a bar."""
    found = track_beats(audio.stream(data / "music/audio" / name, RATE))
    beats_off = (found["time"] * bpm / 60 - found["place"] + 2) % 4 - 2
    assert np.mean(np.abs(beats_off) < 0.2) > 0.95


def test_an_orchestra_in_free_time_has_no_beat(data):
    assert not len(track_beats(audio.stream(data / "music/audio/wesnoth_love_theme.ogg", RATE)))


@pytest.mark.slow
def test_processes_take_turns_to_import_librosa():
    code = "from audiotrain.audio.beats import import_librosa; print(flush=True); import_librosa()"
    with locked(compiling_folder(tracking.import_librosa().__file__), quietly=True):
        process = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
        process.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(10)
    assert process.wait(200) == 0
