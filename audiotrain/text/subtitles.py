"""Writing subtitles a cue at a time, as SRT or WebVTT."""

import html
import itertools
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from audiotrain.errors import UserError
from audiotrain.files import atomic
from audiotrain.files.destinations import check_file

LINE_CHARACTERS = 42
OPENINGS = {".srt": "", ".vtt": "WEBVTT\n\n"}


AddCue = Callable[[float, float, str], object]  # Its start and end in seconds, and its text.


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    if path.suffix.lower() not in OPENINGS:
        raise UserError(f"Cannot write subtitles to {path}: its name must end in .srt or .vtt.")
    check_file(path, "subtitles", _holds_subtitles, inputs)


@contextmanager
def writing_cues(path: Path | None) -> Iterator[AddCue]:
    """The file appears when the block ends well. Without a path, cues are dropped."""
    if path is None:
        yield lambda start, end, text: None
        return
    numbers = itertools.count(1)
    with atomic(path) as partial, open(partial, "w", encoding="utf-8") as file:
        file.write(OPENINGS[path.suffix.lower()])
        yield lambda start, end, text: file.write(_cue(path, next(numbers), start, end, text))


def _holds_subtitles(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(200)
    return b"WEBVTT" in start or b" --> " in start


def _cue(path: Path, number: int, start: float, end: float, text: str) -> str:
    is_vtt = path.suffix.lower() == ".vtt"
    lines = math.ceil(len(text) / LINE_CHARACTERS)
    width = LINE_CHARACTERS if lines <= 2 else math.ceil(len(text) / 2) + LINE_CHARACTERS // 2
    wrapped = textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)
    # SRT has no escapes, and in both an arrow would start a cue.
    shown = html.escape(wrapped, quote=False) if is_vtt else wrapped.replace("-->", "→")
    point = "." if is_vtt else ","
    return f"{number}\n{_clock(start, point)} --> {_clock(end, point)}\n{shown}\n\n"


def _clock(seconds: float, point: str) -> str:
    whole_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    minutes, second = divmod(whole_seconds, 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours:02}:{minute:02}:{second:02}{point}{milliseconds:03}"
