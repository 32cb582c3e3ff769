"""For the server's tests: real servers on the loopback address, in a thread or in a process of their own."""

import http.client
import json
import re
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from helpers import ESPEAK_SPEECH, ROOT, corpus_at, finish, launch, tone

from audiotrain.labelling.base import Row, model_labelled
from audiotrain.labelling.table import LabelTable
from audiotrain.serve import server
from audiotrain.serve.options import ServerOptions
from audiotrain.serve.registry import ModelRegistry

STEREO_MELODY_MODEL = ROOT / "tests/stored/format_2/export"
PARLER = ROOT / "tests/stored/parler"
MUSIC_MODEL = ROOT / "tests/stored/release_88bb2c5/music_export"
BEEPING_VOICE = ROOT / "tests/stored/release_88bb2c5/voice_export"  # From solver=tts, with two speakers.
ALIGNED_VOICE = ROOT / "tests/stored/release_10f4733_families/voice"  # A run of solver=tts/voice.
HOSTILE = "<img src=x onerror=document.title='hit'> & <b>bold</b>"


class Client:
    def __init__(self, port, wyoming_port=None):
        self.port = port
        self.wyoming_port = wyoming_port
        self.url = f"http://127.0.0.1:{port}"

    def open(self, path, body=None, method=None, **headers):
        """The response, with its body still to be read. In a header's name, _ stands for a hyphen."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): v for name, v in headers.items()}
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
        response = connection.getresponse()
        response.hang_up = lambda: (response.close(), connection.close())
        return response

    def get(self, path, body=None, method=None, status=200, **headers):
        response = self.open(path, body, method, **headers)
        content = response.read()
        response.hang_up()
        assert response.status == status, content
        return json.loads(content) if response.getheader("Content-Type") == "application/json" else content

    def refusal(self, path, body=None, status=400, **options):
        error = self.get(path, body, status=status, **options)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return error["message"]

    def wait_until(self, path, condition):
        deadline = time.monotonic() + 120
        while not condition(self.get(path)):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return self.get(path)


def client_of(process):
    """Wait until a `serve` process is ready."""
    printed = ""
    while "Serving at" not in printed:
        line = process.stdout.readline()
        assert line, printed
        printed += line
    wyoming = re.search(r"tcp://.*:(\d+)", printed)
    client = Client(int(re.search(r":(\d+) ", line)[1]), wyoming and int(wyoming[1]))
    client.printed = printed
    return client


@contextmanager
def serving(*arguments, command="serve", port=0):
    """The `serve` or `record` command, in its own process. A test that uses this is slow."""
    process = launch(command, *arguments, "--port", port)
    try:
        yield client_of(process)
    finally:
        process.terminate()
        assert "Traceback" not in finish(process)


@contextmanager
def serving_in_thread(*sources, plugins=(), checkpoint=None, decoder=None, **options):
    """A server in this process. `options` are those of `ServerOptions`."""
    options = ServerOptions(**{"port": 0} | options)
    paths = [str(Path(source).absolute()) for source in sources]
    registry = ModelRegistry(paths, {"plugins": plugins, "checkpoint": checkpoint, "decoder": decoder})
    running = server.Server(registry, options)
    with (
        server.listen(options) as listening,
        server.listen_for_wyoming(options) as wyoming,
        ThreadPoolExecutor(1) as thread,
    ):
        client = Client(listening.getsockname()[1], wyoming and wyoming.getsockname()[1])
        client.registry = registry
        ended = thread.submit(running.run, listening, wyoming)
        try:
            yield client
        finally:
            running.stop()
        ended.result()


def spoken(rate, number=0):
    """A sentence by eSpeak, with half a second of a quiet room at each end."""
    clip = corpus_at(ESPEAK_SPEECH).clips[number]
    samples = np.pad(clip.read(rate), rate // 2)
    return 0.4 * samples / np.abs(samples).max() + np.random.default_rng(number).normal(0, 1e-4, len(samples))


def write_labels(folder, texts, confidences):
    """A table as `label` writes one, with a row for every two seconds of a tone."""
    if not (folder / "audio").exists():
        tone(folder / "audio/talk.wav", 2 * len(texts))
    (recording,) = corpus_at(folder / "audio").clips
    rows = []
    for number, (text, confidence) in enumerate(zip(texts, confidences, strict=True)):
        fields = {
            "start": f"{2 * number:.2f}",
            "end": f"{2 * number + 1.5:.2f}",
            "text": text,
            "confidence": confidence,
        }
        rows.append(Row(recording, fields | model_labelled("a model")))
    table = LabelTable(Path(folder, "labels").absolute())
    table.claim("speech")
    table.update([recording], rows)
    return table.folder


def drums(seconds, rate, bpm=120):
    """Bursts of noise on the beat, over a quiet tone."""
    times = np.arange(round(seconds * rate)) / rate
    bursts = np.random.default_rng(0).uniform(-1, 1, len(times)) * np.exp(-30 * (times % (60 / bpm)))
    return 0.8 * bursts + 0.1 * np.sin(2 * np.pi * 220 * times)


def wav_chunks(content):
    """The contents of a WAV file's chunks, by name."""
    chunks, start = {}, 12
    while start < len(content):
        size = int.from_bytes(content[start + 4 : start + 8], "little")
        chunks[content[start : start + 4].decode()] = content[start + 8 : start + 8 + size]
        start += 8 + size + size % 2
    return chunks


def tempo_in(wav):
    """The beats, the meter and the tempo that a WAV file's `acid` chunk states."""
    beats, unit, notes, bpm = struct.unpack("<12xIHHf", wav_chunks(wav)["acid"])
    return beats, f"{notes}/{unit}", bpm
