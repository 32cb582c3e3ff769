"""The base class of losses, and the built-in ones."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.phones import SEMITONES_IN_A_UNIT

if TYPE_CHECKING:
    from audiotrain.data.batches import Batch
    from audiotrain.models.base import AudioLM
    from audiotrain.nn.lm import LMOutput


class Loss(nn.Module, ABC):
    """One term of the training objective. Add a subclass with `losses.NAME._target_`; it is logged as `train/NAME`.

        class ZLoss(audiotrain.Loss):
            def forward(self, output, batch):
                return (output.logits.logsumexp(-1).square() * output.mask).sum()

    `losses.NAME.weight` scales it, and other keys are the constructor's arguments. A loss may have parameters. They
    train with the model and are saved in checkpoints, but loading the model needs neither them nor this class.
    """

    def setup(self, model: AudioLM) -> None:
        """Optional: build layers that depend on the model's sizes, such as `model.lm.config.dim`.

        Do not keep the model or its modules as attributes. In `forward` it is `output.model`.
        """

    @abstractmethod
    def forward(self, output: LMOutput, batch: Batch) -> Tensor:
        """A scalar: the loss summed over the micro-batch, and not its mean.

        The solver divides by the number of tokens in the whole step, so that the gradient does not depend on how a
        step is split over micro-batches and ranks.
        """


class CrossEntropy(Loss):
    """The negative log-likelihood of the scored tokens."""

    def forward(self, output: LMOutput, batch: Batch) -> Tensor:
        return output.cross_entropy()


class CTC(Loss):
    """Reads the transcript back from the model's states, which helps cross-attention to find its alignment."""

    def forward(self, output: LMOutput, batch: Batch) -> Tensor:
        assert batch.transcripts is not None
        lm = output.model.lm
        states, first_step = output.states, 0
        if "step_states" in output.extras:
            states, first_step = output.extras["step_states"], lm.delay_pattern.min_delay
        return F.ctc_loss(
            lm.ctc(states).float().log_softmax(-1).transpose(0, 1)[first_step:],
            batch.transcripts.clamp(min=0),
            input_lengths=(batch.tokens[:, 0] != lm.padding_token).sum(1),
            target_lengths=(batch.transcripts >= 0).sum(1),
            blank=lm.ctc_symbols,
            reduction="sum",
            zero_infinity=True,  # A text that is longer than its audio has no alignment, and adds nothing.
        )


class PhoneDuration(Loss):
    """The Poisson deviance of the predicted durations.

    It is least at the mean duration. A squared error of logarithms is least below the mean, and would hurry the speech.
    """

    def forward(self, output: LMOutput, batch: Batch) -> Tensor:
        assert batch.prosody is not None
        predicted = output.extras["prosody"].log_durations
        durations = batch.prosody.durations.clamp(min=1e-3)
        return _sum_over_phones(predicted.exp() - durations + durations * (durations.log() - predicted), output, batch)


class PhonePitch(Loss):
    """The smooth L1 error of the predicted pitches. It is not squared, since a tracked pitch may be an octave off."""

    def forward(self, output: LMOutput, batch: Batch) -> Tensor:
        assert batch.prosody is not None
        predicted = output.extras["prosody"].semitones / SEMITONES_IN_A_UNIT
        errors = F.smooth_l1_loss(predicted, batch.prosody.semitones / SEMITONES_IN_A_UNIT, reduction="none")
        return _sum_over_phones(errors, output, batch)


def _sum_over_phones(errors: Tensor, output: LMOutput, batch: Batch) -> Tensor:
    """The sum of [B, S] errors over the phones whose middles lie in their row's crop."""
    assert batch.prosody is not None
    lm = output.model.lm
    lengths = (batch.tokens[: len(errors), 0] != lm.padding_token).sum(1, keepdim=True)
    middles = batch.prosody.starts + batch.prosody.durations / 2
    is_scored = (middles >= 0) & (middles < lengths) & (batch.prosody.durations > 0)
    return lm.codebooks * (errors * is_scored).sum()  # The solver divides by tokens, and a frame has one per codebook.
