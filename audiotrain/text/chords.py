"""Reading a chord progression as musicians type it: "Am F C G", "Am - F - C - G" or "| Dm7 G7 | Cmaj7 | % |"."""

import re
from typing import Any

from audiotrain.utils.errors import UserError

Chord = tuple[int, ...]  # Pitch classes, where 0 is C. The bass comes first, and then the rest from the root up.
Bar = tuple[Chord, ...]  # Its chords share it equally.

OCTAVE = 12  # Semitones.
NOTES = {"C": 0, "D": 2, "E": 4, "F": 5, "G": 7, "A": 9, "B": 11}
ACCIDENTALS = {"": 0, "#": 1, "b": -1}
SPELLINGS = str.maketrans({"♯": "#", "♭": "b", "△": "Δ", "º": "°", "–": "-", "—": "-", "−": "-", "(": "", ")": ""})
SYMBOL = re.compile(
    r"(?P<root>[A-Ga-g][#b]?)"
    r"(?:(?P<minor>min|mi|m(?!a(?!dd))|-(?=.))|(?P<diminished>dim|°|o)|(?P<half>ø)|(?P<augmented>aug|\+))?"
    r"(?P<major>[Mm]aj|MAJ|[Mm]a|M|Δ)?(?P<number>6/?9|13|11|[25679])?"
    r"(?P<changes>(?:sus[24]?|add(?:[2469]|11|13)|[#b](?:[59]|11|13))*)"
    r"(?:/(?P<bass>[A-Ga-g][#b]?))?"
)
# Between chords. A hyphen after a note is a minor chord only where a number follows, as in "A-7".
SEPARATOR = re.compile(r"(?:[\s,;→>]|-(?!\d))+")
REPEAT = "%"
HOLD = "/"  # Within a bar, the chord before goes on.
EXAMPLE = 'Write chords such as "Am F C G", one for each bar, or "| Dm7 G7 | Cmaj7 |" with bar lines.'


def parse_chords(text: Any) -> tuple[Bar, ...]:
    """The bars of a progression. Without bar lines each chord lasts a bar, and % repeats the bar before."""
    if isinstance(text, list | tuple) and all(isinstance(symbol, str) for symbol in text):
        text = " ".join(text)
    if not isinstance(text, str):
        raise UserError(f"chords must be text, not {text!r}. {EXAMPLE}")
    parts = [list(filter(None, SEPARATOR.split(part.strip(": ")))) for part in text.translate(SPELLINGS).split("|")]
    written = list(filter(None, parts)) if "|" in text else [[symbol] for symbol in parts[0]]
    if not written:
        raise UserError(f"chords names no chord. {EXAMPLE}")
    bars: list[Bar] = []
    for symbols in written:
        bars.append(bars[-1] if bars and symbols == [REPEAT] else _bar(symbols))
    return tuple(bars)


def _bar(symbols: list[str]) -> Bar:
    chords: list[Chord] = []
    for symbol in symbols:
        chords.append(chords[-1] if chords and symbol == HOLD else _chord(symbol))
    return tuple(chords)


def _chord(symbol: str) -> Chord:
    match = SYMBOL.fullmatch(symbol)
    if not match:
        raise UserError(f"chords has {symbol!r}, which is no chord that audiotrain knows. {EXAMPLE}")
    changes, number = match["changes"], match["number"] or ""
    is_diminished = match["diminished"] or match["half"]

    third: int | None = 3 if match["minor"] or is_diminished else 4
    if "sus" in changes or number == "2":
        third = 2 if "sus2" in changes or number == "2" else 5
    elif number == "5":
        third = None
    fifth = 7
    if is_diminished or "b5" in changes:
        fifth = 6
    elif match["augmented"] or "#5" in changes:
        fifth = 8
    has_seventh = number in ("7", "9", "11", "13") or match["half"] or match["major"] == "Δ"
    seventh = None
    if number.startswith("6"):
        seventh = 9
    elif has_seventh and match["major"]:
        seventh = 11
    elif has_seventh:
        seventh = 9 if match["diminished"] else 10

    root = _pitch_class(match["root"])
    notes = [(root + interval) % OCTAVE for interval in (0, third, fifth, seventh) if interval is not None]
    return tuple(dict.fromkeys([_pitch_class(match["bass"] or match["root"]), *notes]))


def _pitch_class(note: str) -> int:
    return (NOTES[note[0].upper()] + ACCIDENTALS[note[1:]]) % OCTAVE
