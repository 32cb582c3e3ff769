"""Conditioning on phones whose times are known: each frame is given the state of the phone that it lies in."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from audiotrain.nn.conditioners.conditioner import Conditioner
from audiotrain.nn.conditioners.fuser import Condition, fuse
from audiotrain.nn.conditioners.phones import Convolutions, PhoneEncoder
from audiotrain.nn.conditioners.prompts import ABSENT, Conditions, Prosody
from audiotrain.nn.context import Context

PROSODY_LAYERS = 2
FRAME_LAYERS = 2
USUAL_FRAMES = 4.0  # Of a phone, at 50 frames a second.
SEMITONES_IN_A_UNIT = 4.0  # About a voice's deviation.
TIMING_FEATURES = 5


class Predicted(NamedTuple):
    log_durations: Tensor  # [B, S], of the mean length in frames.
    semitones: Tensor  # [B, S]


class AlignedConditioner(Conditioner):
    """It predicts the phones' durations and pitches, and makes a state for each frame from given ones.

    Training gives it those of the aligner. Speaking gives it its own, changed as the listener asks.
    """

    text: PhoneEncoder

    def __init__(
        self, dim: int, text: PhoneEncoder, labels: Mapping[str, Sequence[str]], projected: bool = False
    ) -> None:
        super().__init__(dim, text, labels, projected)
        self.prosody = Convolutions(dim, PROSODY_LAYERS, text.dropout)
        self.prosody_head = nn.Linear(dim, 2)
        self.timing = nn.Linear(TIMING_FEATURES, dim)
        self.frames = Convolutions(dim, FRAME_LAYERS, text.dropout / 2)
        for weight in [*self.tables.parameters(), *self.prosody_head.parameters()]:
            nn.init.zeros_(weight)

    def forward(  # type: ignore[override]
        self, conditions: Conditions, prosody: Prosody | None = None, frames: int = 0
    ) -> tuple[Context | None, Predicted]:
        """The context for so many frames, which is None without `prosody`, and the prosody that it would choose."""
        mask = conditions.text != ABSENT
        states = self.project(self.text(conditions.text.clamp(min=0), mask))
        for table, ids in zip(self.tables, conditions.labels.T, strict=True):
            states = states + (table(ids.clamp(min=0)) * (ids != ABSENT)[:, None])[:, None]

        log_lengths, pitches = self.prosody_head(self.prosody(states, mask)).float().unbind(2)
        predicted = Predicted(log_lengths + math.log(USUAL_FRAMES), pitches * SEMITONES_IN_A_UNIT)
        if prosody is None:
            return None, predicted
        return fuse([self._spread(states, prosody, frames)], conditions.frames), predicted

    def _spread(self, states: Tensor, prosody: Prosody, frames: int) -> Condition:
        """A frame mixes the phones that it overlaps, so that none is lost however short it is."""
        # The convolutions look past both ends, and there a crop must be like the middle of a sentence.
        frame_starts = torch.arange(-FRAME_LAYERS, frames + FRAME_LAYERS, device=states.device)[:, None]
        durations = prosody.durations[:, None]
        elapsed = frame_starts + 0.5 - prosody.starts[:, None]  # [B, T, S], to each frame's middle.
        overlaps = (torch.minimum(elapsed + 0.5, durations) - (elapsed - 0.5).clamp(min=0)).clamp(min=0)

        elapsed = torch.minimum(elapsed.clamp(min=0), durations)
        timing = [
            2 * elapsed / durations.clamp(min=1e-3) - 1,
            2 * torch.exp(-elapsed / 2),  # A burst or a transition takes the same time in a phone of any length.
            2 * torch.exp((elapsed - durations) / 2),
            torch.log((durations + 1) / (USUAL_FRAMES + 1)),
            prosody.semitones[:, None] / SEMITONES_IN_A_UNIT,
        ]
        frame_timing = torch.stack([(overlaps * feature).sum(2) for feature in timing], 2)
        mask = overlaps.sum(2) > 0
        spread = self.frames(overlaps @ states + self.timing(frame_timing), mask)
        inner = slice(FRAME_LAYERS, -FRAME_LAYERS)
        return Condition(spread[:, inner], mask[:, inner], "sum")


def prosody_losses(predicted: Predicted, true: Prosody, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The errors in duration and in pitch, summed over the phones whose middles lie in rows of these [B] lengths."""
    middles = true.starts + true.durations / 2
    is_scored = (middles >= 0) & (middles < lengths[:, None]) & (true.durations > 0)
    # Poisson's deviance. Its best guess is the mean, where that of a squared error in logarithms would hurry.
    durations = true.durations.clamp(min=1e-3)
    deviance = predicted.log_durations.exp() - durations + durations * (durations.log() - predicted.log_durations)
    # Not squared throughout, because a tracked pitch is now and then an octave off.
    pitch_errors = nn.functional.smooth_l1_loss(
        predicted.semitones / SEMITONES_IN_A_UNIT, true.semitones / SEMITONES_IN_A_UNIT, reduction="none"
    )
    return (deviance * is_scored).sum(), (pitch_errors * is_scored).sum()
