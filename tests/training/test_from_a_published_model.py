"""The way from a published model to one's own."""

import hashlib
import http.server
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import soundfile
import torch
from helpers import save_clap, small, tone

import audiotrain
from audiotrain.metrics.music import Scorer
from audiotrain.utils.errors import UserError

BRIEF = (
    "dataset.segment_duration=0.4",
    "dataset.batch_size=4",
    "optim.steps=1",
    "generate.every_steps=0",
    "run_dir=run",
)


@pytest.fixture
def album():
    for name in "abc":
        tone(f"album/{name}.wav")
    return "album"


def training_texts(*overrides):
    job = audiotrain.build(overrides=[*BRIEF, "conditioners.description.t5.word_dropout=0", *overrides])
    batches = job.datamodule.batches
    return {batches._prompt(segment, step, 0).text for step in range(30) for segment in batches.segments(step)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "texts"),
    [(None, {"", "my music"}), ("Ann's folk, live", {"", "Ann's folk, live"}), ("none", {""})],
)
def test_songs_without_captions_are_tuned_under_a_default_one(album, musicgen_folder, given, texts):
    setting = [f"datasource.default_caption={given}"] if given else []
    assert training_texts(f"dset={album}", f"init_from={musicgen_folder}", *setting) == texts


@pytest.mark.slow
def test_a_caption_of_its_own_is_kept(album, musicgen_folder):
    Path("album/a.txt").write_text("drums")
    assert training_texts(f"dset={album}", f"init_from={musicgen_folder}") == {"", "drums", "my music"}


def test_the_default_caption_is_said_and_is_what_plays_without_a_text(cli, album, musicgen_folder):
    printed = cli(*BRIEF, f"dset={album}", f"init_from={musicgen_folder}")
    assert 'the caption "my music" (datasource.default_caption) on every clip' in printed
    assert "--text 'my music'" in printed or '--text "my music"' in printed
    for format in ("audiotrain", "transformers"):
        model = audiotrain.load(audiotrain.export("run", format, format=format))
        assert torch.equal(*(model.generate_tokens(text, duration=0.1, seed=0) for text in ("", "my music")))


@pytest.mark.slow
def test_from_scratch_there_is_a_default_caption_only_if_one_is_given(album):
    assert audiotrain.build(**small(album)).model.conditioner.text is None
    model = audiotrain.build(**small(album, datasource__default_caption="humming")).model
    assert model.conditioner.text.tokenizer.unseen("humming drums") == ["drums"]


@pytest.mark.slow
def test_short_segments_leave_the_pretrained_window_alone(cli, album, musicgen_folder):
    command = (*BRIEF, f"dset={album}", f"init_from={musicgen_folder}")
    cli(*command, "generate.every_steps=1", "dataset.generate.num_samples=1")
    assert soundfile.info(next(Path("run/samples").rglob("*.wav"))).duration == 0.4
    job = audiotrain.build(overrides=[*command, "optim.steps=2"])
    assert job.datamodule.batches[0].tokens.shape[2] == 20
    assert job.model.window == audiotrain.load("run").window == 1500


@pytest.mark.parametrize(("half", "kind"), [("text", "captions"), ("audio", "sounds")])
@pytest.mark.slow
def test_a_scorer_that_gives_everything_one_embedding_is_refused(half, kind):
    with pytest.raises(UserError, match=f"cannot tell {kind} apart"):
        Scorer(str(save_clap("clap", collapsed=half)), torch.device("cpu"))


@pytest.mark.slow
def test_a_model_is_downloaded_in_one_format_with_progress(encodec_folder):
    weights = (encodec_folder / "model.safetensors").read_bytes()
    files = {
        "config.json": (encodec_folder / "config.json").read_bytes(),
        "model.safetensors": weights,
        "pytorch_model.bin": b"old",
    }
    fetched = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            self.send_response(200 if name in files else 404)
            headers = {
                "X-Repo-Commit": "a" * 40,
                "ETag": f'"{hashlib.sha1(name.encode()).hexdigest()}"',
                "Content-Length": len(files.get(name, b"")),
            }
            for header, value in (headers | ({} if name in files else {"X-Error-Code": "EntryNotFound"})).items():
                self.send_header(header, value)
            self.end_headers()
            return files.get(name, b"")

        def do_GET(self):
            content = self.do_HEAD()
            fetched.append(self.path.rpartition("/")[2])
            time.sleep(1.2 if content == weights else 0)
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    program = (
        "from audiotrain.utils import console; console.SECONDS_BETWEEN_LINES = 0\n"
        "from audiotrain.codec.pretrained import Encodec; Encodec.from_pretrained('some/codec')"
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": "hub", "NO_PROXY": "127.0.0.1"}
        done = subprocess.run([sys.executable, "-c", program], env=os.environ | hub, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    assert "Downloading some/codec: 100%" in done.stderr
    assert [name for name in fetched if name in files] == ["config.json", "model.safetensors"]


@pytest.mark.slow
def test_a_run_may_hold_its_own_data_but_nothing_else(train):
    for name in "abc":
        tone(f"run/clips/{name}.wav")
        tone(f"other/samples/{name}.wav")
    assert "not a run's folder" in train(code=2)
    assert "not a run's folder" in train(dset="other/samples", run="other", code=2)
    train(dset="run/clips")
    assert len(list(Path("run/clips").iterdir())) == 3
