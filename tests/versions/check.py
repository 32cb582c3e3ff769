"""Use an installed audiotrain as a user would, to check the versions of its dependencies. See `make test-versions`.

    python tests/versions/check.py VOICE [--extras]

VOICE is a folder of transcribed English speech. This is not a pytest file, because the environment must hold only
what audiotrain's own requirements bring.
"""

import argparse
import csv
import http.client
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import av
import numpy as np
import openpyxl
import soundfile
import torch
import transformers

import audiotrain
from audiotrain import audio
from audiotrain.audio.beats import track_beats
from audiotrain.audio.writing import encoded
from audiotrain.codec.pretrained import PackagedEncodec
from audiotrain.commands.main import main
from audiotrain.corpus import demo
from audiotrain.utils.destinations import is_generated_audio

STORED = Path(__file__).absolute().parents[1] / "stored"
ASR = "openai/whisper-tiny"
RATE = 16000
BRIEFLY = ("optim.steps=4", "schedule.cosine.warmup=2", "dataset.batch_size=4", "dataset.generate.num_samples=1")
SMALL = ("transformer_lm={dim:32,num_layers:1}", "trainer.accelerator=cpu")
MUSIC = ("solver=musicgen/mini", "dset=songs", "dataset.segment_duration=1", "cache.variants=1", *SMALL, *BRIEFLY)


def cli(*arguments):
    """Run a command in this process, which saves importing torch each time, and return what it printed."""
    printed = StringIO()
    with redirect_stdout(printed), redirect_stderr(printed):
        code = main([str(argument) for argument in arguments])
    assert code == 0, printed.getvalue()
    return printed.getvalue()


