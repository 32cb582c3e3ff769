"""Music captions: building one from a description and tags, dropout on its parts, and the key or time it states."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from audiotrain.corpus.clip import CAPTION_TAGS
from audiotrain.utils.errors import UserError

MAX_CAPTION_TOKENS = 512  # T5's training length. The limit also bounds a batch's memory.
KEY_OR_TEMPO = re.compile(
    r"bpm\b|\bbeats? (per|a) minute|\btempo\b|\bkey\b|\bhz\b"
    # A note and a mode: "F# minor", "d-moll".
    r"|\b[a-g](#|b|♯|♭|[ -]sharp|[ -]flat)?[ -]?(maj|min|major|minor|dur|moll|dorian|phrygian|(mixo)?lydian)\b"
    # A note without a mode, which only its capital letter distinguishes from a word: "in C", "Bbm".
    r"|(?-i:\bin [A-G][#b♯♭]?m?(?!\w)|\b[A-G][#b♯♭]m?(?!\w))",
    re.IGNORECASE,
)


def caption(description: str, tags: Mapping[str, str]) -> str:
    """Join a description and its tags, as in "A calm tune, folk, flute, D major, 120 bpm"."""
    return _join(description, _tag_phrases(description, tags))


def _tag_phrases(description: str, tags: Mapping[str, str]) -> list[str]:
    """The tags that the description does not already mention, written as in a prompt."""
    phrases = []
    for name in filter(tags.get, CAPTION_TAGS):
        phrase = f"{tags[name]} bpm" if name == "bpm" and tags[name][-1].isdigit() else tags[name]
        # A very short phrase is always kept, or the key "A" would match the article "A".
        if len(phrase) <= 2 or not re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", description, re.IGNORECASE):
            phrases.append(phrase)
    return phrases


def states_key_or_tempo(description: str, tags: Mapping[str, str]) -> bool:
    """Whether playing the clip at another speed would make its caption false."""
    if tags.get("key") or tags.get("bpm"):
        return True
    return any(not _is_ordinary_english(match) for match in KEY_OR_TEMPO.finditer(caption(description, tags)))


@dataclass(frozen=True)
class CaptionDropout:
    """Randomly drops parts of a training caption, so the model learns short prompts too. Never drops all of it."""

    merge_text_p: float = 1.0  # Probability of appending the tags. Without a description they are always used.
    drop_desc_p: float = 0.0  # Probability of dropping the description when there are tags.
    drop_other_p: float = 0.0  # Probability of dropping each tag.
    word_dropout: float = 0.0

    def __call__(self, description: str, tags: Mapping[str, str], rng: np.random.Generator) -> str:
        phrases = _tag_phrases(description, tags)
        if description and rng.random() >= self.merge_text_p:
            phrases = []
        kept_phrases = [phrase for phrase in phrases if rng.random() >= self.drop_other_p]
        if kept_phrases and rng.random() < self.drop_desc_p:
            description = ""
        text = _join(description, kept_phrases) or _join("", phrases)

        words = text.split()
        kept_words = [word for word in words if rng.random() >= self.word_dropout]
        return " ".join(kept_words or words)


def _join(description: str, phrases: list[str]) -> str:
    return ", ".join(filter(None, [description.rstrip("."), *phrases])) if phrases else description


KEY = re.compile(
    r"\b(?P<note>[A-G])(?:(?P<sharp>#|♯|[ -]sharp)|(?P<flat>b|♭|[ -]flat))?"
    r"[ -]?(?:(?P<major>(?i:maj(?:or)?))|(?i:min(?:or)?)|m)\b"
)
# Key names that are also ordinary English: "A minor detail", "Am I dreaming".
AMBIGUOUS_KEY = re.compile(r"a (sharp |flat )?m(aj|in)or|am", re.IGNORECASE)
BEFORE_A_KEY = re.compile(r"\b(in|key of|key is|key:?|from|to|and|or)\s+$", re.IGNORECASE)
AFTER_A_KEY = re.compile(
    r"\s*([^\w\s'’-]|\d|$|- )"
    r"|\s+(at|with|and|or|to|on|for|in|key|scale|chords?|arpeggios?|pentatonic|blues|progression)\b",
    re.IGNORECASE,
)


def keys_in(caption: str) -> Iterator[re.Match[str]]:
    """The matches of `KEY` in a caption that really name a key."""
    return (match for match in KEY.finditer(caption) if not _is_ordinary_english(match))


def _is_ordinary_english(match: re.Match[str]) -> bool:
    """Whether the context shows that a match such as "A minor" is not a key."""
    if not AMBIGUOUS_KEY.fullmatch(match[0]):
        return False
    before, after = match.string[: match.start()], match.string[match.end() :]
    if match[0] == "Am" and re.search(r"\bI\s+$", before, re.IGNORECASE):
        return True
    # In the middle of a sentence, the article and the verb would be in lower case.
    is_introduced = match[0].startswith("A") and BEFORE_A_KEY.search(before)
    return not (is_introduced or AFTER_A_KEY.match(after))


BPM_RANGE = (30, 300)
TEMPO_NUMBER = r"(?<![\d.])(\d{2,3}(?:\.\d+|,\d\d?(?!\d))?)(?!\d)"
# "124 bpm" and "124-BPM", or else "BPM: 124", "tempo of 124" and "♩ = 124".
TEMPOS = (
    re.compile(
        rf"(?:\d\d+ ?[-–] ?)?{TEMPO_NUMBER}[\s_-]*(?:b\.?p\.?m\.?|beats (?:per|a) min(?:ute)?)(?![a-z])", re.IGNORECASE
    ),
    re.compile(rf"(?:\bbpm|\btempo|♩)(?:[\s:=]|\bof\b|\bis\b)*{TEMPO_NUMBER}(?!['’]?s)", re.IGNORECASE),
)
METER = re.compile(r"(?<![\d/.])(\d{1,2})/(2|4|8|16)(?![\d/])")
NOT_A_METER = re.compile(r"[\s-]*(?:notes?|triplets?|beats?|bars?|inch|size|of|speed|th)\b", re.IGNORECASE)
MOST_BEATS_IN_A_BAR = 32


class Meter(NamedTuple):
    """A time signature: so many `notes` to the bar, each 1/`unit` of a whole note."""

    notes: int
    unit: int

    @property
    def quarters(self) -> float:
        return 4 * self.notes / self.unit

    @property
    def quarter_beats(self) -> int | None:
        """The beats in a bar, if a beat is a quarter note. Only such bars can be tracked."""
        return self.notes if self.unit == 4 else None

    def __str__(self) -> str:
        return f"{self.notes}/{self.unit}"


def is_tempo(bpm: float | None) -> bool:
    """Whether a stated BPM can be meant as a tempo. Taggers write 0 for an unknown tempo."""
    return bpm is not None and BPM_RANGE[0] <= bpm <= BPM_RANGE[1]


def tempo_in_caption(caption: str) -> float | None:
    """The BPM that a caption states, if any."""
    stated = (float(match[1].replace(",", ".")) for pattern in TEMPOS for match in pattern.finditer(caption))
    return next(filter(is_tempo, stated), None)


def without_time(caption: str) -> str:
    """A caption without its tempo and its meter."""
    for pattern in (*TEMPOS, METER):
        caption = pattern.sub("", caption)
    return caption


def meter_in_caption(caption: str) -> Meter | None:
    """The time signature that a caption states, such as 3/4. "1/8 notes" and "3/16 delay" state none."""
    for match in METER.finditer(caption):
        meter = Meter(int(match[1]), int(match[2]))
        if meter.notes > 1 and 1.5 <= meter.quarters <= 12 and not NOT_A_METER.match(caption, match.end()):
            return meter
    return None


def parse_meter(value: object) -> Meter:
    """A time signature such as "6/8", or a number of quarter notes such as 3."""
    text = re.sub(r"\s", "", "/".join(map(str, value)) if isinstance(value, tuple | list) else str(value))
    match = METER.fullmatch(text if "/" in text else f"{text.removesuffix('.0')}/4")
    if not match or not 1 <= int(match[1]) <= MOST_BEATS_IN_A_BAR:
        raise UserError(f"meter must be a time signature such as 3/4 or 6/8, or the beats in a bar, not {value!r}.")
    return Meter(int(match[1]), int(match[2]))
