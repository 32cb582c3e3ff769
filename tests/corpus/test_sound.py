"""Containers, headers and levels that real recordings have."""

import hashlib
import io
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


def wav_of(samples, subtype="PCM_16", rate=RATE):
    content = io.BytesIO()
    soundfile.write(content, samples, rate, subtype, format="WAV")
    return content.getvalue()


def write_file(name, content):
    Path("set").mkdir(exist_ok=True)
    Path("set", name).write_bytes(content)


def write_container(name, titles=("",), format=None):
    """With an AAC track for each title."""
    Path("set").mkdir(exist_ok=True)
    with av.open(f"set/{name}", "w", format=format) as file:
        tracks = [file.add_stream("aac", rate=RATE, layout="mono") for _ in titles]
        for track, title in zip(tracks, titles, strict=True):
            track.metadata["title"] = title
        for track in tracks:
            frame = av.AudioFrame.from_ndarray(WAVE[None], "flt", "mono")
            frame.sample_rate = RATE
            file.mux([*track.encode(frame), *track.encode()])


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT"])
@pytest.mark.parametrize("cause", ["stale header", "joined"])
def test_a_wav_that_is_longer_than_its_header_is_read_whole(cause, subtype):
    parts = [np.stack([gain * WAVE[:-1], WAVE[1:]], axis=1) for gain in (1, 0.5, 0.25)]
    whole = wav_of(np.concatenate(parts), subtype)
    first = wav_of(parts[0], subtype)
    header_bytes = first.index(b"data") + 8
    stale = first[:header_bytes] + whole[header_bytes:]
    write_file("long.wav", stale if cause == "stale header" else b"".join(wav_of(part, subtype) for part in parts))
    Path("whole.wav").write_bytes(whole)
    corpus = corpus_at("set")
    assert corpus.clips[0].duration == pytest.approx(3, abs=0.001)
    assert "its header says 1.00 s, and all 3.00 s are read" in corpus.problems[0].detail
    for start in (0, 1.5):
        expected = audio.read("whole.wav", RATE, start, channels=2)
        np.testing.assert_array_equal(audio.read("set/long.wav", RATE, start, channels=2), expected)


@pytest.mark.parametrize(
    "trailer",
    [
        bytes(50_000),
        b"All rights reserved.\n" * 2000,
        np.random.default_rng(0).bytes(50_000),
        b"ID3\4\0\0\0\3\0\0" + b"\1\0\2\0" * (3 << 12),
        b"junk" + (40_000).to_bytes(4, "little") + b"\1\0\2\0" * 10_000,
    ],
    ids=["padding", "text", "compressed", "tag", "chunk"],
)
def test_other_data_after_a_wav_is_not_read_as_audio(trailer):
    write_file("a.wav", wav_of(WAVE) + trailer)
    assert [clip.duration for clip in corpus_at("set").clips] == [1]


def test_joined_wavs_of_different_rates_are_refused_with_the_cause():
    write_file("a.wav", wav_of(WAVE) + wav_of(WAVE, rate=8000))
    (problem,) = corpus_at("set").problems
    assert problem.dropped
    assert "32,044 bytes follow the end that its header gives" in problem.detail


def test_joined_mp3s_are_kept_and_a_cut_one_is_not():
    noise = np.random.default_rng(0).normal(0, 0.1, 2 * RATE)
    Path("set").mkdir()
    soundfile.write("quiet.mp3", np.tile(WAVE, 2), RATE)
    soundfile.write("busy.mp3", noise, RATE)
    quiet, busy = Path("quiet.mp3").read_bytes(), Path("busy.mp3").read_bytes()
    write_file("joined.mp3", quiet + busy + busy)
    write_file("cut.mp3", busy[: len(busy) // 2])
    corpus = corpus_at("set")
    assert reasons(corpus) == {"cut.mp3": "truncated"}
    assert corpus.clips[0].duration == pytest.approx(6, abs=0.4)


@pytest.mark.parametrize(("scale", "peak"), [(32768, 0.3), (2**31, 0.3), (10, 0.99)])
def test_floats_above_full_scale_are_turned_down_by_one_gain(scale, peak):
    write_file("loud.wav", wav_of(scale * np.concatenate([WAVE, WAVE / 10]), "FLOAT"))
    corpus = corpus_at("set")
    assert {problem.reason for problem in corpus.problems} == {"over full scale", "no caption"}
    assert corpus.clips[0].read(RATE).max() == pytest.approx(peak, rel=0.01)
    assert corpus.clips[0].read(RATE, offset=1).max() == pytest.approx(peak / 10, rel=0.01)


def test_only_files_whose_samples_are_corrected_get_a_new_key_in_the_token_cache():
    write_file("joined.wav", wav_of(WAVE) * 2)
    write_file("loud.wav", wav_of(10 * WAVE, "FLOAT"))
    write_file("plain.wav", wav_of(WAVE, "FLOAT"))
    of_bytes = [hashlib.sha256(Path(clip.path).read_bytes()).digest()[:16] for clip in corpus_at("set").clips]
    assert [clip.digest in of_bytes for clip in corpus_at("set").clips] == [False, False, True]


def test_a_voice_memo_is_a_clip_and_audio_with_an_unknown_extension_is_counted(cli):
    write_container("memo.qta", format="mov")
    write_container("memo.rec", format="mov")
    write_file("take2", wav_of(WAVE))
    write_file("README", b"Memos.")
    assert "3 on the disk: 1 used, 2 without an audio extension" in cli("check", "set")


def test_several_audio_tracks_are_named(cli):
    write_container("session.mkv", titles=("Desktop", "Mic"))
    assert "tracks 1 (Desktop), 2 (Mic), and only track 1 is read" in cli("check", "set")


def tagged(name, **tags):
    Path("set").mkdir(exist_ok=True)
    with av.open(f"set/{name}.mp3", "w") as file:
        file.metadata.update(tags)
        track = file.add_stream("mp3", rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(WAVE[None], "fltp", "mono")
        frame.sample_rate = RATE
        file.mux([*track.encode(frame), *track.encode()])


def test_adverts_and_placeholders_in_a_files_tags_are_no_caption():
    tagged("advert", description="Buy the album at https://example.com", artist="Ana - Topic")
    tagged("download", description="Filmed on our holiday", purl="https://example.com", genre="People & Blogs")
    tagged("ripped", artist="Unknown Artist", album="Unknown Album (3/4/2005)", title="Track 01", genre="Unknown")
    tagged("tagged", description="Slow strings", genre="Ambient", artist="No Doubt")
    corpus = corpus_at("set")
    assert [(clip.text, clip.tags) for clip in corpus.clips] == [
        ("", {"artist": "Ana"}),
        ("", {}),
        ("", {}),
        ("Slow strings", {"genre": "Ambient", "artist": "No Doubt"}),
    ]
    assert "captions come from the tags inside audio files, such as 'Slow strings' in tagged.mp3" in corpus.notes
