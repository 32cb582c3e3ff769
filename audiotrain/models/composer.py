"""Generating music: as long as is asked for, from a caption and labels."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from audiotrain import audio
from audiotrain.codec.streaming import ChunkDecoder, decode_stream
from audiotrain.models.arguments import one_text, options_of, refuse_unknown, texts_of
from audiotrain.models.base import AudioLM, Chunk
from audiotrain.models.takes import Round, Take
from audiotrain.nn.conditioners.prompts import Prompt
from audiotrain.nn.context import Context
from audiotrain.nn.decoding import next_frames
from audiotrain.nn.sampling import Sampling
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import StrPath

CHUNK_SECONDS = 1.0
HELD_SECONDS = 0.5  # A held note flickers between a few tokens, so all that are this recent count as holding it.


class Frames(Iterator[Tensor]):
    """Frames as they are made, of which there will be `total`."""

    def __init__(self, frames: Iterator[Tensor], total: int) -> None:
        self._frames = frames
        self.total = total

    def __next__(self) -> Tensor:
        return next(self._frames)


@dataclass(eq=False, kw_only=True)
class MusicTake(Take):
    text: str
    seed: int
    options: dict[str, Any]
    alone: Frames  # Its frames, for when it is batched with no other.


class MusicModel(AudioLM):
    """A text-to-music model."""

    task = "music"
    makes = "music"

    def generate(self, text: str | Sequence[str] = "", **options: Any) -> np.ndarray:
        """Float32 audio at `sample_rate`: [samples] for one text, [B, samples] for a list.

        A stereo model gives [2, samples] and [B, 2, samples]. Takes the options of `generate_frames`.
        """
        return self.to_audio(self.generate_tokens(text, **options))

    def generate_tokens(self, text: str | Sequence[str] = "", **options: Any) -> Tensor:
        """Codec tokens: [K, T] for one text, [B, K, T] for a list."""
        texts = texts_of(text)
        frames = self.generate_frames(texts, **options)
        tokens = torch.empty(len(texts), self.lm.codebooks, frames.total, dtype=torch.long, device=self.device)
        with console.progress("Generating", frames.total) as advance:
            for position, frame in enumerate(frames):
                tokens[..., position : position + 1] = frame
                advance(1)
        return tokens[0] if isinstance(text, str) else tokens

    def generate_blocks(self, texts: Sequence[str], **options: Any) -> list[Iterable[np.ndarray]]:
        # Tokens are small, and become sound a piece at a time.
        return [self.audio_blocks(tokens) for tokens in self.generate_tokens(texts, **options)]

    def generate_each(self, texts: Sequence[str], seeds: Sequence[int], **options: Any) -> list[Iterable[np.ndarray]]:
        return self.generate_blocks(texts, seed=list(seeds), **options)

    def stream(self, text: str = "", *, chunk_duration: float = CHUNK_SECONDS, **options: Any) -> Iterator[Chunk]:
        batches = self.generate_frames(one_text(text), **options)
        frames = (batch[0] for batch in batches)
        pieces = decode_stream(self.codec, frames, self.frames(chunk_duration, "chunk_duration"))
        return (Chunk(samples, tokens) for tokens, samples in pieces)

    def take(self, text: str, *, seed: int | None = None, **options: Any) -> MusicTake:
        seed = self._generator(seed).initial_seed()
        alone = self.generate_frames(one_text(text), seed=seed, **options)
        reads_a_file = options.get("melody") or options.get("prompt_audio")  # Which need not stay there.
        key = object() if reads_a_file else repr(sorted(options.items()))
        return MusicTake(key, text=text, seed=seed, options=options, alone=alone)

    def perform(self, takes: Sequence[Take]) -> Round:
        """All of them, to their end."""
        rows = cast(Sequence[MusicTake], takes)
        frames = rows[0].alone
        if len(rows) > 1:
            frames = self.generate_frames(
                [row.text for row in rows], seed=[row.seed for row in rows], **rows[0].options
            )
        decoders = [ChunkDecoder(self.codec) for _ in rows]
        chunk_frames = self.frames(CHUNK_SECONDS)
        for number, frame in enumerate(frames, 1):
            for take, decoder, tokens in zip(rows, decoders, frame, strict=True):
                decoder.add(tokens)
                take.finished = number == frames.total
                ready = decoder.pending_frames if take.finished else decoder.whole_chunk(chunk_frames)
                yield take, decoder.take(ready)[1] if ready else audio.silence(0, self.channels)

    def generate_frames(
        self,
        texts: Sequence[str],
        *,
        duration: float | None = None,
        labels: Mapping[str, str] | None = None,
        prompt_audio: StrPath | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        guidance: float | None = None,
        seed: int | list[int] | None = None,
        **more: Any,
    ) -> Frames:
        """[B, K, 1] tokens, frame by frame. Options left out take the run's values.

        With `prompt_audio` they carry on from that recording's end, and do not include it. With a list of seeds, each
        text has its own.
        """
        prompts = self._prompts(texts, self._known_labels(labels or {}), **more)
        frames = self._usual_length(prompts) if duration is None else self.frames(duration)
        sampling = self._sampling(temperature=temperature, top_k=top_k, top_p=top_p, guidance=guidance)
        if isinstance(seed, list) and len(seed) != len(texts):
            raise UserError(f"There are {len(seed)} seeds for {len(texts)} texts. Give one seed, or one for each.")
        for text in dict.fromkeys(texts):
            self._note_unused_text(text)

        recording = None
        if prompt_audio is not None:
            recording = self.to_tokens(self._end_of_recording(prompt_audio, self.window))
        return Frames(self._decode_in_windows(prompts, frames, sampling, seed, recording), frames)

    def sample_previews(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        frames = self._decode_in_windows(prompts, self.frames(duration), self.sampling, seed)
        tokens = torch.cat(list(frames), 2)
        return list(tokens)

    @classmethod
    def option_names(cls) -> list[str]:
        return options_of(cls.generate_frames)

    def description_entries(self) -> dict[str, Any]:
        return {"speaking": None}  # Every description of format 1 has this key.

    def _prompts(self, texts: Sequence[str], labels: dict[str, str], **unknown: Any) -> list[Prompt]:
        refuse_unknown(unknown, MusicModel.generate_frames, self.option_names())
        return [Prompt(self._or_default_caption(text), labels) for text in texts]

    def _usual_length(self, prompts: Sequence[Prompt]) -> int:
        return self.window

    def _contexts(self, prompts: Sequence[Prompt], recording: Tensor | None) -> Callable[[int], Context | None]:
        """The context for a window by its first frame, which is negative within the recording."""
        context = self.context(prompts)
        return lambda first: context

    def _decode_in_windows(
        self,
        prompts: Sequence[Prompt],
        frames: int,
        sampling: Sampling,
        seed: int | list[int] | None,
        recording: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """Past the trained window, each stretch continues the second half of the last. `recording` is [K, P]."""
        context_from = self._contexts(prompts, recording)
        generator = [self._generator(one) for one in seed] if isinstance(seed, list) else self._generator(seed)
        rows = len(prompts)
        empty = self._no_tokens().expand(rows, -1, -1)
        recent_frames: deque[Tensor] = deque(maxlen=self.window // 2)
        if recording is not None:
            recent_frames.extend(recording.expand(rows, -1, -1).split(1, 2))

        options: dict[str, Any] = {"fast": self.fast, "held_frames": self._held_frames(prompts)}
        remaining = frames
        while remaining:
            prefix = torch.cat([empty, *recent_frames], 2)
            stretch = min(remaining, self.window - len(recent_frames))
            context = context_from(frames - remaining - len(recent_frames))
            for frame in next_frames(self.lm, prefix, stretch, context, sampling, generator, **options):
                recent_frames.append(frame)
                yield frame
            remaining -= stretch

    def _held_frames(self, prompts: Sequence[Prompt]) -> int:
        return round(HELD_SECONDS * self.codec.frame_rate)

    def _or_default_caption(self, text: str) -> str:
        if text.strip() or not self.default_caption:
            return text
        console.warn_once(f"there is no text, so it plays what it was trained on as {self.default_caption!r}.")
        return self.default_caption

    def _note_unused_text(self, text: str) -> None:
        encoder = self.conditioner.text
        if encoder is None:
            if text.strip():
                console.warn("this model was trained without captions, so the text has no effect.")
            return
        unseen = encoder.tokenizer.unseen(text)
        if unseen:
            console.warn(f"these words are new to the model and will not steer it: {listing(unseen)}.")
        if encoder.max_tokens and len(encoder.tokenizer.encode(text)) > encoder.max_tokens:
            console.warn(f"only the first {encoder.max_tokens} tokens of the text are used.")
