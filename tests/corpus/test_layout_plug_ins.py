import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, corpus_at, reasons, texts, tone

import audiotrain
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.layouts import Layout, Table
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError


@pytest.fixture(autouse=True)
def no_layout_stays_registered(monkeypatch):
    monkeypatch.setitem(registry.REGISTERED, "layout", {})


@pytest.fixture(autouse=True)
def session_files(own_folder):
    tone("set/audio/a.wav")
    tone("set/audio/b.wav")
    Path("set/monday.session").write_text("audio/a.wav ana Good day.\naudio/b.wav bo Good night.\n")


class Sessions(Layout):
    def manifests(self, folder, names):
        return [name for name in names if name.endswith(".session")]

    def read(self, path, reading):
        for line in reading.lines(path):
            if line:
                file, speaker, text = line.split(" ", 2)
                yield Clip(file, text, speaker)


@pytest.fixture
def sessions():
    audiotrain.register("layout", "sessions")(Sessions)


def corpus_of(*clips):
    """The corpus of a layout that yields these, whatever its manifest says."""

    @audiotrain.register("layout", "fixed")
    class Fixed(Sessions):
        def read(self, path, reading):
            return clips

    return corpus_at("set")


SPOKEN = {"a.wav": "Good day.", "b.wav": "Good night."}


@pytest.mark.parametrize("path", ["set", "set/monday.session", "."])
@pytest.mark.parametrize("forced", [None, "sessions"])
def test_a_plug_in_reads_its_folder_or_its_manifest_before_any_built_in_layout(sessions, path, forced):
    Path("set/metadata.csv").write_text("file_name,text\naudio/a.wav,from the table\n")
    corpus = corpus_at(path, layout=forced)
    assert (corpus.layout, texts(corpus)) == ("sessions", SPOKEN)
    assert [clip.speaker for clip in corpus.clips] == ["ana", "bo"]


def test_a_plug_in_leaves_alone_what_it_does_not_claim(sessions):
    Path("set/metadata.csv").write_text("file_name,text\naudio/a.wav,from the table\n")
    assert corpus_at("set/metadata.csv").layout == "table"
    assert corpus_at("set", layout="table").layout == "table"
    assert corpus_at("set/audio").layout == "folder"


def test_a_forced_plug_in_reads_a_file_of_any_name_but_needs_a_manifest_in_a_folder(sessions):
    Path("set/monday.session").rename("set/notes")
    assert texts(corpus_at("set/notes", layout="sessions")) == SPOKEN
    with pytest.raises(UserError, match="nothing in the sessions layout"):
        corpus_at("set", layout="sessions")


def test_an_unknown_kind_is_not_installed_and_the_kinds_are_listed(sessions, cli):
    printed = cli("check", "set", "datasource.layout=session", code=2)
    assert "The layout session is not installed. Did you mean sessions?" in printed
    assert "table, vctk, folder, sessions" in printed


def test_a_plug_ins_clips_may_hold_paths_and_plain_values():
    corpus = corpus_of(
        Clip(Path("audio/../audio/a.wav"), "two\nlines", 7, {"Tempo": 120, "genre": None}, split="Training"),
        Clip(Path("set/audio/b.wav").absolute(), None, start="0.25", end=0.75),
    )
    first, second = corpus.clips
    assert first.path == os.path.abspath("set/audio/a.wav")
    assert (first.text, first.speaker, first.tags, first.split) == ("two lines", "7", {"bpm": "120"}, "train")
    assert (second.text, second.start, second.duration) == ("", 0.25, 0.5)
    assert not corpus.notes


@pytest.mark.parametrize(
    ("clip", "reason", "detail"),
    [
        (Clip("audio/c.wav"), "missing", "it is not there"),
        (Clip("audio/b.wav", split="holdout"), "bad row", "clip 2: split is 'holdout'"),
        (Clip("audio/b.wav", start=-1), "bad row", "clip 2: start is '-1'"),
    ],
)
def test_a_wrong_value_costs_one_clip_and_is_named(clip, reason, detail):
    corpus = corpus_of(Clip("audio/a.wav", "fine"), clip)
    assert texts(corpus) == {"a.wav": "fine"}
    assert list(reasons(corpus).values()) == [reason]
    assert corpus.problems[0].detail.startswith(detail)


@pytest.mark.parametrize(
    ("clip", "message"),
    [(("audio/a.wav", "text"), "as a clip"), (Clip(None), "as a path"), (Clip("a.wav", tags=["folk"]), "tags")],
)
def test_what_is_no_clip_is_refused_in_the_layouts_name(clip, message):
    with pytest.raises(UserError, match=f"The layout fixed gave .*{message}"):
        corpus_of(clip)


def test_a_layout_that_cannot_read_is_refused_when_it_is_registered():
    class Half(Layout):
        def manifests(self, folder, names):
            return []

    with pytest.raises(UserError, match="Give Half: read"):
        audiotrain.register("layout", "half")(Half)


def test_a_plug_in_can_extend_a_built_in_layout():
    @audiotrain.register("layout", "index")
    class Index(Table):
        def manifests(self, folder, names):
            return [name for name in names if name == "index.csv"]

    Path("set/index.csv").write_text("file_name,text,genre\na,calm,folk\n")
    (clip,) = corpus_at("set").clips
    assert (clip.text, clip.tags) == ("calm", {"genre": "folk"})


@pytest.mark.slow
def test_check_finds_the_docs_layout_in_an_installed_package_and_needs_no_torch(monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    (example,) = (block for block in examples if "class Sessions" in block)
    Path("site/lab-1.0.dist-info").mkdir(parents=True)
    Path("site/lab-1.0.dist-info/METADATA").write_text("Name: lab\nVersion: 1.0\n")
    Path("site/lab-1.0.dist-info/entry_points.txt").write_text(
        "[audiotrain.layout]\nsessions = lab_layout:Sessions\n[audiotrain.codec]\nlab = lab_codec:Lab\n"
    )
    Path("site/lab_layout.py").write_text(example)
    Path("site/lab_codec.py").write_text("import torch")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    script = """
import sys
from audiotrain.commands.main import main
code = main(["check", "set", "--json"])
sys.exit(code or sorted({"torch", "scipy", "pyloudnorm"} & sys.modules.keys()) or 0)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["layout"] == "sessions"
