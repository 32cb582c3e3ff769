import json
import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from helpers import corpus_at, metrics, reasons, texts, tone

from audiotrain import audio
from audiotrain.corpus import audio_info
from audiotrain.corpus.audit import Limits


def noise(seconds, rate=48000):
    return np.random.default_rng(0).uniform(-0.3, 0.3, round(seconds * rate))


def halve(path):
    os.truncate(path, os.path.getsize(path) // 2)


def sides(corpus):
    return {(Path(clip.path).name, clip.start): clip.split for clip in corpus.clips}


def described(corpus):
    return {(clip.digest, clip.text, clip.split, clip.label("artist")) for clip in corpus.clips}


def test_each_kind_of_bad_file_is_named_with_what_was_done():
    tone("set/good.wav")
    shutil.copy("set/good.wav", "set/twin.wav")
    tone("set/short.wav", 0.01)
    tone("set/long.wav", 12)
    Path("set/empty.wav").touch()
    Path("set/junk.mp3").write_text("<html>Not found</html>")
    Path("set/gone.wav").symlink_to("nowhere")
    soundfile.write("set/silent.wav", np.zeros(8000), 8000)
    soundfile.write("set/cancels.wav", np.stack([noise(1), -noise(1)], 1), 48000)
    soundfile.write("set/nan.wav", np.append(noise(1), np.nan), 48000, "FLOAT")
    soundfile.write("set/clipped.wav", (noise(1) * 9).clip(-1, 1), 48000)
    corpus = corpus_at("set", Limits(max_duration=10))
    assert reasons(corpus) == {
        "short.wav": "too short",
        "long.wav": "too long",
        "empty.wav": "empty",
        "junk.mp3": "unreadable",
        "gone.wav": "missing",
        "silent.wav": "silent",
        "nan.wav": "not finite",
    }
    warnings = [problem for problem in corpus.problems if not problem.dropped and problem.reason != "no caption"]
    kept = {(Path(problem.path).name, problem.reason) for problem in warnings}
    assert kept == {("twin.wav", "duplicate"), ("clipped.wav", "clipped"), ("cancels.wav", "channels cancel")}
    assert set(texts(corpus)) == {"good.wav", "twin.wav", "clipped.wav", "cancels.wav"}


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3", "a.aiff", "a.m4a"])
def test_a_truncated_file_is_told_from_a_whole_one(name):
    Path("set").mkdir()
    if name == "a.m4a":
        with av.open("set/a.m4a", "w", options={"movflags": "faststart"}) as file:
            track = file.add_stream("aac", 48000, layout="mono")
            frame = av.AudioFrame.from_ndarray(noise(4)[None].astype(np.float32), "flt", "mono")
            frame.rate = 48000
            file.mux(track.encode(frame) + track.encode(None))
    else:
        soundfile.write(f"set/{name}", noise(4), 48000)
    assert not reasons(corpus_at("set"))
    halve(f"set/{name}")
    assert reasons(corpus_at("set")) == {name: "truncated"}


def test_a_wav_written_to_a_pipe_is_not_taken_for_a_truncated_one():
    content = tone("set/a.wav").read_bytes()
    Path("set/a.wav").write_bytes(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:])
    assert corpus_at("set").clips[0].duration == 1


def test_bad_files_among_good_ones_are_named_and_the_rest_train(train, songs):
    shutil.copytree(songs, "set")
    Path("set/0.wav").write_bytes(b"")
    halve("set/1.wav")
    printed = train(dset="set")
    assert all(part in printed for part in ("empty: 1 dropped", "set/0.wav", "truncated: 1 dropped", "set/1.wav"))
    assert len(metrics("run", "train/ce")) == 4


@pytest.mark.parametrize(("claimed", "real"), [(60, 5), (5, 60)])
def test_a_manifests_wrong_duration_and_rate_are_reported_and_the_files_used(claimed, real):
    tone("set/a.wav", real)
    Path("set/data.jsonl").write_text(json.dumps({"path": "a.wav", "duration": claimed, "sample_rate": 44100}))
    corpus = corpus_at("set")
    assert (corpus.clips[0].duration, corpus.clips[0].sample_rate) == (real, 8000)
    (detail,) = [problem.detail for problem in corpus.problems if problem.reason == "manifest mismatch"]
    assert f"says {claimed} s" in detail
    assert "says 44100 Hz" in detail


@pytest.mark.parametrize("transcripts", [False, True])
def test_a_transcript_far_too_long_or_short_for_its_audio_is_reported(transcripts):
    rows = {"a": (2, 28), "b": (3, 40), "c": (1, 16), "long": (1, 300), "short": (20, 5)}
    for name, (seconds, letters) in rows.items():
        tone(f"set/{name}.wav", seconds)
        Path(f"set/{name}.txt").write_text("x" * letters)
    corpus = corpus_at("set", Limits(transcripts=transcripts))
    assert reasons(corpus, transcripts) == {"long.wav": "transcript too long", "short.wav": "transcript too short"}
    assert len(corpus.clips) == (3 if transcripts else 5)


