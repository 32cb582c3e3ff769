"""Making one caption from a description and tags."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from audiotrain.corpus.clip import CAPTION_TAGS

MAX_CAPTION_TOKENS = 512  # What T5 was trained on. It also bounds a batch's memory.
KEY_OR_TEMPO = re.compile(
    r"bpm\b|\bbeats? (per|a) minute|\btempo\b|\bkey\b|\bhz\b"
    # A note and a mode: "F# minor", "d-moll".
    r"|\b[a-g](#|b|♯|♭|[ -]sharp|[ -]flat)?[ -]?(maj|min|major|minor|dur|moll|dorian|phrygian|(mixo)?lydian)\b"
    # A note alone, where only its capital tells it from a word: "in C", "Bbm".
    r"|(?-i:\bin [A-G][#b♯♭]?m?(?!\w)|\b[A-G][#b♯♭]m?(?!\w))",
    re.IGNORECASE,
)


def caption(description: str, tags: Mapping[str, str]) -> str:
    """Everything known about a clip, such as "A calm tune, folk, flute, D major, 120 bpm"."""
    if not tags:
        return description
    return _join(description, tag_phrases(description, tags))


def tag_phrases(description: str, tags: Mapping[str, str]) -> list[str]:
    """What the tags add to a description, as people would type it in a prompt."""
    phrases = []
    for name in CAPTION_TAGS:
        phrase = tags.get(name)
        if not phrase:
            continue
        if name == "bpm" and phrase[-1].isdigit():
            phrase += " bpm"
        if not _mentions(description, phrase):
            phrases.append(phrase)
    return phrases


def states_key_or_tempo(description: str, tags: Mapping[str, str]) -> bool:
    """Whether playing the clip at another speed would make its caption false."""
    if tags.get("key") or tags.get("bpm"):
        return True
    return any(not is_ordinary_words(match) for match in KEY_OR_TEMPO.finditer(caption(description, tags)))


@dataclass(frozen=True)
class CaptionDropout:
    """Varies training captions, so that the model also follows prompts that say less. It never empties one."""

    merge_text_p: float = 1.0  # Tags join the description. Without a description they always do.
    drop_desc_p: float = 0.0  # When they do, the description is left out.
    drop_other_p: float = 0.0  # Each tag is left out.
    word_dropout: float = 0.0

    def __call__(self, description: str, tags: Mapping[str, str], rng: np.random.Generator) -> str:
        phrases = tag_phrases(description, tags)
        if description and rng.random() >= self.merge_text_p:
            phrases = []
        kept_phrases = [phrase for phrase in phrases if rng.random() >= self.drop_other_p]
        if kept_phrases and rng.random() < self.drop_desc_p:
            description = ""
        text = _join(description, kept_phrases) or _join("", phrases)

        words = text.split()
        kept_words = [word for word in words if rng.random() >= self.word_dropout]
        return " ".join(kept_words or words)


def _mentions(description: str, phrase: str) -> bool:
    if len(phrase) <= 2:  # The key "A" is not the article that opens the description.
        return False
    return re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", description, re.IGNORECASE) is not None


def _join(description: str, phrases: list[str]) -> str:
    if not phrases:
        return description
    opening = description.rstrip(".")
    if not opening:
        return ", ".join(phrases)
    return ", ".join([opening, *phrases])


KEY = re.compile(
    r"\b(?P<note>[A-G])(?:(?P<sharp>#|♯|[ -]sharp)|(?P<flat>b|♭|[ -]flat))?"
    r"[ -]?(?:(?P<major>(?i:maj(?:or)?))|(?i:min(?:or)?)|m)\b"
)
# The keys that are also ordinary English: the article before an adjective, and the verb.
ALSO_WORDS = re.compile(r"a (sharp |flat )?m(aj|in)or|am", re.IGNORECASE)
LEADS_TO_A_KEY = re.compile(r"\b(in|key of|key is|key:?|from|to|and|or)\s+$", re.IGNORECASE)
FOLLOWS_A_KEY = re.compile(
    r"\s*([^\w\s'’-]|\d|$|- )"
    r"|\s+(at|with|and|or|to|on|for|in|key|scale|chords?|arpeggios?|pentatonic|blues|progression)\b",
    re.IGNORECASE,
)


def keys_in(caption: str) -> Iterator[re.Match[str]]:
    return (match for match in KEY.finditer(caption) if not is_ordinary_words(match))


def is_ordinary_words(match: re.Match[str]) -> bool:
    """Whether a match that looks like a key is a part of a sentence, by what stands around it."""
    if not ALSO_WORDS.fullmatch(match[0]):
        return False
    before, after = match.string[: match.start()], match.string[match.end() :]
    if match[0] == "Am" and re.search(r"\bI\s+$", before, re.IGNORECASE):
        return True
    # Within a sentence, the article and the verb have no capital.
    is_led_to = match[0].startswith("A") and LEADS_TO_A_KEY.search(before)
    return not (is_led_to or FOLLOWS_A_KEY.match(after))
