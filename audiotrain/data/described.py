"""Batches of speech in which every clip has a description of its voice."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import first_value
from audiotrain.data.batches import BatchSource
from audiotrain.data.prompts import ConditionDropout
from audiotrain.data.variants import Segment
from audiotrain.nn.conditioners.described import DESCRIPTION
from audiotrain.nn.conditioners.prompts import Prompt

DESCRIPTION_COLUMNS = ("description", "text_description", "voice_description")


def own_description(clip: Clip) -> str:
    """The one in its table, or nothing."""
    return first_value(clip.tags, DESCRIPTION_COLUMNS)


def described(prompt: Prompt, clip: Clip, by_speaker: Mapping[str, str], default: str) -> Prompt:
    """With the clip's own description, or else its speaker's, or else the default."""
    description = own_description(clip) or by_speaker.get(clip.speaker, default)
    return replace(prompt, labels={DESCRIPTION: description})


@dataclass(kw_only=True)
class DescribedSource(BatchSource):
    descriptions: dict[str, str]  # By speaker.

    def full_prompt(self, segment: Segment) -> Prompt:
        return described(super().full_prompt(segment), segment.audio.clip, self.descriptions, self.default_caption)

    def training_prompt(self, segment: Segment, dropout: ConditionDropout, rng: np.random.Generator) -> Prompt:
        """Nothing is dropped, as Parler-TTS speaks without guidance."""
        return self.full_prompt(segment)

    def _transcript_ids(self, segments: object) -> None:
        return None
