"""A clip's prompt: whole for validation, and with parts dropped for training."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from audiotrain.corpus.clip import Clip
from audiotrain.data.variants import Segment
from audiotrain.nn.conditioners.prompts import Prompt
from audiotrain.text.captions import CaptionDropout, caption


def full_prompt(
    clip: Clip, names: Sequence[str], transcript: str = "", frames: int = 1, default_caption: str = ""
) -> Prompt:
    """The transcript or else the clip's caption, with those of the named labels that the clip has."""
    text = transcript or caption(clip.text_or(default_caption), clip.tags)
    return Prompt(text, _labels_of(clip, names), frames)


@dataclass(frozen=True)
class ConditionDropout:
    """The probabilities with which training drops a prompt, or parts of it."""

    whole: float = 0.0  # The null condition, which guidance needs.
    label: float = 0.0  # Each label, and the caption beside one, so that either can be given alone.
    caption: CaptionDropout = field(default_factory=CaptionDropout)
    length_jitter: float = 0.0  # Generating can only guess how long a transcript takes, so training's length is rough.

    def in_part(self) -> Self:
        """For a caller that draws the null condition itself."""
        return replace(self, whole=0.0)

    def __call__(
        self,
        segment: Segment,
        names: Sequence[str],
        rng: np.random.Generator,
        transcript: str = "",
        default_caption: str = "",
    ) -> Prompt:
        if rng.random() < self.whole:
            return Prompt()

        clip = segment.audio.clip
        labels = {}
        for name, value in _labels_of(clip, names).items():
            if rng.random() >= self.label:
                labels[name] = value

        if transcript:  # It is given whole or not at all.
            rough_frames = round(segment.frames * rng.lognormal(0, self.length_jitter))
            return Prompt(transcript, labels, max(1, rough_frames))
        if labels and rng.random() < self.label:
            return Prompt("", labels)
        return Prompt(self.caption(clip.text_or(default_caption), clip.tags, rng), labels)


def _labels_of(clip: Clip, names: Sequence[str]) -> dict[str, str]:
    return {name: clip.label(name) for name in names if clip.label(name)}
