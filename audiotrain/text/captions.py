"""Making one caption from a description and tags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from audiotrain.corpus.clip import CAPTION_TAGS
from audiotrain.text.keys import is_ordinary_words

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
