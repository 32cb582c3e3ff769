"""Users' text stays text, wherever it is shown."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import soundfile
from helpers import make_songs, tone
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from audiotrain.config.compose import compose_settings
from audiotrain.utils.errors import markdown, printable, shell_command

HOSTILE = "<img src=x> [a](http://b.c) *d* \x1b[2J\nNext: e"
TEXT = st.text(st.sampled_from("a é'\"\\$`;*_[]()<>&#!\n\x1b"), min_size=1, max_size=12)


def describe_songs(**fields):
    for path in make_songs(Path("songs")).glob("*.json"):
        path.write_text(json.dumps(fields))


def next_command(printed):
    (line,) = [line for line in printed.splitlines() if line.startswith("Next: ")]
    return shlex.split(line)[4:]


@given(words=st.lists(TEXT, min_size=1, max_size=3))
def test_a_shell_reads_a_suggested_command_back_word_for_word(words):
    line = shell_command(["printf", r"%s\0", *words])
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]).decode().split("\0")[:-1] == words


@given(text=TEXT)
def test_markdown_shows_text_as_it_is(text):
    (line,) = MarkdownIt().parseInline(markdown(f"|{text}|"))
    assert [(token.type, token.content) for token in line.children] == [("text", printable(f"|{text}|"))]


def test_names_and_captions_cannot_steer_the_terminal_the_card_or_the_report(train, cli):
    describe_songs(description=HOSTILE, artist=HOSTILE)
    Path("songs/\x1b[2J\nNext: x.wav").write_text("not audio")
    run = "run\x1b[2J\nNext: y"
    printed = train("generate.every_steps=4", dset="songs", run=run)
    shutil.copytree(run, "other")
    printed += cli("check", "songs") + cli("compare", run, "other") + cli("report", run, "--out", "page.html")
    assert "\x1b" not in printed
    assert len(re.findall("^Next:", printed, re.MULTILINE)) == 1
    assert not re.search("<img src=x>|\x1b", Path("page.html").read_text())

    cli("export", run, 'my "best" one')
    card = Path('my "best" one/README.md').read_text()
    assert not re.search("<(img|a|em)\\b", MarkdownIt().render(card))
    assert r'audiotrain.load("my \"best\" one")' in card


def test_the_suggested_command_runs_whatever_the_folder_and_caption_are(train, cli):
    describe_songs(description="-loud")
    cli(*next_command(train("conditioners.beat.use=false", dset="songs", run="my run; x")))
    assert soundfile.info("sample.wav").duration == 1


def test_the_suggested_prompt_has_only_words_that_the_model_knows(train, cli):
    describe_songs(description="a tune")
    tone("songs/held.wav").with_suffix(".json").write_text(json.dumps({"genre": "zydeco", "split": "valid"}))
    assert "a tune" in next_command(train(dset="songs"))


@pytest.mark.parametrize("prompt", ["[Verse] calm [Chorus]", '"Hi," I said "Bye"'])
def test_a_prompt_keeps_the_marks_at_its_ends(prompt):
    assert compose_settings([f"generate.prompts={prompt}"]).generate.prompts == prompt


def test_the_seed_printed_for_a_line_repeats_it(cli, trained):
    Path("lines.txt").write_text("flute\npiano\norgan")
    generate = ["generate", trained, "--duration", "0.2"]
    printed = cli(*generate, "--text-file", "lines.txt", "--batch-size", "2", "--out", "all")
    seed = re.search(r"0002\.wav.*seed (\d+)", printed)[1]
    cli(*generate, "--text", "organ", "--seed", seed, "--out", "again.wav")
    assert Path("again.wav").read_bytes() == Path("all/0002.wav").read_bytes()
