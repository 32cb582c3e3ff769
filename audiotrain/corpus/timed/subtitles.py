"""SubRip and WebVTT."""

import re
from collections.abc import Iterator
from itertools import groupby

from audiotrain.corpus.reading import Reading
from audiotrain.corpus.timed.cues import Cue

ARROW = "-->"
NOT_CUES = ("WEBVTT", "NOTE", "STYLE", "REGION")
WORD_TIME = re.compile(r"<\d[\d:.]+>")
TAG = re.compile(r"<[^<>]*>")
BLOCK = re.compile(r"(?:.+\n?)+")


def read_subtitles(path: str, reading: Reading) -> list[Cue]:
    text = reading.text(path)
    cues = list(_cues(path, WORD_TIME.sub("", text), reading))
    return _unrolled(cues) if WORD_TIME.search(text) else _without_highlights(cues)


def _cues(path: str, text: str, reading: Reading) -> Iterator[Cue]:
    """A block at a time, since pysubs2 gives the cue before them any note, cue name or broken time."""
    import pysubs2

    for block in BLOCK.finditer(text):
        if block[0].startswith(NOT_CUES) and ARROW not in block[0]:
            continue
        kind = "vtt" if text.lstrip().startswith("WEBVTT") else "srt"
        events = pysubs2.SSAFile.from_string(block[0], kind, keep_html_tags=True)
        if len(events) != max(block[0].count(ARROW), 1):
            _report_block(path, text.count("\n", 0, block.start()) + 1, block[0], reading)
            continue
        for event in events:
            yield Cue(event.start / 1000, event.end / 1000, event.text.replace("\\N", "\n"))


def _report_block(path: str, line: int, block: str, reading: Reading) -> None:
    if ARROW in block or any(map(str.isalpha, block)):
        reading.drop(path, "bad row", f"the text at line {line} has no times such as 00:01:02,500 --> 00:01:04,000")


def _without_highlights(cues: list[Cue]) -> list[Cue]:
    """Karaoke repeats a line for each of its words, with that one marked."""
    lines = []
    for _, same_words in groupby(cues, key=lambda cue: TAG.sub("", cue.text)):
        repeats = list(same_words)
        is_karaoke = len({cue.text for cue in repeats}) > 1
        lines += [repeats[0]._replace(end=repeats[-1].end)] if is_karaoke else repeats
    return lines


def _unrolled(cues: list[Cue]) -> list[Cue]:
    """Automatic captions scroll, so each starts with the line that the one before it ended on."""
    unrolled = []
    last_line = ""
    for cue in cues:
        lines = [line.strip() for line in TAG.sub("", cue.text).splitlines() if line.strip()]
        new_lines = lines[1:] if lines[:1] == [last_line] else lines
        last_line = lines[-1] if lines else ""
        unrolled.append(cue._replace(text=" ".join(new_lines)))
    return unrolled
