"""Audacity's exported labels: a start, an end and a text on each line, between tabs."""

import re

from audiotrain.corpus.fields import parse_number
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.timed.cues import Cue

LABEL = re.compile(r"^ *(\d+(?:[.,]\d+)?) *\t *(\d+(?:[.,]\d+)?) *(?:\t(.*))?$", re.MULTILINE)
CHARACTERS_SEARCHED = 2000
FREQUENCIES = "\\"  # Such a line follows a label that has a spectral selection.


def holds_labels(text: str) -> bool:
    """A title or a damaged line may come first."""
    return LABEL.search(text, endpos=CHARACTERS_SEARCHED) is not None


def read_labels(path: str, reading: Reading) -> list[Cue]:
    cues = []
    for number, line in enumerate(reading.lines(path), 1):
        label = LABEL.match(line)
        if label:
            cues.append(Cue(parse_number("start", label[1]), parse_number("end", label[2]), label[3] or ""))
        elif line.strip() and not line.startswith(FREQUENCIES):
            reading.drop(path, "bad row", f"line {number} is not a start, an end and a text between tabs")
    return cues
