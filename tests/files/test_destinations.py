"""A command that is pointed at a user's own files refuses, and changes nothing."""

import errno
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import soundfile
from helpers import metrics, tone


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
    Path("page.html").write_text(Path("page.html").read_text() + "stale")
    cli("report", run, "--out", "page.html")
    assert not Path("page.html").read_text().endswith("stale")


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


def test_generated_audio_replaces_named_audio_but_no_other_file_and_never_its_prompt(cli, trained):
    generate = ["generate", trained, "--duration", "0.2", "--out"]
    write("notes.wav")
    tone("mine/take.wav")
    os.symlink("mine/take.wav", "link.wav")
    with nothing_changes():
        assert "is not an audio file" in cli(*generate, "notes.wav", code=2)
        assert "which this command reads" in cli(*generate, "link.wav", "--prompt-audio", "mine/take.wav", code=2)
    cli(*generate, "mine/take.wav")
    assert soundfile.info("mine/take.wav").duration == pytest.approx(0.2)


def test_generated_audio_never_replaces_a_recording_that_the_run_trains_on(cli, train):
    recordings = [tone(f"my songs/{name}.wav", 2) for name in "ab"]
    train(dset="my songs")
    with nothing_changes():
        for model in ("run", "run/checkpoints/step_000004.ckpt"):
            assert "source data" in cli("generate", model, "--out", recordings[0], code=2)
        assert "'run_dir=my songs/run'" in train(dset="my songs", run="my songs", code=2)


@pytest.mark.parametrize("kind", ["wav", "flac", "ogg", "mp3"])
def test_numbered_files_replace_earlier_results_but_not_recordings(cli, trained, kind):
    write("lines.txt", "flute\npiano")
    generate = ["generate", trained, "--duration", "0.2", "--text-file", "lines.txt", "--format", kind, "--out"]
    cli(*generate, "results")
    cli(*generate, "results")
    tone(f"takes/0001.{kind}")
    with nothing_changes():
        assert f"takes/0001.{kind}" in cli(*generate, "takes", code=2)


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


def test_a_damaged_checkpoint_on_another_disk_is_passed_over(train, checkpoints_on_another_disk):
    write("disk/step_000004.ckpt")
    assert "resuming from step 2" in train("checkpoint.every_steps=2")
    assert [step for step, _ in metrics("run", "train/ce")] == [1, 2, 3, 4]


def test_a_run_whose_disk_is_not_mounted_is_refused(train, checkpoints_on_another_disk):
    shutil.move("disk", "unmounted")
    with nothing_changes():
        assert "Mount its disk" in train("optim.steps=6", code=2)
