import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import soundfile
from helpers import ROOT, SPEECH, corpus_at, save_dac


def recipe(name, *arguments, code=0, **variables):
    command = ["bash", ROOT / "egs" / name / "run.sh", *map(str, arguments)]
    env = os.environ | {"PYTHON": sys.executable, "no_proxy": "127.0.0.1"} | variables
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == code, done.stdout
    return done.stdout


def test_the_ljspeech_recipe_downloads_checks_trains_evaluates_and_exports(data):
    archive = shutil.make_archive("served/lj", "tar", data / "layouts", "coqui-ljspeech")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path(archive).parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        printed = recipe(
            "ljspeech", "lj", "run", "--stop-stage", 2, URL=f"http://127.0.0.1:{server.server_port}/lj.tar"
        )
        server.shutdown()
    assert "8 usable" in printed
    assert "Stage 3" not in printed
    small = [s for s in SPEECH if not s.startswith(("solver", "codec", "dataset.segment", "cache"))]
    codec = (f"compression_model_checkpoint={save_dac(Path('dac'))}", "codec.codebooks=2", "cache.variants=1")
    printed = recipe("ljspeech", "lj", "run", "--stage", 3, *small, *codec, ASR="openai/whisper-tiny")
    assert "Stage 2" not in printed
    assert "codec round trip" in printed
    assert soundfile.info("run/sentence.wav").samplerate == 44100


def test_the_fsdd_recipe_never_trains_on_a_string_that_it_tests(data):
    assert "Using the copy" in recipe("fsdd", data / "fsdd", "run", "--stop-stage", 2)
    corpus = corpus_at("run/strings")
    trained = "\n".join(clip.text for clip in corpus.part("train"))
    assert len({clip.speaker for clip in corpus.part("test")}) == 6
    assert all(len(clip.text.split()) == 4 and clip.text not in trained for clip in corpus.part("test"))


def test_a_recipe_without_its_folders_shows_its_usage():
    assert "usage: bash" in recipe("fsdd", "only-one", code=2)
