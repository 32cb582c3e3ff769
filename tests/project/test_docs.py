import importlib
import re
import shlex
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import ROOT, SMALLEST, smallest_beside
from nbclient import NotebookClient

import audiotrain
from audiotrain.commands.arguments import parse
from audiotrain.commands.main import COMMANDS, main
from audiotrain.config.overrides import as_overrides
from audiotrain.config.settings import known_keys

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("egs/**/README.md"))]
OPEN_SECTIONS = ("solver.", "model.", "losses.", "trainer.", "callbacks.", "loggers.", "augment.transforms.")
WITH_MYLAB = [ROOT / "docs/tutorial-research.md", ROOT / "docs/extending.md"]
MYLAB = "# mylab.py\n"
PLACEHOLDERS = {"S": "1", "N": "1", "CLIPS": "1", "ema|raw": "raw", "...": "X"}


def blocks(page, language=""):
    return [
        body for kind, body in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S) if kind == language
    ]


def commands(page):
    lines = "".join(blocks(page)).replace("\\\n", " ").splitlines()
    return [shlex.split(re.sub(r"(?<= )\[(--[^]]*|NAME \.\.\.)\]", r"\1", line), comments=True) for line in lines]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
@pytest.mark.slow
def test_every_command_key_file_and_link_in_the_docs_is_real(page, monkeypatch, request):
    if page.parent.name == "plugin":
        request.getfixturevalue("uninstall")  # Which first installs it.
    monkeypatch.setenv("HOME", str(Path.cwd()))
    for folder in ("my_songs", "more_songs", "my_recordings", "my_conf/solver"):
        Path(folder).mkdir(parents=True)
    Path("my_conf/solver/mine.yaml").write_text("".join(blocks(page, "yaml")))
    for words in commands(page):
        for word in words:
            assert not word.startswith(("egs/", "benchmarks/")) or "NAME" in word or (ROOT / word).exists()
        if words[:1] == ["make"]:
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        if "audiotrain" in words:
            arguments = [
                PLACEHOLDERS.get(w, w.replace("/shared/songs", "demo")) for w in words[words.index("audiotrain") + 1 :]
            ]
            if arguments[0] in COMMANDS:
                parse(arguments, COMMANDS)
            else:
                assert main([*arguments, "--cfg", "job"]) == 0, words
    sections = {key.partition(".")[0] for key in known_keys() if "." in key}
    for key in re.findall(r"`([a-z_]+\.[a-z_.]+)[=`]", page.read_text()):
        if key.partition(".")[0] in sections and not key.endswith((".py", ".json", ".yaml")):
            assert key in known_keys() or key.startswith(OPEN_SECTIONS) or f"no `{key}`" in page.read_text(), key
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), anchor


@pytest.fixture
def home(songs, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    shutil.copytree(songs, "my_songs")


def run_small(cli, arguments):
    """Run a command of the docs. Training is at the smallest size, on a few songs, and at most 8 steps long."""
    if arguments[0] in COMMANDS:
        return cli(*arguments)
    asked = [re.sub(r"^optim.steps=(\d)\d+", r"optim.steps=\1", word) for word in arguments]
    small = [setting for setting in smallest_beside(asked) if not setting.startswith("solver=")]
    return cli(*small, *("dset=my_songs" if word == "dset=demo" else word for word in asked))


def audiotrain_commands(page):
    return [words[3:] for words in commands(page) if "audiotrain" in words]


def test_the_readmes_first_steps_run(cli, home):
    printed = [run_small(cli, arguments) for arguments in audiotrain_commands(ROOT / "README.md")[:5]]
    assert "resuming from step 4" in printed[2]
    assert Path("a.wav").exists()
    assert Path("my_model/model.safetensors").exists()


def at_the_smallest_size(function):
    """`train` or `build`, with all that an example asks for but its size and length."""

    def call(solver, dset, overrides, **options):
        small = [setting for setting in smallest_beside(overrides) if not setting.startswith("solver=")]
        if "codec" in overrides:
            small = [setting for setting in small if not setting.startswith("codec.")]
        steps = min(overrides["optim.steps"], 20)
        asked = as_overrides(overrides=overrides | {"optim.steps": steps})
        return function(solver, dset, small + asked, **options)

    return call


def run_examples(page, monkeypatch):
    for name in ("train", "build"):
        monkeypatch.setitem(vars(audiotrain), name, at_the_smallest_size(getattr(audiotrain, name)))
    names = {}
    for example in blocks(page, "python"):
        if not example.startswith(MYLAB):
            exec(example, names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in WITH_MYLAB], ids=lambda page: page.name
)
@pytest.mark.slow
def test_the_python_examples_run(page, home, trained, own_registry, monkeypatch):
    shutil.copytree(trained, "runs/musicgen-mini-demo")
    run_examples(page, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_MYLAB, ids=lambda page: page.name)
def test_a_module_of_a_pages_classes_works_with_its_commands(page, cli, home, own_registry, monkeypatch):
    module = f"lab_of_{page.stem.replace('-', '_')}"  # The tests have a mylab of their own.
    source = "\n\n".join(block for block in blocks(page, "python") if block.startswith(MYLAB))
    Path(f"{module}.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "mylab", importlib.import_module(module))
    for arguments in audiotrain_commands(page):
        fewer_seeds = [word.replace("mylab", module).replace("seed=1,2,3", "seed=1") for word in arguments]
        run_small(cli, fewer_seeds)
    run_examples(page, monkeypatch)


@pytest.mark.slow
def test_the_notebooks_are_stored_without_outputs_and_run(songs):
    cells = []
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        cells.append(nbformat.v4.new_code_cell("%reset -f"))  # One kernel, to import torch once.
        for cell in nbformat.read(path, 4).cells:
            assert not cell.get("outputs")
            cells.append(nbformat.v4.new_code_cell(cell.source) if cell.cell_type == "code" else None)
            if "parameters" in cell.metadata.get("tags", []):
                cells.append(nbformat.v4.new_code_cell(f"DATA, SETTINGS = {str(songs)!r}, {SMALLEST!r}"))
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=list(filter(None, cells))), timeout=300).execute()
    shown = str([cell.outputs for cell in notebook.cells])
    assert shown.count("<audio") == 6
    assert "LoRA of rank 8" in shown
