"""What speech recognisers write: lines that start with their times, and JSON with a list of segments."""

import re
import statistics
from contextlib import suppress
from typing import Any

from audiotrain.corpus.fields import BadField, clean, parse_number
from audiotrain.corpus.json_files import parse_json
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.timed.audacity import CHARACTERS_SEARCHED, holds_labels, read_labels
from audiotrain.corpus.timed.cues import Cue, as_phrases
from audiotrain.corpus.timed.subtitles import read_subtitles

TIME = r"(\d+(?::\d\d){0,2}(?:[.,]\d+)?) ?s?"
# Such as "[00:02.000 --> 00:03.900] text" or "[2.00s -> 3.90s] text".
STAMPED_LINE = re.compile(rf"^ *(?:[\[(]|(?=.*->)) *{TIME} *(?:-+>|[-–]|to) *{TIME} *(?:[\])]:?| )(.*)$", re.MULTILINE)
SUBTITLE_TIMES = re.compile(r"^ *[\d:.,]+ *--> *[\d:.,]+ *$", re.MULTILINE)
NO_BREAK_SPACE = "\u00a0"
SEGMENT_LISTS = ("segments", "chunks", "transcription")  # Whisper's, transformers' and whisper.cpp's.
MAX_WORD_SECONDS = 0.6  # Segments that are usually shorter than this are single words.


def holds_times(text: str) -> bool:
    """Whether a .txt file is timed text, and so no plain transcript."""
    start = text[:CHARACTERS_SEARCHED].replace(NO_BREAK_SPACE, " ")
    return holds_labels(text) or bool(SUBTITLE_TIMES.search(start)) or _is_stamped(start)


def read_timed_lines(path: str, reading: Reading) -> list[Cue]:
    text = reading.scratch().text(path)
    if holds_labels(text):
        return read_labels(path, reading)
    if SUBTITLE_TIMES.search(text):
        return read_subtitles(path, reading)
    cues: list[Cue] = []
    for number, line in enumerate(reading.lines(path), 1):
        stamped = STAMPED_LINE.match(clean(line))
        if stamped:
            cues.append(Cue(parse_number("start", stamped[1]), parse_number("end", stamped[2]), stamped[3]))
        elif "->" in line:
            reading.drop(path, "bad row", f"line {number} does not start with times such as [00:02.000 --> 00:03.900]")
        elif cues:  # A long line was wrapped. What stands above the first line is the recogniser's log.
            cues[-1] = cues[-1]._replace(text=f"{cues[-1].text}\n{line}")
    return cues


def read_segments(path: str, reading: Reading) -> list[Cue]:
    cues = segments_in(parse_json(path, reading.text(path)))
    for cue in cues:
        if cue.end < 0:
            reading.drop(path, "bad row", f"the segment {cue.text!r} lacks a start or an end")
    cues = [cue for cue in cues if cue.end >= 0]
    return as_phrases(cues) if are_words(cues) else cues


def segments_in(document: Any) -> list[Cue]:
    """The segments of a recogniser's JSON, or none for other JSON. A segment with no usable times ends at -1."""
    lists = [document.get(name) for name in SEGMENT_LISTS] if isinstance(document, dict) else [document]
    segments = next((value for value in lists if isinstance(value, list)), [])
    cues = [_cue_of(segment) for segment in segments if isinstance(segment, dict) and "text" in segment]
    return cues if any(cue.end > 0 for cue in cues) else []


def are_words(cues: list[Cue]) -> bool:
    return statistics.median(cue.end - cue.start for cue in cues) < MAX_WORD_SECONDS


def _is_stamped(text: str) -> bool:
    """A caption may start with "(1990-1995)", but a recogniser's times have a colon or a fraction."""
    return any(not line[2].isdecimal() for line in STAMPED_LINE.finditer(text))


def _cue_of(segment: dict[str, Any]) -> Cue:
    match segment:
        case {"start": start, "end": end} | {"timestamp": [start, end]} | {"timestamps": {"from": start, "to": end}}:
            with suppress(BadField):
                times = parse_number("start", str(start)), parse_number("end", str(end))
                return Cue(*times, clean(segment["text"]), clean(segment.get("speaker")))
    return Cue(0, -1, clean(segment["text"]))