@pytest.mark.parametrize(
    ("setting", "parts"),
    [("9", ["8 too short", "datasource.min_duration"]), ("1.8", ["5 of 8", "datasource.max_dropped"])],
)
def test_losing_all_or_most_clips_stops_before_a_model_loads_and_names_the_setting(train, setting, parts):
    printed = train(f"datasource.min_duration={setting}", code=2)
    assert all(part in printed.splitlines()[-1] for part in parts)
    assert "Model" not in printed


def test_a_file_is_decoded_for_the_audit_only_once(songs, monkeypatch):
    first = corpus_at(songs)
    monkeypatch.setattr(audio_info, "inspect", None)
    assert corpus_at(songs) == first


def test_the_split_is_stable_when_files_are_added_and_keeps_a_recording_on_one_side():
    def listed(count):
        rows = [f"{tone(f'set/{n}.wav').name},{start},{start + 0.5}" for n in range(count) for start in (0, 0.5)]
        for n in range(count):  # The same samples in another container.
            soundfile.write(f"set/copy{n}.flac", soundfile.read(f"set/{n}.wav", dtype="int16")[0], 8000)
        Path("set/metadata.csv").write_text("\n".join(["file,start,end", *rows, *(f"copy{n}" for n in range(count))]))
        return sides(corpus_at("set"))

    before = listed(100)
    after = listed(150)
    assert before.items() <= after.items()
    assert 3 <= list(before.values()).count("valid") <= 36
    assert all(after[f"{n}.wav", 0] == after[f"{n}.wav", 0.5] == after[f"copy{n}.flac", 0] for n in range(150))


def test_a_corpus_with_only_train_and_test_validates_on_part_of_train(data):
    corpus = corpus_at(data / "fsdd")
    assert len(corpus.part("test")) == 300
    assert 80 < len(corpus.part("valid")) < 200


def test_check_reports_the_corpus_and_prints_only_json_when_asked(cli, songs):
    printed = cli("check", songs)
    assert all(part in printed for part in ("8 usable", "hours", "32000 Hz (8)", "1-2 s", "No problems found."))
    shutil.copytree(songs, "set")
    Path("set/0.wav").write_bytes(b"")
    report = json.loads(cli("check", "set", "--json"))
    assert report["layout"] == "folder"
    expected = {
        "path": os.path.abspath("set/1.wav"),
        "start": 0,
        "duration": 0.7,
        "text": "a piano tune",
        "speaker": "",
    }
    assert expected.items() <= report["clips"][0].items()
    problem = {"path": os.path.abspath("set/0.wav"), "reason": "empty", "dropped": True}
    assert problem.items() <= report["problems"][0].items()


def test_a_file_name_that_is_not_valid_text_trains(train):
    tone("set/a.wav").rename(os.fsdecode(b"set/caf\xe9.wav"))
    assert "training on 1 clip" in train(dset="set")


def test_prepare_writes_manifests_and_sidecars_in_audiocrafts_form(cli, songs):
    cli("prepare", songs, "out")
    assert described(corpus_at("out")) == described(corpus_at(songs))
    record = json.loads(Path("out/valid/data.jsonl").read_text())
    assert set(record) == {"path", "duration", "sample_rate", "amplitude", "weight", "info_path"}
    sidecar = json.loads(Path(record["path"]).with_suffix(".json").read_text())
    assert set(sidecar) >= {"title", "artist", "key", "bpm", "genre", "moods", "keywords", "name", "instrument"}
    assert "already exists" in cli("prepare", songs, "out", code=2)
    assert "never written to" in cli("prepare", songs, songs / "out", code=2)


def test_prepare_cuts_segments_out(cli):
    Path("set").mkdir()
    soundfile.write("set/a.wav", noise(3), 48000)
    Path("set/metadata.csv").write_text("file,start,end,text\na.wav,1,2.5,words\n")
    cli("prepare", "set", "out")
    (clip,) = corpus_at("out").clips
    np.testing.assert_allclose(audio.read(clip.path, 48000), noise(3)[48000:120000], atol=1e-4)
    assert clip.text == "words"


def test_prepare_keeps_both_channels_of_a_segment(cli):
    left = 0.3 * np.sin(np.arange(16000) / 5)
    Path("set").mkdir()
    soundfile.write("set/a.wav", np.stack([left, left / 3], axis=1), 8000)
    Path("set/metadata.csv").write_text("file_name,text,start_s,end_s\na.wav,calm,0.1,1.1\n")
    cli("prepare", "set", "out")
    (clip,) = corpus_at("out").clips
    np.testing.assert_allclose(clip.read(8000, channels=2), [left[800:8800], left[800:8800] / 3], atol=1e-4)


def test_prepare_keeps_a_transcript_and_the_description_of_its_voice(cli):
    tone("set/a.wav")
    Path("set/metadata.csv").write_text("file_name,text,description,speaker\na.wav,Shut the gate.,A calm voice.,Ana\n")
    cli("prepare", "set", "out")
    (clip,) = corpus_at("out").clips
    assert (clip.text, clip.tags, clip.speaker) == ("Shut the gate.", {"description": "A calm voice."}, "Ana")
