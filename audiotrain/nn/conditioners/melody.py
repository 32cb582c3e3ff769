"""Following a tune, given as chroma: before the frames as MusicGen has it, or added to each frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.codec.chroma import PITCH_CLASSES
from audiotrain.nn.conditioners.conditioner import Conditioner
from audiotrain.nn.conditioners.fuser import Condition, Place, fuse, open_empty_rows
from audiotrain.nn.conditioners.prompts import ABSENT, Prompt, PromptEncoder, padded_ids
from audiotrain.nn.conditioners.text_encoder import TextEncoder
from audiotrain.nn.context import Context


@dataclass(frozen=True)
class MelodyPrompt(Prompt):
    melody: tuple[int, ...] = ()  # A pitch class for each step of chroma. A short tune is repeated.
    muted: bool = False  # In a prefix, the null condition keeps the text's places and has zeros in them.

    @classmethod
    def of(cls, prompt: Prompt, melody: Any = (), muted: bool = False) -> Self:
        return cls(prompt.text, prompt.labels, prompt.frames, tuple(map(int, melody)), muted)

    @property
    def null(self) -> bool:
        return super().null and not self.melody and not self.muted


class MelodyConditions(NamedTuple):
    text: Tensor
    labels: Tensor
    frames: Tensor
    melody: Tensor  # [B, steps], ABSENT in a row that has none.
    muted: Tensor  # [B]


class MelodyEncoder(PromptEncoder):
    def __call__(self, prompts: Sequence[Prompt]) -> MelodyConditions:
        with_tunes = [prompt if isinstance(prompt, MelodyPrompt) else MelodyPrompt.of(prompt) for prompt in prompts]
        melody = padded_ids([prompt.melody for prompt in with_tunes])
        muted = torch.tensor([prompt.muted for prompt in with_tunes])
        return MelodyConditions._make([*super().__call__(prompts), melody, muted])


class MelodyConditioner(Conditioner):
    """It reads `steps` of chroma at once, and a frame lasts `steps_per_frame` of them.

    In the place "prefix" they come first and the text follows, with no cross-attention. That is MusicGen's way, in
    which attention must learn which step a frame belongs to. In "sum" each frame is given its own.
    """

    def __init__(
        self,
        dim: int,
        text: TextEncoder | None,
        labels: Mapping[str, Sequence[str]],
        projected: bool = False,
        *,
        place: Place,
        steps: int,
        steps_per_frame: float,
    ) -> None:
        super().__init__(dim, text, labels, projected)
        self.place = place
        self.steps = steps
        self.steps_per_frame = steps_per_frame
        self.chroma = nn.Linear(PITCH_CLASSES, dim)
        nn.init.normal_(self.chroma.weight)  # As large as a token's embedding, or it is long drowned out by those.

    @classmethod
    def extending(cls, base: Conditioner, place: Place, steps: int, steps_per_frame: float) -> Self:
        """With the weights of a conditioner that reads no tune."""
        conditioner = cls(
            base.dim, base.text, base.labels, base.projected, place=place, steps=steps, steps_per_frame=steps_per_frame
        )
        conditioner.project = base.project
        conditioner.tables = base.tables
        return conditioner

    def ignore_tunes(self) -> None:
        """So that a trained model starts out as it was."""
        nn.init.zeros_(self.chroma.weight)
        nn.init.zeros_(self.chroma.bias)

    def prompt_encoder(self) -> PromptEncoder:
        return MelodyEncoder(self.text, self.labels)

    def settings(self) -> dict[str, Any]:
        return {"place": self.place, "steps": self.steps, "steps_per_frame": self.steps_per_frame}

    @property
    def active(self) -> bool:
        return True

    @property
    def needs_cross_attention(self) -> bool:
        return self.place != "prefix" and super().needs_cross_attention

    def forward(self, conditions: Any) -> Context:
        if self.place == "prefix":
            return self._as_prefix(conditions)
        frames = torch.arange(round(self.steps / self.steps_per_frame), device=conditions.melody.device)
        nearest_steps = ((frames + 0.5) * self.steps_per_frame).round().long()
        classes = _repeated(conditions.melody, nearest_steps)
        tune = Condition(self._embed(classes), classes != ABSENT, "sum")
        return fuse([*self._encode(conditions), tune], conditions.frames)

    def _as_prefix(self, conditions: MelodyConditions) -> Context:
        steps = torch.arange(self.steps, device=conditions.melody.device)
        classes = _repeated(conditions.melody, steps)
        tune = self._embed(classes)
        parts = [Condition(tune, torch.ones_like(classes, dtype=torch.bool), "prefix")]
        for number, (states, mask, _) in enumerate(self._encode(conditions)):
            if states.ndim == 2:
                states, mask = states[:, None], mask[:, None]
            is_heard = mask & ~conditions.muted[:, None]
            if number == 0:  # MusicGen gives an empty text one place.
                mask = open_empty_rows(mask)
            parts.append(Condition(states * is_heard[..., None], mask, "prefix"))

        context = fuse(parts, conditions.frames)
        no_tune = self._embed(torch.full_like(classes, ABSENT))
        return context._replace(null_prefix=F.pad(no_tune, (0, 0, 0, context.prefix_length - self.steps)))

    def _embed(self, classes: Tensor) -> Tensor:
        """No tune is read as silence is, whose strongest class is the first."""
        return self.chroma(F.one_hot(classes.clamp(min=0), PITCH_CLASSES).to(self.chroma.weight.dtype))


def _repeated(melody: Tensor, steps: Tensor) -> Tensor:
    """Each row of [B, S] at these steps. Past its end it starts again."""
    lengths = (melody != ABSENT).sum(1, keepdim=True).clamp(min=1)
    return melody.gather(1, steps % lengths)
