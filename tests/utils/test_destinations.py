"""A command that is pointed at a user's own files refuses, and changes nothing."""

import errno
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pysubs2
import pytest
import soundfile
from helpers import ROOT, metrics, tone
from tinytag import TinyTag

from audiotrain import UserError, audio
from audiotrain.audio.writing import write_normalised
from audiotrain.commands.main import main
from audiotrain.utils.destinations import AUDIO_COMMENT, is_generated_audio

EXPORT = ROOT / "tests/stored/format_1/export"
VOICE = ROOT / "tests/stored/format_1/voice"
KINDS = ["wav", "flac", "ogg", "mp3"]


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@contextmanager
def nothing_changes():
    before = snapshot()
    yield
    assert snapshot() == before


def write(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.fixture
def run(trained):
    return shutil.copytree(trained, "run")


@pytest.mark.parametrize("name", ["config.yaml", "data.json", "metrics.jsonl", "checkpoints/mine.ckpt", "a/b/notes"])
def test_a_run_refuses_a_folder_with_a_file_of_the_users(train, name):
    write(f"project/{name}")
    with nothing_changes():
        assert "project is not a run's folder" in train(run="project", code=2)


def test_a_run_refuses_to_write_into_its_data(train, songs):
    shutil.copytree(songs, "songs")
    with nothing_changes():
        assert "run_dir=songs/run" in train(run="songs", dset="songs", code=2)


def test_a_copy_of_a_runs_config_does_not_make_a_folder_a_run(train, trained):
    write("project/config.yaml", (trained / "config.yaml").read_text())
    with nothing_changes():
        train(run="project", code=2)


@pytest.mark.parametrize("out", ["run/checkpoints/step_000006.ckpt", "run/config.yaml", "page.html", "run"])
def test_a_report_replaces_nothing_but_a_report(cli, run, out):
    write("page.html", "<title>My page</title>")
    with nothing_changes():
        assert out in cli("report", run, "--out", out, code=2)


def test_a_report_replaces_an_earlier_one(cli, run):
    cli("report", run, "--out", "page.html")
    earlier = Path("page.html").read_text()
    cli("report", run, "--out", "page.html", "--checkpoint", "last")
    assert Path("page.html").read_text() != earlier


@pytest.mark.parametrize("name", ["v1/tokens/mine/notes.txt", "v1/audit/2025.csv", "v1/demo/song.flac"])
def test_a_folder_that_only_looks_like_a_cache_is_not_cleared(cli, name):
    write(f"project/{name}")
    with nothing_changes():
        assert name in cli("cache", "clear", "--path", "project", code=2)


@pytest.mark.parametrize(("source", "out"), [("songs/0.wav", "songs/out"), ("songs", "songs/out"), ("songs", "mine")])
def test_manifests_go_only_to_a_new_folder_outside_the_data(cli, songs, source, out):
    shutil.copytree(songs, "songs")
    write("mine/train/data.jsonl")
    with nothing_changes():
        assert out in cli("prepare", source, out, code=2)


def test_an_export_refuses_a_folder_that_holds_anything(cli, run):
    write("mine/README.md")
    with nothing_changes():
        assert "not an empty folder" in cli("export", run, "mine", code=2)


def test_a_report_replaces_another_file_with_overwrite(cli, run):
    write("page.html", "<title>My page</title>")
    assert "--overwrite" in cli("report", run, "--out", "page.html", code=2)
    cli("report", run, "--out", "page.html", "--overwrite")
    assert "audiotrain report" in Path("page.html").read_text()


@pytest.mark.parametrize("kind", KINDS)
def test_generated_audio_replaces_a_recording_only_with_overwrite(cli, kind):
    generate = ["generate", EXPORT, "--duration", "0.2", "--out", tone(f"mine/take.{kind}")]
    with nothing_changes():
        assert "--overwrite" in cli(*generate, code=2)
    cli(*generate, "--overwrite")
    assert soundfile.info(f"mine/take.{kind}").duration == pytest.approx(0.2)


def test_generated_audio_never_replaces_its_own_prompt(cli):
    os.symlink(tone("mine/take.wav"), "link.wav")
    with nothing_changes():
        options = ["--out", "link.wav", "--prompt-audio", "mine/take.wav", "--overwrite"]
        assert "which this command reads" in cli("generate", EXPORT, *options, code=2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_generated_file_is_recognised_and_replaced(cli, kind):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 20 * 32000).astype(np.float32)
    write_normalised(Path(f"a.{kind}"), np.split(noise, 20), 32000, None)
    cli("generate", EXPORT, "--duration", "0.2", "--out", f"a.{kind}")
    assert soundfile.info(f"a.{kind}").duration == pytest.approx(0.2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_generated_file_that_was_edited_is_kept_although_its_tag_is(cli, kind):
    generate = ["generate", EXPORT, "--duration", "0.2", "--out", f"a.{kind}"]
    cli(*generate)
    samples, rate = soundfile.read(f"a.{kind}")
    comment = TinyTag.get(f"a.{kind}").comment
    with soundfile.SoundFile(f"a.{kind}", "w", rate, 1) as file:
        file.comment = comment
        file.write(samples[::-1])
    assert is_generated_audio(f"a.{kind}")
    with nothing_changes():
        assert "edited since" in cli(*generate, code=2)


@pytest.mark.parametrize("kind", KINDS)
def test_audio_that_was_saved_from_a_pipe_is_recognised(capfdbinary, kind):
    assert main(["generate", str(EXPORT), "--duration", "0.2", "--format", kind, "--out", "-"]) == 0
    Path(f"a.{kind}").write_bytes(capfdbinary.readouterr().out)
    assert is_generated_audio(f"a.{kind}")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tag", "words"), [("title", AUDIO_COMMENT), ("comment", f"Not {AUDIO_COMMENT}")])
def test_a_recording_that_mentions_audiotrain_is_kept(cli, kind, tag, words):
    with soundfile.SoundFile(f"talk.{kind}", "w", 8000, 1) as file:
        setattr(file, tag, words)
        file.write(np.zeros(8000))
    assert AUDIO_COMMENT.encode() in Path(f"talk.{kind}").read_bytes()
    with nothing_changes():
        cli("generate", EXPORT, "--out", f"talk.{kind}", code=2)


def test_samples_replace_a_recording_only_with_overwrite():
    path = tone("mine/take.wav")
    with nothing_changes(), pytest.raises(UserError, match="overwrite=True"):
        audio.write(path, np.zeros(80, np.float32), 8000)
    audio.write(path, np.zeros(80, np.float32), 8000, overwrite=True)
    assert soundfile.info(path).frames == 80


def test_numbered_files_replace_earlier_results_but_recordings_only_with_overwrite(cli):
    write("lines.txt", "flute\npiano")
    generate = ["generate", EXPORT, "--duration", "0.2", "--text-file", "lines.txt", "--out"]
    cli(*generate, "results")
    cli(*generate, "results")
    tone("takes/0001.wav")
    with nothing_changes():
        assert "takes/0001.wav" in cli(*generate, "takes", code=2)
    cli(*generate, "takes", "--overwrite")
    assert is_generated_audio("takes/0001.wav")


def test_a_document_replaces_a_real_audiobook_only_with_overwrite(cli):
    write("book.md", "ab ba")
    read = ["generate", VOICE, "--document", "book.md", "--out", tone("books/book.mp3")]
    with nothing_changes():
        assert "--overwrite" in cli(*read, code=2)
    cli(*read, "--overwrite")
    cli(*read)


@pytest.mark.parametrize("name", ["book.srt", "book.vtt"])
def test_subtitles_are_replaced_until_they_are_corrected_by_hand(cli, name):
    read = ["generate", VOICE, "--text", "ab ba", "--out", "book.wav", "--subtitles", name]
    cli(*read)
    cli(*read)
    write(name, Path(name).read_text().replace("ab ba", "Ab ba"))
    with nothing_changes():
        assert f"{name} already exists" in cli(*read, code=2)
    cli(*read, "--overwrite")
    assert [cue.text for cue in pysubs2.load(name)] == ["ab ba"]


@pytest.fixture
def checkpoints_on_another_disk(train, monkeypatch):
    train("checkpoint.every_steps=2", "checkpoint.keep_last=2")
    shutil.move("run/checkpoints", "disk")
    os.symlink(Path("disk").absolute(), "run/checkpoints")

    def within_one_disk(rename):
        def checked(source, target, **options):
            sides = {Path(path).resolve().is_relative_to(Path("disk").resolve()) for path in (source, target)}
            if len(sides) > 1:
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            rename(source, target, **options)

        return checked

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, within_one_disk(getattr(os, name)))


def test_a_damaged_checkpoint_on_another_disk_is_skipped(train, checkpoints_on_another_disk):
    write("disk/step_000004.ckpt")
    assert "resuming from step 2" in train("checkpoint.every_steps=2")
    assert [step for step, _ in metrics("run", "train/ce")] == [1, 2, 3, 4]


def test_a_run_whose_disk_is_not_mounted_is_refused(train, checkpoints_on_another_disk):
    shutil.move("disk", "unmounted")
    with nothing_changes():
        assert "Mount its disk" in train("optim.steps=6", code=2)
