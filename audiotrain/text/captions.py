"""Making one caption from a description and tags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from audiotrain.corpus.clip import CAPTION_TAGS

PITCH_OR_PACE = re.compile(
    r"bpm\b|\bbeats? (per|a) minute|\btempo\b|\bkey\b|\bhz\b"
    r"|\b[a-g](#|b|♯|♭|[ -]sharp|[ -]flat)?[ -]?(maj|min|major|minor|dur|moll|dorian|phrygian|(mixo)?lydian)\b"
    r"|(?-i:\bin [A-G][#b♯♭]?m?(?!\w)|\b[A-G][#b♯♭]m?(?!\w))",
    re.IGNORECASE,
)


def tag_phrases(description: str, tags: Mapping[str, str]) -> list[str]:
    """What the tags add to a description, as people would type it in a prompt."""
    phrases = []
    for name in CAPTION_TAGS:
        if value := tags.get(name):
            phrase = f"{value} bpm" if name == "bpm" and value[-1].isdigit() else value
            # The key "A" is not the article that opens the description.
            said = len(phrase) > 2 and re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", description, re.IGNORECASE)
            if not said:
                phrases.append(phrase)
    return phrases


def caption(description: str, tags: Mapping[str, str]) -> str:
    """Everything known about a clip, such as "A calm tune, folk, flute, D major, 120 bpm"."""
    return _join(description, tag_phrases(description, tags)) if tags else description


def states_key_or_tempo(description: str, tags: Mapping[str, str]) -> bool:
    """Whether playing the clip at another speed would make its caption false."""
    return bool(tags.get("key") or tags.get("bpm") or PITCH_OR_PACE.search(caption(description, tags)))


def _join(description: str, phrases: list[str]) -> str:
    return ", ".join(filter(None, [description.rstrip(".") if phrases else description, *phrases]))


@dataclass(frozen=True)
class CaptionDropout:
    """Varies training captions, so that the model also follows prompts that say less."""

    merge_text_p: float = 1.0  # Tags join the description. Without a description they always do.
    drop_desc_p: float = 0.0  # When they do, the description is left out.
    drop_other_p: float = 0.0  # Each tag is left out.
    word_dropout: float = 0.0

    def __call__(self, description: str, tags: Mapping[str, str], rng: np.random.Generator) -> str:
        phrases = tag_phrases(description, tags)
        if description and rng.random() >= self.merge_text_p:
            phrases = []
        kept = [phrase for phrase in phrases if rng.random() >= self.drop_other_p]
        if kept and rng.random() < self.drop_desc_p:
            description = ""
        words = (_join(description, kept) or _join("", phrases)).split()
        return " ".join([word for word in words if rng.random() >= self.word_dropout] or words)
