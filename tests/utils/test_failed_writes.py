"""A write that fails stops its command, and a command that is killed leaves nothing behind for long."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

import audiotrain
from audiotrain import UserError, audio
from audiotrain.audio.writing import Encoder
from audiotrain.commands.main import main
from audiotrain.utils import files

EXPORT = ROOT / "tests/stored/format_1/export"
VOICE = ROOT / "tests/stored/format_1/voice"
KINDS = ["wav", "flac", "ogg", "mp3"]
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 32000).astype(np.float32)
# It starts a file and a folder, says so, and finishes them when its input ends.
WRITER = """
import sys
from pathlib import Path
from audiotrain.utils import files

with files.atomic(Path("book.mp3")) as file, files.staged_folder(Path("model")) as folder:
    file.write_text("sound")
    (folder / "weights").write_text("numbers")
    print(flush=True)
    sys.stdin.read()
"""

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@contextmanager
def disk_full_at(size, is_freed=True):
    """The system refuses a write past `size` bytes of any file. With `is_freed`, it refuses only until Python hears."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def free(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    previous = signal.signal(signal.SIGXFSZ, free if is_freed else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        free()
        signal.signal(signal.SIGXFSZ, previous)


@pytest.mark.parametrize("kind", KINDS)
def test_a_document_stops_at_the_first_write_error_though_the_disk_is_freed(capsys, kind):
    Path("book.txt").write_text("ab ba cab.\n\n" * 500)
    with disk_full_at(10_000):
        code = main(["generate", str(VOICE), "--document", "book.txt", "--out", f"b.{kind}", "--subtitles", "b.srt"])
    assert code == 2
    assert f"Cannot write b.{kind}: File too large" in capsys.readouterr().err
    assert os.listdir() == ["book.txt"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_write_error_in_the_last_bytes_keeps_the_old_file(kind):
    path = Path(f"a.{kind}")
    audio.write(path, NOISE, 32000)
    old = path.read_bytes()
    with disk_full_at(len(old) - 1, is_freed=False), pytest.raises(UserError, match="File too large"):
        audio.write(path, NOISE, 32000, overwrite=True)
    assert {file: file.read_bytes() for file in Path().iterdir()} == {path: old}


@pytest.mark.slow
@pytest.mark.parametrize("format", ["audiotrain", "transformers", "audiocraft"])
def test_an_export_stops_at_a_write_error(format):
    model = audiotrain.load(ROOT / "tests/stored/audiocraft")
    with disk_full_at(10_000), pytest.raises(UserError, match=r"Cannot write out: .*File too large"):
        audiotrain.export(model, "out", format=format)
    assert os.listdir() == []


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("kind", KINDS)
def test_a_write_error_on_standard_output_stops_the_command(capsys, monkeypatch, kind):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["generate", str(EXPORT), "--duration", "0.2", "--format", kind, "--out", "-"]) == 2
    assert "Cannot write to standard output: No space left on device" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mp3", "opus", "flac"])
def test_ctrl_c_while_encoding_for_a_pipe_is_never_lost(kind):
    """Short blocks spend most of their time in PyAV's filters, which lose about one interrupt in five."""
    is_pressed = threading.Event()

    def press():
        os.kill(os.getpid(), signal.SIGINT)
        is_pressed.set()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(60):
            is_pressed.clear()
            encoder, timer = Encoder(kind, 48000, 1), threading.Timer(0.001, press)
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                while not is_pressed.is_set():
                    encoder.add(NOISE[:500])
                timer.join()
            timer.join()
            encoder.close()
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.fixture
def writer():
    with subprocess.Popen([sys.executable, "-c", WRITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert list(Path().glob(".*.partial/weights"))
        yield process


@pytest.mark.slow
@pytest.mark.parametrize("command", [("export", EXPORT, "next"), ("generate", VOICE, "--text", "ab", "--out", "n.wav")])
def test_the_next_command_removes_what_a_killed_one_left(cli, writer, command):
    writer.kill()
    writer.wait()
    Path(".notes.partial").write_text("mine")
    cli(*command)
    assert sorted(os.listdir()) == [".notes.partial", command[-1]]


@pytest.mark.slow
def test_the_partial_files_of_a_live_process_are_kept(cli, writer):
    for path in Path().iterdir():
        os.utime(path, (0, 0))
    cli("export", EXPORT, "next")
    writer.communicate()
    assert sorted(os.listdir()) == ["book.mp3", "model", "next"]
    assert Path("model/weights").read_text() == "numbers"


@pytest.mark.slow
def test_a_file_system_without_locks_is_written_to_and_keeps_others_partial_files(writer, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    files.write_text(Path("notes.txt"), "words")
    writer.communicate()
    assert sorted(os.listdir()) == ["book.mp3", "model", "notes.txt"]


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_printing_to_a_full_disk_stops_with_one_line(songs, options):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "audiotrain", "check", songs, *options]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "Cannot write to standard output" in result.stderr
