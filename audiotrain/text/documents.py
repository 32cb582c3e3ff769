"""Reading documents aloud: splitting plain text and Markdown into sentences, and writing their subtitles."""

import html
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from pysubs2.time import ms_to_times

from audiotrain.text.lexicon import Normaliser
from audiotrain.text.transcripts import split_text
from audiotrain.utils import console
from audiotrain.utils.destinations import check_file, has_checksum, with_checksum
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import write_bytes

# In seconds, added to the silence that a voice itself leaves around a sentence.
SENTENCE_PAUSE = 0.15
ITEM_PAUSE = 0.4
PARAGRAPH_PAUSE = 0.7
SECTION_PAUSE = 1.3
MAX_SENTENCE = 300  # In characters. Longer sentences are split at clauses.
CONTEXT = 40  # The characters on each side of a full stop that decide whether it ends a sentence.

SENTENCE_END = re.compile(r"""[.!?…।؟]["'”’)\]]*\s+|[。！？]""")
BLANK_LINE = re.compile(r"\n\s*\n")
FRONT_MATTER = re.compile(r"\A---\n(\w[\w -]*:.*\n)(.*\n)*?(---|\.\.\.)\n")
HTML = re.compile(r"<!--.*?-->|<(script|style)\b.*?</\1>|<[^>]*>", re.DOTALL)
FOOTNOTE_OR_CHECK_BOX = re.compile(r"\[\^\w+\]:?|^\[[ xX]\] ")
COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")  # Terminal colours, as in text piped from another program.


class Sentence(NamedTuple):
    text: str
    pause: float  # The silence before the text, in seconds.


def split_document(
    document: str, language: str, is_markdown: bool, lexicon: Mapping[str, str] | None = None
) -> Iterator[Sentence]:
    """The sentences of a document. Text without words, such as a row of asterisks, becomes a long pause.

    The full stop of an abbreviation in `lexicon` does not end a sentence.
    """
    normaliser = Normaliser(language, lexicon or {})
    document = COLOUR_CODE.sub("", document)
    pause = 0.0
    has_begun = False
    for block in _markdown_blocks(document) if is_markdown else _plain_blocks(document):
        pause = max(pause, block.pause)
        for sentence in _sentences(" ".join(block.text.split()), normaliser):
            if not any(map(str.isalnum, sentence)):
                pause = SECTION_PAUSE
                continue
            yield Sentence(sentence, pause if has_begun else 0.0)
            pause = SENTENCE_PAUSE
            has_begun = True


def _plain_blocks(document: str) -> Iterator[Sentence]:
    """Split at blank lines. If there are none, as in word processors' text, split at lines that end a sentence."""
    document = document.strip()
    separator = BLANK_LINE if BLANK_LINE.search(document) else re.compile(r"""(?<=[.!?:"”。！？])[ \t]*\n""")
    for paragraph in separator.split(document):
        is_heading = "\n" not in paragraph and len(paragraph) < 2 * CONTEXT and paragraph[-1:].isalnum()
        yield Sentence(paragraph, SECTION_PAUSE if is_heading else PARAGRAPH_PAUSE)


def _markdown_blocks(document: str) -> Iterator[Sentence]:
    parser = MarkdownIt().enable(["table", "strikethrough"])
    references: dict = {}
    # Inline markup is parsed one block at a time, since a whole book's inline tokens would fill the memory.
    with parser.reset_rules():
        tokens = parser.disable("inline").parse(FRONT_MATTER.sub("", document), references)
    pause = PARAGRAPH_PAUSE
    for token in tokens:
        if token.type in ("heading_open", "hr"):
            yield Sentence("", SECTION_PAUSE)
        elif token.type in ("fence", "code_block"):
            advice = " Markdown takes an indented paragraph for code, and a .txt file does not."
            console.warn_once("blocks of code are not read." + (advice if token.type == "code_block" else ""))
        elif token.type == "html_block":
            yield Sentence(html.unescape(HTML.sub(" ", token.content)), PARAGRAPH_PAUSE)
        elif token.type == "inline":
            words = ""  # Without markup, link targets and images.
            for part in parser.parseInline(token.content, references)[0].children or []:
                if part.type in ("text", "code_inline"):
                    words += part.content
                elif part.type in ("softbreak", "hardbreak") or part.content.startswith("<br"):
                    words += " "
            yield Sentence(FOOTNOTE_OR_CHECK_BOX.sub("", words), pause)
        # Paragraphs are hidden in a list that has no blank lines.
        pause = ITEM_PAUSE if token.hidden or token.tag in ("td", "th") else PARAGRAPH_PAUSE
        if token.type == "heading_close":
            yield Sentence("", PARAGRAPH_PAUSE)


def _sentences(text: str, normaliser: Normaliser) -> Iterator[str]:
    start = 0
    for mark in SENTENCE_END.finditer(text):
        end = mark.end()
        if _ends_a_sentence(text[max(start, end - CONTEXT) : end].strip(), text[end : end + CONTEXT], normaliser):
            yield from split_text(text[start:end].strip(), MAX_SENTENCE)
            start = end
    if text[start:]:
        yield from split_text(text[start:], MAX_SENTENCE)


def _ends_a_sentence(before: str, after: str, normaliser: Normaliser) -> bool:
    """False after an initial, before lower case, or if a split changes the normalised text, as in "Dr. No"."""
    is_initial = re.search(r"(^|\s)[^\W\d_]\.$", before) and before[-2].isupper() and before[-2] != "I"
    if is_initial or after[:1].islower():
        return False
    if not before.endswith("."):
        return True
    first, both = ("".join(span.text for span in normaliser(text)) for text in (before, f"{before} {after}"))
    return first.endswith(".") and both.startswith(first)


LINE_CHARACTERS = 42

Cue = tuple[float, float, str]  # A subtitle's start and end in seconds, and its text.


def check_destination(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Raise unless subtitles can be written to `path` without replacing a user's file."""
    if path.suffix.lower() not in (".srt", ".vtt"):
        raise UserError(f"Cannot write subtitles to {path}: its name must end in .srt or .vtt.")
    check_file(path, has_checksum, overwrite, inputs)


def write_subtitles(path: Path, cues: Iterable[Cue]) -> None:
    """Write SRT or WebVTT, chosen by the file's suffix."""
    is_vtt = path.suffix.lower() == ".vtt"

    def timestamp(seconds: float) -> str:
        hours, minutes, whole_seconds, milliseconds = ms_to_times(round(seconds * 1000))
        return f"{hours:02}:{minutes:02}:{whole_seconds:02}{'.' if is_vtt else ','}{milliseconds:03}"

    blocks = ["WEBVTT\n\n"] if is_vtt else []
    for number, (start, end, text) in enumerate(cues, 1):
        width = LINE_CHARACTERS if len(text) <= 2 * LINE_CHARACTERS else math.ceil(len(text) / 2) + LINE_CHARACTERS // 2
        wrapped = textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)
        # An arrow would start a new cue. WebVTT can escape the arrow, but SRT has no escapes.
        shown = html.escape(wrapped, quote=False) if is_vtt else wrapped.replace("-->", "→")
        blocks.append(f"{number}\n{timestamp(start)} --> {timestamp(end)}\n{shown}\n\n")
    write_bytes(path, with_checksum("".join(blocks).encode(errors="backslashreplace")))
