"""Batches of crops from aligned speech, each with the phones that are spoken in and around it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from audiotrain.data.batches import Batch, BatchSource
from audiotrain.data.variants import Segment, Variant
from audiotrain.labelling.alignments import Alignment
from audiotrain.nn.conditioners.prompts import ABSENT, Prompt, Prosody

CONTEXT_PHONES = 6  # To either side of a crop: as far as the encoder and the predictor look.


@dataclass
class AlignedSource(BatchSource):
    """Any part of a clip can be cut out with its own words, so clips may be of any length."""

    alignments: Sequence[Alignment] = field(default_factory=list)
    phone_ids: Sequence[np.ndarray] = field(default_factory=list)  # For each clip, one for each interval.

    @property
    def whole_clips(self) -> bool:
        return False

    def usable_frames(self, clip: int, variant: Variant) -> range:
        """Without the silence at the clip's ends."""
        edges = self._edges(clip, variant)
        stop = max(min(math.ceil(edges[-1]), self.framing.frames(variant)), 1)
        return range(min(int(edges[0]), stop - 1), stop)

    def crop(self, usable: range, window: int, rng: np.random.Generator) -> range:
        """Crops that would overhang an end are moved inside, or a sentence's ends would hardly ever be seen."""
        frames = min(len(usable), window)
        overhang = frames // 2
        drawn = rng.integers(-overhang, len(usable) - frames + overhang + 1)
        first = int(np.clip(drawn, 0, len(usable) - frames))
        return usable[first : first + frames]

    def batch(self, segments: Sequence[Segment], prompts: Sequence[Prompt], scored: int, seed: int = 0) -> Batch:
        """The conditioned rows come first, in their order. Their text is replaced by the phones of their crops."""
        labels_only = [prompt if prompt.null else Prompt(" ", prompt.labels) for prompt in prompts]
        batch = super().batch(segments, labels_only, scored, seed)
        rows = [self._phones(segment) for segment, prompt in zip(segments, prompts, strict=True) if not prompt.null]
        ids, *prosody = zip(*rows or [_no_phones()], strict=True)
        return batch._replace(
            conditions=batch.conditions._replace(text=pad_sequence(list(ids), True, ABSENT)),
            prosody=Prosody(*(pad_sequence(list(values), True).float() for values in prosody)),
        )

    def _transcript_ids(self, segments: Sequence[Segment]) -> None:
        return None

    def _edges(self, clip: int, variant: Variant) -> np.ndarray:
        """In the variant's frames."""
        return self.alignments[clip].edges * self.framing.sample_rate / self.framing.hop / variant.speed

    def _phones(self, segment: Segment) -> tuple[torch.Tensor, ...]:
        """Their ids, and then the fields of `Prosody`."""
        edges = self._edges(segment.clip, segment.audio) - segment.first
        first, stop = np.searchsorted(edges, [0, segment.frames])
        kept = slice(max(first - 1 - CONTEXT_PHONES, 0), stop + CONTEXT_PHONES)
        semitones = self.alignments[segment.clip].semitones + 12 * math.log2(segment.audio.speed)
        columns = (self.phone_ids[segment.clip], edges[:-1], np.diff(edges), semitones)
        return tuple(torch.from_numpy(column[kept]) for column in columns)


def _no_phones() -> tuple[torch.Tensor, ...]:
    return torch.tensor([ABSENT]), torch.zeros(1), torch.zeros(1), torch.zeros(1)
