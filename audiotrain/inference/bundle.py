"""A whole model: codec, conditioner and language model, with its defaults for generating."""

import math
import secrets
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from audiotrain.codec.base import Codec
from audiotrain.errors import UserError, listing, suggest
from audiotrain.inference.decoding import Sampling
from audiotrain.model.conditioner import Conditioner, Conditions, Prompt
from audiotrain.model.lm import LanguageModel
from audiotrain.model.transformer import Context


class Bundle(nn.Module, ABC):
    """What music and speech share. `Composer` and `Voice` add their ways of generating."""

    def __init__(
        self, codec: Codec, conditioner: Conditioner, lm: LanguageModel, window: int, sampling: Sampling
    ) -> None:
        super().__init__()
        self.codec, self.conditioner, self.lm = codec, conditioner, lm
        self.window = window  # The most frames that the model saw at once in training.
        self.sampling = sampling
        self.origin: dict[str, Any] = {}  # For a loaded model, its `step` and which `weights` it holds.

    @property
    def sample_rate(self) -> int:
        return self.codec.sample_rate

    @property
    def labels(self) -> dict[str, list[str]]:
        """The values that each label can take."""
        return self.conditioner.labels

    @property
    def device(self) -> torch.device:
        return self.lm.heads.weight.device

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    @abstractmethod
    def generate(self, text: str | Sequence[str], **options: Any) -> Any:
        """Mono float32 audio at `sample_rate`: [samples] for one text, and one such for each of a list."""

    @abstractmethod
    def demonstrate(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        """[K, T] tokens for each of training's own prompts, with the model's defaults and no checks or notes."""

    def frames(self, duration: float | None) -> int:
        if duration is None:
            return self.window
        if not (math.isfinite(duration) and duration > 0):
            raise UserError(f"duration must be a number of seconds above 0, not {duration}.")
        return max(1, round(duration * self.codec.frame_rate))

    def to_audio(self, tokens: Tensor) -> np.ndarray:
        """[B, K, T] tokens to [B, samples], a row at a time to bound memory."""
        return np.stack([self.codec.decode(row[None].to(self.device))[0].cpu().numpy() for row in tokens])

    def _known_labels(self, labels: Mapping[str, str]) -> dict[str, str]:
        known = {}
        for name, value in labels.items():
            if name not in self.labels:
                raise UserError(f"This model has no label {name}. Its labels: {listing(self.labels) or 'none'}.")
            known[name] = unicodedata.normalize("NFC", str(value).strip())
            if known[name] not in self.labels[name]:
                raise UserError(
                    f"This model was not trained on the {name} {value}.{suggest(value, self.labels[name])} "
                    f"It knows: {listing(self.labels[name], 30)}."
                )
        return known

    def _sampling(self, **given: Any) -> Sampling:
        return replace(self.sampling, **{name: value for name, value in given.items() if value is not None})

    def _generator(self, seed: int | None) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(secrets.randbits(63) if seed is None else seed % 2**63)

    @torch.no_grad()
    def context(self, prompts: Sequence[Prompt], guidance: float = 1.0) -> Context | None:
        """What the language model reads: the prompts, and after them as many null conditions if they guide."""
        guided = guidance != 1 and any(prompt.text or prompt.labels for prompt in prompts)
        conditions = self.conditioner.encode_prompts([*prompts, *[Prompt()] * (len(prompts) * guided)])
        return self.conditioner(Conditions(*(ids.to(self.device) for ids in conditions)))


def texts_of(text: str | Sequence[str]) -> list[str]:
    if not isinstance(text, str) and not text:
        raise UserError("The list of texts is empty. Give at least one.")
    return [text] if isinstance(text, str) else list(text)
