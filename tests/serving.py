"""For the server's tests: real servers, in processes of their own."""

import http.client
import json
import re
import time
from contextlib import contextmanager
from pathlib import Path

from helpers import ROOT, corpus_at, finish, launch, tone

from audiotrain.labelling.base import Row, model_labelled
from audiotrain.labelling.table import LabelTable

STEREO_MELODY_MODEL = ROOT / "tests/stored/format_2/export"
PARLER = ROOT / "tests/stored/parler"
HOSTILE = "<img src=x onerror=document.title='hit'> & <b>bold</b>"


class Server:
    def __init__(self, process):
        self.process = process
        self.printed = ""
        while "Serving at" not in self.printed:
            line = process.stdout.readline()
            assert line, self.printed
            self.printed += line
        self.port = int(re.search(r":(\d+) ", line)[1])
        self.url = f"http://127.0.0.1:{self.port}"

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


@contextmanager
def serving(*arguments):
    process = launch("serve", *arguments, "--port", 0)
    try:
        yield Server(process)
    finally:
        process.terminate()
        assert "Traceback" not in finish(process)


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
