"""Generating music: as long as is asked for, from a caption and labels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from audiotrain import console
from audiotrain.errors import listing
from audiotrain.inference.bundle import Bundle, texts_of
from audiotrain.inference.decoding import Sampling, continue_tokens
from audiotrain.model.conditioner import Prompt


class Composer(Bundle):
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
        texts, frames = texts_of(text), self.frames(duration)
        sampling = self._sampling(temperature=temperature, top_k=top_k, top_p=top_p, guidance=guidance)
        known_labels = self._known_labels(labels or {})
        for one in dict.fromkeys(texts):
            self._note_unusable(one)
        with console.progress("Generating", frames) as advance:
            tokens = self._sample([Prompt(one, known_labels) for one in texts], frames, sampling, seed, advance)
        return tokens[0] if isinstance(text, str) else tokens

    def demonstrate(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        return list(self._sample(prompts, self.frames(duration), self.sampling, seed, lambda frames: None))

    def _sample(
        self, prompts: Sequence[Prompt], frames: int, sampling: Sampling, seed: int | None, advance: Callable[..., None]
    ) -> Tensor:
        """[prompts, K, frames] tokens. Past the trained window, each stretch continues the end of the last."""
        context, generator = self.context(prompts, sampling.guidance), self._generator(seed)
        tokens = torch.zeros(len(prompts), self.lm.codebooks, 0, dtype=torch.long, device=self.device)
        while (done := tokens.shape[2]) < frames:
            prefix = tokens[..., max(done - self.window // 2, 0) :]
            more = min(frames - done, self.window - prefix.shape[2])
            fresh = continue_tokens(self.lm, prefix, more, context, sampling, generator, lambda: advance(1))
            tokens = torch.cat([tokens, fresh], 2)
        return tokens

    def _note_unusable(self, text: str) -> None:
        encoder = self.conditioner.text
        if encoder is None:
            if text.strip():
                console.note("this model was trained without captions, so the text has no effect.")
            return
        if unseen := encoder.tokenizer.unseen(text):
            console.note(f"these words are new to the model and will not steer it: {listing(unseen)}.")
        if encoder.max_tokens and len(encoder.tokenizer.encode(text)) > encoder.max_tokens:
            console.note(f"only the first {encoder.max_tokens} tokens of the text are used.")
