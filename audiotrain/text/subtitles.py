"""Writing subtitles, as SRT or WebVTT."""

import html
import math
import textwrap
from collections.abc import Iterable
from pathlib import Path

from audiotrain.utils.destinations import check_file
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import write_bytes
from audiotrain.utils.ours import has_checksum, with_checksum

LINE_CHARACTERS = 42
OPENINGS = {".srt": "", ".vtt": "WEBVTT\n\n"}

Cue = tuple[float, float, str]  # Its start and end in seconds, and its text.


def check_destination(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    if path.suffix.lower() not in OPENINGS:
        raise UserError(f"Cannot write subtitles to {path}: its name must end in .srt or .vtt.")
    check_file(path, has_checksum, overwrite, inputs)


def write_subtitles(path: Path, cues: Iterable[Cue]) -> None:
    text = OPENINGS[path.suffix.lower()] + "".join(_cue(path, number, *cue) for number, cue in enumerate(cues, 1))
    write_bytes(path, with_checksum(text.encode(errors="backslashreplace")))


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