def rows_of(table):
    with open(table, encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def make_data(voice):
    """Captioned tunes, a table of real sentences, and one MP3 of some of those sentences."""
    for number in range(6):
        tune = demo.tune("flute", "D", 120, np.random.default_rng(number))
        audio.write(f"songs/{number}.{['mp3', 'flac', 'ogg'][number % 3]}", tune, demo.RATE)
        Path(f"songs/{number}.txt").write_text("flute, D major, 120 bpm")
    rows = [row for row in rows_of(voice / "metadata.csv") if 15 < len(row["text"]) < 45][:40]
    workbook = openpyxl.Workbook()
    for row in [("file_name", "text"), *((str(voice / row["file_name"]), row["text"]) for row in rows)]:
        workbook.active.append(row)
    workbook.save("sentences.xlsx")
    sentences = [np.pad(audio.read(voice / row["file_name"], RATE), (RATE, 0)) for row in rows[:4]]
    audio.write("talk/talk.mp3", np.concatenate(sentences), RATE)


def read_data():
    samples = audio.read("talk/talk.mp3", RATE)
    Path("timed").mkdir()
    Path("timed/a.aac").write_bytes(encoded(samples, RATE, "aac"))
    Path("timed/a.srt").write_text("1\n00:00:01,000 --> 00:00:03,000\nA café à la mode.\n", encoding="cp1252")
    assert "1 clip" in cli("check", "timed", "solver=tts/mini")


def train_music():
    cli(*MUSIC, "run_dir=music")
    assert "resuming" in cli(*MUSIC, "run_dir=music", "optim.steps=6", "dataset.num_workers=1")
    assert list(Path("music/tensorboard").rglob("events.*"))
    cli(*MUSIC, "run_dir=t5", "conditioners.description.model=t5", "conditioners.description.t5.name=t5-small")
    cli(*MUSIC, "run_dir=dadam", "optim.optimizer=dadam", "optim.lr=1")


def generate_export_and_report():
    cli("export", "music", "exported")
    for kind in ("wav", "flac", "ogg", "mp3"):
        cli("generate", "exported", "--text", "flute", "--duration", 1, "--out", f"a.{kind}")
        assert abs(soundfile.info(f"a.{kind}").duration - 1) < 0.1 and is_generated_audio(f"a.{kind}")
    cli("report", "music")
    assert "<audio" in Path("music/report.html").read_text()


def convert_published_models():
    for name in ("audiocraft", "parler"):
        cli("export", STORED / name, name, "--format", "transformers")
        cli("generate", name, "--text", "a flute", "--duration", 0.2, "--out", f"{name}.wav")


def label_an_mp3():
    cli("label", "talk", "talk_labels", "--asr", ASR)
    assert len(" ".join(row["text"] for row in rows_of("talk_labels/metadata.csv")).split()) > 8


def label_music():
    cli("label", "songs", "song_labels", "--task", "music", "--clap", "none")
    assert "bpm" in Path("song_labels/metadata.csv").read_text()


def track_the_beat():
    """In every quarter of a beat, since the margins that free a clip's ends depend on how librosa tracks."""
    for start in (0.05, 0.175, 0.3, 0.425):
        beats = np.arange(start, 5.8, 0.5)
        loudness = np.exp(-40 * ((np.arange(6 * RATE) / RATE - start) % 0.25))
        loudness *= np.where((np.arange(6 * RATE) / RATE - start) % 0.5 < 0.25, 0.3, 0.1)
        found = track_beats([(loudness * np.random.default_rng(0).standard_normal(6 * RATE)).astype(np.float32)])
        assert np.abs(beats[1:, None] - found["time"]).min(1).max() < 0.02, found


def train_a_voice():
    phones = "conditioners.description.phones={dim:32,num_layers:1}"
    cli("solver=tts/voice", "dset=sentences.xlsx", "run_dir=voice", phones, *SMALL, *BRIEFLY)
    Path("book.md").write_text("# One\n\nIt cost $21 on 3 May 2020.")
    cli("generate", "voice", "--document", "book.md", "--out", "book.mp3", "--subtitles", "book.srt")
    assert Path("book.srt").read_text().count("-->") == 2


def export_for_piper():
    cli("export", "voice", "for_piper", "--format", "piper")
    import onnx

    onnx.checker.check_model("for_piper/for_piper.onnx", full_check=True)


def evaluate_the_voice():
    results = audiotrain.evaluate("voice", asr=ASR, limit=2)
    assert results["real"].keys() >= {"wer", "mos", "speaker_similarity"}, results


def serve():
    command = [sys.executable, "-m", "audiotrain", "serve", "music", "voice", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(re.search(r":(\d+) ", line)[1]) for line in server.stdout if "Serving at" in line)

            def request(path, body=None):
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
                content = json.dumps(body) if body else None
                connection.request("POST" if body else "GET", path, content, {"Content-Type": "application/json"})
                return connection.getresponse().read()

            assert b"<html" in request("/") and b"/v1/audio/speech" in request("/openapi.json")
            assert [model["id"] for model in json.loads(request("/v1/models"))["data"]] == ["music", "voice"]
            assert "input" in json.loads(request("/v1/audio/speech", {"voice": "alloy"}))["error"]["message"]
            for route, kind in [("speech", "mp3"), ("speech", "opus"), ("speech", "aac"), ("music", "flac")]:
                reply = Path(f"served.{kind}")
                reply.write_bytes(request(f"/v1/audio/{route}", {"input": "A flute.", "response_format": kind}))
                assert len(audio.read(reply, RATE)) > RATE / 10 and is_generated_audio(reply), kind
        finally:
            server.terminate()


def read_parquet():
    import pyarrow.parquet

    cells = [{"bytes": Path(f"songs/{name}").read_bytes(), "path": name} for name in ("0.mp3", "1.flac")]
    pyarrow.parquet.write_table(pyarrow.table({"audio": cells, "caption": ["a flute"] * 2}), "songs.parquet")
    assert "2 clips" in cli("check", "songs.parquet")


def encode_with_the_encodec_package():
    assert PackagedEncodec(1.5).encode(torch.zeros(1, 3200)).shape == (1, 2, 10)


def sweep():
    cli("--multirun", *MUSIC, "run_dir=sweep", "seed=1,2", "hydra/launcher=joblib", "hydra.launcher.n_jobs=1")
    assert len(list(Path("sweep").glob("*/metrics.jsonl"))) == 2
    assert "submitit" in cli("--multirun", *MUSIC, "hydra/launcher=submitit_slurm", "--cfg", "hydra")


PLAIN = [read_data, train_music, generate_export_and_report, convert_published_models, label_an_mp3]
PLAIN += [label_music, track_the_beat]
EXTRAS = [train_a_voice, export_for_piper, evaluate_the_voice, serve, read_parquet]
EXTRAS += [encode_with_the_encodec_package, sweep]


def passes(check):
    started = time.monotonic()
    try:
        check()
    except Exception:
        print(f"FAILED {check.__name__}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"passed {check.__name__} ({time.monotonic() - started:.0f} s)", flush=True)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("voice", type=lambda path: Path(path).absolute())
    parser.add_argument("--extras", action="store_true", help="every extra is installed")
    args = parser.parse_args()
    libraries = [f"{module.__name__} {module.__version__}" for module in (torch, transformers, av, np)]
    print(f"Python {platform.python_version()}, {', '.join(libraries)}", flush=True)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["AUDIOTRAIN_CACHE"] = str(Path("cache").absolute())
        make_data(args.voice)
        results = [passes(check) for check in PLAIN + EXTRAS * args.extras]
    sys.exit(not all(results))
