import csv
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import tone

from audiotrain import audio


def test_every_format_decodes_to_the_right_length_without_a_word(data, capfd):
    rows = list(csv.DictReader((data / "formats/PROBE.tsv").read_text().splitlines(), delimiter="\t"))
    assert len(rows) > 50
    for row in rows:
        with audio.decode(data / "formats" / row["file"]) as source:
            frames = sum(map(len, source.blocks))
        assert frames == int(row["soundfile_frames"].replace("fail", row["ffmpeg_frames"])), row["file"]
        resampled = audio.read(data / "formats" / row["file"], 32000)
        assert abs(len(resampled) - frames * 32000 / source.rate) <= 1, row["file"]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44100, 2), (96000, 6)])
def test_any_rate_and_channel_count_keeps_its_pitch_and_level(tmp_path, rate, channels):
    path = tone(tmp_path / "a.wav", 1, rate, channels)
    samples = audio.read(path, 32000)
    original = soundfile.read(path, always_2d=True)[0][:, 0]
    assert samples.shape == (32000,)
    assert np.abs(np.fft.rfft(samples)).argmax() == np.abs(np.fft.rfft(original)).argmax()
    assert samples.std() == pytest.approx(original.std(), rel=0.01)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3"])
def test_reading_from_the_middle_gives_the_same_samples(tmp_path, name):
    audio.write(tmp_path / name, np.random.default_rng(0).uniform(-0.3, 0.3, 160_000).astype(np.float32), 32000)
    whole = audio.read(tmp_path / name, 32000)
    np.testing.assert_allclose(audio.read(tmp_path / name, 32000, 2.5, 8000), whole[80_000:88_000], atol=1e-5)


def test_loud_audio_is_turned_down_and_not_clipped(tmp_path):
    wave = 3 * np.sin(np.arange(8000, dtype=np.float32) / 9)
    audio.write(tmp_path / "a.wav", wave, 8000)
    np.testing.assert_allclose(audio.read(tmp_path / "a.wav", 8000), wave * 0.33, atol=1e-3)


def test_a_file_that_changes_its_rate_midway_is_read_at_its_first(tmp_path):
    parts = [tone(tmp_path / f"{rate}.mp3", 1, rate).read_bytes() for rate in (32000, 48000)]
    (tmp_path / "joined.mp3").write_bytes(b"".join(parts))
    assert len(audio.read(tmp_path / "joined.mp3", 8000)) == pytest.approx(16000, rel=0.1)


def test_an_audio_error_survives_pickling():
    with pytest.raises(audio.AudioError) as raised:
        audio.read("nowhere.wav", 8000)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy), copy.cause) == (audio.AudioError, str(raised.value), raised.value.cause)


def test_an_interruption_while_writing_is_never_lost():
    """libsndfile calls back into Python to write, and an exception that is raised there is dropped."""
    block = np.random.default_rng(0).uniform(-0.5, 0.5, 32000).astype(np.float32)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)

    def blocks():
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        yield from [block] * 300

    try:
        for _ in range(10):
            with pytest.raises(KeyboardInterrupt):
                audio.write_blocks("a.mp3", blocks(), 32000)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert not list(Path().iterdir())
