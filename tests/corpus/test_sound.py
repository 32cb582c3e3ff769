"""Containers, headers and levels that real recordings have."""

from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from helpers import corpus_at, reasons, tone

import audiotrain
from audiotrain import audio

RATE = 16000
WAVE = (0.3 * np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE)).astype(np.float32)


def save(name, samples):
    Path("set").mkdir(exist_ok=True)
    soundfile.write(f"set/{name}.wav", samples, RATE)


@pytest.mark.parametrize("extension", ["mov", "mkv", "MP4", "avi"])
def test_the_sound_of_a_video_is_a_clip(extension):
    Path("set").mkdir()
    with av.open(f"set/take.{extension}", "w") as file:
        picture = file.add_stream("mpeg4", rate=1, width=16, height=16)
        sound = file.add_stream("aac", rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(WAVE[None], "flt", "mono")
        frame.sample_rate = RATE
        file.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode()])
        file.mux([*sound.encode(frame), *sound.encode()])
    (clip,) = corpus_at("set").clips
    assert clip.duration == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("size", [0, 0x7FFFFFFF, 0x7FFFF000, 0x80000000, 0xFFFFFFFF])
def test_a_wav_that_was_written_to_a_pipe_is_read_whole(size):
    path = tone("set/piped.wav")
    content = bytearray(path.read_bytes())
    content[4:8] = content[40:44] = size.to_bytes(4, "little")
    path.write_bytes(content)
    assert [clip.duration for clip in corpus_at("set").clips] == [1]


@pytest.mark.parametrize("gain", [-1, -0.9])
def test_channels_that_cancel_are_named_and_one_is_read(gain):
    save("inverted", np.stack([WAVE, gain * WAVE], axis=1))
    save("ordinary", np.stack([WAVE, 0 * WAVE], axis=1))
    corpus = corpus_at("set")
    assert [problem.path for problem in corpus.problems if problem.reason == "channels cancel"] == [
        corpus.clips[0].path
    ]
    assert [clip.channel for clip in corpus.clips] == [0, None]
    np.testing.assert_allclose(audio.read(corpus.clips[0].path, RATE, channel=corpus.clips[0].channel), WAVE, atol=1e-3)


def test_an_offset_alone_is_silent_and_a_low_peak_is_very_quiet():
    save("offset", np.full(RATE, 0.2))
    save("quiet", WAVE / 100)
    corpus = corpus_at("set")
    assert reasons(corpus) == {"offset.wav": "silent"}
    assert "very quiet" in {problem.reason for problem in corpus.problems}


def test_silence_round_speech_is_reported_and_left_out():
    save("padded", np.pad(WAVE, (2 * RATE, RATE)))
    Path("set/padded.txt").write_text("Shut the gate.")
    corpus = audiotrain.check("set", "tts/mini")
    assert reasons(corpus, dropped=False) == {"padded.wav": "silence at the ends"}
    assert (corpus.clips[0].start, corpus.clips[0].end) == pytest.approx((1.85, 3.15))
    assert audiotrain.check("set", "tts/mini", ["datasource.trim_silence=false"]).clips[0].duration == 4
    assert audiotrain.check("set").clips[0].duration == 4  # A rest is a part of music.


def test_an_mp3_whose_tags_are_not_utf_8_is_read():
    path = tone("set/old.mp3")
    path.write_bytes(path.read_bytes() + b"TAG" + "Café".encode("latin-1").ljust(124, b"\0") + b"\xff")
    assert [clip.tags["title"] for clip in corpus_at("set").clips] == ["Café"]
