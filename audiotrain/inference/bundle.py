"""A whole model: codec, conditioner and language model, with its defaults for generating."""

import math
import secrets
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from audiotrain import console
from audiotrain.codec.base import Codec
from audiotrain.errors import UserError, listing, suggest
from audiotrain.inference.decoding import Sampling, continue_tokens
from audiotrain.model.conditioner import MAX_TEXT_TOKENS, Conditioner, Conditions, Prompt
from audiotrain.model.lm import LanguageModel


class Bundle(nn.Module):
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

    def generate(self, text: str | Sequence[str] = "", **options: Any) -> np.ndarray:
        """Mono float32 audio at `sample_rate`: [samples] for one text, [texts, samples] for a list.

        Takes the options of `generate_tokens`.
        """
        tokens = self.generate_tokens(text, **options)
        return self.to_audio(tokens[None])[0] if isinstance(text, str) else self.to_audio(tokens)

    def generate_tokens(
        self,
        text: str | Sequence[str] = "",
        *,
        duration: float | None = None,
        labels: Mapping[str, str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        guidance: float | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """Codec tokens: [K, T] for one text, [texts, K, T] for a list. Options left out take the run's values."""
        texts = [text] if isinstance(text, str) else list(text)
        if not texts:
            raise UserError("The list of texts is empty. Give at least one.")
        given: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "guidance": guidance}
        sampling = replace(self.sampling, **{name: value for name, value in given.items() if value is not None})
        frames = self.frames(duration)
        known_labels = self._known_labels(labels or {})
        for one in dict.fromkeys(texts):
            self._note_unusable(one)
        prompts = [Prompt(one, known_labels) for one in texts]
        with console.progress("Generating", frames) as advance:
            tokens = self.sample(prompts, frames, sampling, secrets.randbits(63) if seed is None else seed, advance)
        return tokens[0] if isinstance(text, str) else tokens

    def frames(self, duration: float | None) -> int:
        if duration is None:
            return self.window
        if not (math.isfinite(duration) and duration > 0):
            raise UserError(f"duration must be a number of seconds above 0, not {duration}.")
        return max(1, round(duration * self.codec.frame_rate))

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Prompt],
        frames: int,
        sampling: Sampling,
        seed: int,
        advance: Callable[[int], None] = lambda frames: None,
    ) -> Tensor:
        """[prompts, K, frames] tokens. Past the trained window, each stretch continues the end of the last."""
        guided = sampling.guidance != 1 and any(prompt.text or prompt.labels for prompt in prompts)
        conditions = self.conditioner.encode_prompts([*prompts, *[Prompt()] * (len(prompts) * guided)])
        context = self.conditioner(Conditions(*(ids.to(self.device) for ids in conditions)))
        generator = torch.Generator(self.device).manual_seed(seed % 2**63)
        tokens = torch.zeros(len(prompts), self.lm.codebooks, 0, dtype=torch.long, device=self.device)
        while (done := tokens.shape[2]) < frames:
            prefix = tokens[..., max(done - self.window // 2, 0) :]
            more = min(frames - done, self.window - prefix.shape[2])
            fresh = continue_tokens(self.lm, prefix, more, context, sampling, generator, lambda: advance(1))
            tokens = torch.cat([tokens, fresh], 2)
        return tokens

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

    def _note_unusable(self, text: str) -> None:
        encoder = self.conditioner.text
        if encoder is None:
            if text.strip():
                console.note("this model was trained without captions, so the text has no effect.")
            return
        if unseen := encoder.tokenizer.unseen(text):
            console.note(f"these words are new to the model and will not steer it: {listing(unseen)}.")
        if len(encoder.tokenizer.encode(text)) > MAX_TEXT_TOKENS:
            console.note(f"only the first {MAX_TEXT_TOKENS} tokens of the text are used.")
