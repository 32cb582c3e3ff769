"""Generating music: as long as is asked for, from a caption and labels."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from audiotrain import console
from audiotrain.bundle.base import Bundle, Chunk, one_text, refuse_unknown, texts_of
from audiotrain.errors import listing
from audiotrain.generation.decoding import Sampling, next_frames
from audiotrain.generation.streaming import decode_stream
from audiotrain.model.conditioner import Prompt


class Composer(Bundle):
    task = "music"

    def generate(self, text: str | Sequence[str] = "", **options: Any) -> np.ndarray:
        """Mono float32 audio at `sample_rate`: [samples] for one text, [texts, samples] for a list.

        Takes the options of `generate_frames`.
        """
        return self.to_audio(self.generate_tokens(text, **options))

    def generate_tokens(self, text: str | Sequence[str] = "", **options: Any) -> Tensor:
        """Codec tokens: [K, T] for one text, [texts, K, T] for a list."""
        texts, total = texts_of(text), self.frames(options.get("duration"))
        frames = self.generate_frames(texts, **options)
        tokens = torch.empty(len(texts), self.lm.codebooks, total, dtype=torch.long, device=self.device)
        with console.progress("Generating", total) as advance:
            for at, frame in enumerate(frames):
                tokens[..., at : at + 1] = frame
                advance(1)
        return tokens[0] if isinstance(text, str) else tokens

    def stream(self, text: str = "", *, chunk_duration: float = 1.0, **options: Any) -> Iterator[Chunk]:
        frames = (frame[0] for frame in self.generate_frames(one_text(text), **options))
        pieces = decode_stream(self.codec, frames, self.frames(chunk_duration, "chunk_duration"))
        return (Chunk(samples, tokens) for tokens, samples in pieces)

    def generate_frames(
        self,
        texts: Sequence[str],
        *,
        duration: float | None = None,
        labels: Mapping[str, str] | None = None,
        prompt_audio: str | os.PathLike[str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        guidance: float | None = None,
        seed: int | None = None,
        **unknown: Any,
    ) -> Iterator[Tensor]:
        """[texts, K, 1] tokens, frame by frame. Options left out take the run's values.

        With `prompt_audio` they carry on from that recording's end, and do not include it.
        """
        refuse_unknown(unknown, self.generate_frames)
        frames = self.frames(duration)
        sampling = self._sampling(temperature=temperature, top_k=top_k, top_p=top_p, guidance=guidance)
        known_labels = self._known_labels(labels or {})
        for one in dict.fromkeys(texts):
            self._note_unusable(one)
        prefix = None if prompt_audio is None else self.to_tokens(self._recording(prompt_audio, self.window))
        return self._slide([Prompt(one, known_labels) for one in texts], frames, sampling, seed, prefix)

    def demonstrate(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        return list(torch.cat(list(self._slide(prompts, self.frames(duration), self.sampling, seed, None)), 2))

    def _slide(
        self, prompts: Sequence[Prompt], frames: int, sampling: Sampling, seed: int | None, start: Tensor | None
    ) -> Iterator[Tensor]:
        """Past the trained window, each stretch continues the second half of the last."""
        context, generator = self.context(prompts), self._generator(seed)
        nothing = torch.zeros(len(prompts), self.lm.codebooks, 0, dtype=torch.long, device=self.device)
        recent = deque([] if start is None else start.expand(len(prompts), -1, -1).split(1, 2), self.window // 2)
        while frames:
            prefix = torch.cat([nothing, *recent], 2)
            more = min(frames, self.window - len(recent))
            for frame in next_frames(self.lm, prefix, more, context, sampling, generator, fast=self.fast):
                recent.append(frame)
                yield frame
            frames -= more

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
