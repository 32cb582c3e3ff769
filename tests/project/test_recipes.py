import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import soundfile
from helpers import ROOT, SMALLEST, SPEECH, corpus_at, metrics, save_dac

from audiotrain import audio
from audiotrain.metrics.musical import matches
from audiotrain.text.captions import caption

pytestmark = pytest.mark.slow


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


def test_the_voice_recipes_two_sets_of_sentences_share_none_with_each_other_or_the_prompts(data):
    tuning, test = ({*(ROOT / f"egs/voice/{name}.txt").read_text().splitlines()} for name in ("tuning", "test"))
    assert len(tuning) == len(test) == 100
    assert not tuning & test
    assert not (tuning | test) & {clip.text for clip in corpus_at(data / "asterisk-en").clips}


def test_the_fsdd_recipe_never_trains_on_a_string_that_it_tests(data):
    assert "Using the copy" in recipe("fsdd", data / "fsdd", "run", "--stop-stage", 2)
    corpus = corpus_at("run/strings")
    trained = "\n".join(clip.text for clip in corpus.part("train"))
    assert len({clip.speaker for clip in corpus.part("test")}) == 6
    assert all(len(clip.text.split()) == 4 and clip.text not in trained for clip in corpus.part("test"))


def test_a_recipe_without_its_folders_shows_its_usage():
    assert "usage: bash" in recipe("fsdd", "only-one", code=2)


def test_the_musicgen_recipe_goes_from_songs_to_a_stereo_lora_samples_and_exports(songs, stereo_folder):
    small = (f"init_from={stereo_folder}", "dataset.segment_duration=0.4", "dataset.batch_size=2", "optim.steps=2")
    recipe("musicgen_finetune", songs, "run", *small, SCORER="none")
    for made in ("prompted/0001.wav", "report.html", "adapter/adapter.safetensors", "transformers/model.safetensors"):
        assert Path("run", made).exists()


def test_the_folk_recipe_renders_clips_in_their_keys_and_tempos_and_holds_combinations_out(data):
    if not shutil.which("fluidsynth") and not os.environ.get("CI"):
        pytest.skip("FluidSynth is not installed")
    Path("few/MIDI").mkdir(parents=True)
    for path in sorted(data.glob("nottingham/MIDI/reelsa-c*.mid"))[:40]:
        shutil.copy(path, "few/MIDI")
    recipe("folk", "few", "run", "--stop-stage", 2, CLIPS_OF_EACH="1")
    corpus = corpus_at("run/clips")
    trained, tested = ({caption("", clip.tags) for clip in corpus.part(split)} for split in ("train", "test"))
    assert (len(trained), len(tested)) == (60, 72)
    clips = corpus.part("train")[::3]
    found = matches([caption("", clip.tags) for clip in clips], [audio.read(clip.path, 32000) for clip in clips], 32000)
    assert found["key"] > 0.5
    assert found["tempo"] > 0.8


def test_the_ablation_recipe_trains_each_variant_and_compares_them(songs):
    printed = recipe("ablation", songs, "runs", *SMALLEST[1:], "seed=1")
    losses = {run.name: metrics(run, "valid/ce")[-1][1] for run in Path("runs").glob("*experiment*")}
    assert len(set(losses.values())) == 3, losses
    assert "ideas.GatedAttention" in printed.partition("valid loss")[0].rpartition("Done in")[2]
