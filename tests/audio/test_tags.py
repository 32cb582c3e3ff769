"""Tempo tags, read back by libsndfile, tinytag and FFmpeg."""

import re
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from tinytag import TinyTag

from audiotrain import audio
from audiotrain.audio.tags import TempoTags
from audiotrain.audio.writing import Encoder, write_normalised
from audiotrain.utils.destinations import AUDIO_COMMENT, is_unedited_audio

RATE = 32000
SOUND = 0.3 * np.sin(np.arange(20001, dtype=np.float32) / 9)
LOOP = TempoTags(123.6, (6, 8), 2, loop=True)


def write(name, tempo, is_streamed=False):
    path = Path(name)
    if is_streamed:
        encoder = Encoder(path.suffix[1:], RATE, 1, comment=AUDIO_COMMENT, tempo=tempo)
        path.write_bytes(encoder.add(SOUND) + encoder.finish())
    else:
        write_normalised(path, [SOUND], RATE, -16, tempo)
    return path


def log_of(path):
    """The fields that libsndfile found in the header."""
    return dict(re.findall(r"(\w+(?: \w+)?) +: +(\S+)", soundfile.info(path).extra_info))


@pytest.mark.parametrize(
    ("name", "is_streamed", "stated"),
    [
        *((f"a.{kind}", False, "124") for kind in ("wav", "mp3", "m4b")),
        *((f"a.{kind}", True, "124") for kind in ("wav", "mp3")),
        *((f"a.{kind}", False, "123.6") for kind in ("flac", "ogg")),
        *((f"a.{kind}", True, "123.6") for kind in ("flac", "opus")),
    ],
)
def test_every_format_states_its_tempo_and_is_still_known_as_generated(name, is_streamed, stated):
    path = write(name, LOOP, is_streamed)
    tags = TinyTag.get(path)
    assert (tags.other["bpm"], tags.year) == ([stated], None)
    assert is_unedited_audio(path)
    assert len(audio.read(path, RATE)) == pytest.approx(len(SOUND), abs={"a.m4b": 1024, "a.opus": 1}.get(name, 0))


@pytest.mark.parametrize("name", ["a.flac", "a.ogg", "a.mp3"])
def test_ffmpeg_reads_the_tempo_and_a_changed_tempo_makes_the_file_the_users(name):
    path = write(name, TempoTags(97, (4, 4), None, loop=False))
    with av.open(name) as container:
        tags = container.metadata | container.streams.audio[0].metadata
    assert tags["TBPM" if name == "a.mp3" else "BPM"] == "97"
    content = path.read_bytes()
    place = content.index(b"97", content.index(b"BPM"))
    path.write_bytes(content[:place] + b"98" + content[place + 2 :])
    assert not is_unedited_audio(path)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_wav_loop_has_its_beats_and_loop_points(is_streamed):
    path = write("a.wav", LOOP, is_streamed)
    log = log_of(path)
    assert (log["Flags"], log["Beats"], log["Meter"]) == ("0x0004", "6", "6/8")
    assert float(log["Tempo"]) == pytest.approx(123.6)
    assert (log["Loop Count"], log["Start"], log["End"]) == ("1", "0", "20000")
    assert int(log["RIFF"]) == path.stat().st_size - 8


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_wav_that_does_not_loop_stretches_too_and_has_nothing_among_its_samples(is_streamed):
    path = write("a.wav", TempoTags(90, (3, 4), 4, loop=False), is_streamed)
    log = log_of(path)
    assert (log["Flags"], log["Beats"], "Loop Count" in log) == ("0x000C", "12", False)
    assert soundfile.info(path).frames == len(SOUND)


def test_a_loop_in_free_time_has_loop_points_and_no_tempo():
    log = log_of(write("a.wav", TempoTags(None, loop=True)))
    assert (log["End"], "Tempo" in log) == ("20000", False)


@pytest.mark.parametrize("kind", ["wav", "flac"])
@pytest.mark.parametrize("bits", [16, 24])
def test_a_stream_keeps_every_bit_of_a_recording(kind, bits):
    steps = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (2, 1001))
    samples = (steps / 2 ** (bits - 1)).astype(np.float32)
    encoder = Encoder(kind, 44100, 2, whole=True, subtype=f"PCM_{bits}")
    Path("a").write_bytes(encoder.add(samples) + encoder.finish())
    assert soundfile.info("a").subtype == f"PCM_{bits}"
    np.testing.assert_array_equal(soundfile.read("a")[0].T, samples)
