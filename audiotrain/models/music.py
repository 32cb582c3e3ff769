"""The text-to-music family. It trains on crops of any part of a clip, and generates for as long as is asked."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from audiotrain import audio
from audiotrain.codec.base import Codec
from audiotrain.codec.streaming import ChunkDecoder, decode_stream
from audiotrain.corpus.clip import CAPTION_TAGS, Clip
from audiotrain.corpus.clip_table import count_captioned, disk_cached, disk_cached_texts, texts_of
from audiotrain.data.review import long_captions
from audiotrain.models.base import AudioLM, Chunk, GivenConditions
from audiotrain.models.takes import Round, Take, as_texts, one_text, options_of, refuse_unknown
from audiotrain.nn.conditioners import Conditioner, Prompt
from audiotrain.nn.decoding import Sampling, next_frames
from audiotrain.nn.lm import LanguageModel
from audiotrain.text.captions import caption
from audiotrain.utils import console, registry
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.console import count
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import StrPath

if TYPE_CHECKING:
    from audiotrain.config.settings import Settings

DEFAULT_CAPTION = "my music"
CAPTIONS_TOKENIZED = 2000  # At the start of training, to count those that are cut.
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

    family = "music"
    configured_as = "music"
    solvers = "solver=musicgen or solver=musicgen/mini"
    makes = "music"
    default_label = "artist"
    finetuning_adds_labels = False  # transformers' MusicGen has no learned labels, so the result could not be exported.

    # Building, adapting and reading text

    @classmethod
    def default_caption_for(cls, settings: Settings, clips: Sequence[Clip]) -> str:
        # MusicGen's melody models have no form without a text encoder.
        needs_text = settings.conditioners.melody.use and settings.conditioners.description.model == "t5"
        return _default_caption(settings, clips, otherwise=DEFAULT_CAPTION if needs_text else "")

    @classmethod
    def training_texts(cls, settings: Settings, clips: Sequence[Clip]) -> Sequence[str]:
        return _captions_of(clips, cls.default_caption_for(settings, clips))

    @classmethod
    def from_config(
        cls,
        settings: Settings,
        clips: Sequence[Clip],
        texts: Sequence[str],
        codec: Codec,
        conditioner: Conditioner,
        lm: LanguageModel,
    ) -> Self:
        model = cls(codec, conditioner, lm, window=1, sampling=Sampling())
        if conditioner.text is not None:
            model.default_caption = cls.default_caption_for(settings, clips)
        return model

    def fixed_settings(self) -> dict[str, Any]:
        return {"speech.phonemes": False, "speech.end_token": self.lm.end_token}

    def adapt_to_text(self, settings: Settings, clips: Sequence[Clip]) -> list[str]:
        if not self.conditioner.text_readers():
            has_captions = any(self.training_texts(settings, clips))
            return ["not used: the captions, because it has no text encoder"] if has_captions else []
        if settings.init_from:
            # Without a caption a clip would train only the null condition, which guidance steers away from.
            self.default_caption = _default_caption(settings, clips, self.default_caption or DEFAULT_CAPTION)
        return self._grow_vocabulary(self.texts_as_read(clips, cache_folder(settings.cache.path)))

    def texts_as_read(self, clips: Sequence[Clip], cache: Path) -> Sequence[str]:
        return _captions_of(clips, self.default_caption)

    def text_summary(self, clips: Sequence[Clip]) -> str | None:
        encoder = self.conditioner.text
        if encoder is None:
            return None
        kind = registry.display_name(registry.kind_of("text_encoder", encoder.built_class))
        encoder_name = getattr(encoder, "name", f"the {'built-in' if kind == 'builtin' else kind} text encoder")
        captioned = count_captioned(clips)
        if self.default_caption:
            default = f'the caption "{self.default_caption}" (datasource.default_caption)'
            if not captioned:
                return f"{default} on every clip, through {encoder_name}"
            encoder_name += f"; {default} on the rest"

        sources = ["captions"] if any(texts_of(clips)) else []
        tags = _caption_tags_in(clips)
        if tags:
            sources.append(f"tags ({', '.join(tags)})")
        kinds = " and ".join(sources) or "captions"
        line = f"{kinds} on {captioned:,} of {count(len(clips), 'clip')}, through {encoder_name}"

        limit = encoder.max_tokens or math.inf
        cut = sum(len(encoder.tokenizer.encode(text)) > limit for text in _longest_captions(clips))
        at_least = "at least " if cut == CAPTIONS_TOKENIZED else ""
        return f"{line}; {at_least}{count(cut, 'caption')} cut at {limit} tokens" if cut else line

    # Generating

    def generate(self, text: str | Sequence[str] = "", **options: Any) -> np.ndarray:
        """Float32 audio at `sample_rate`: [samples] for one text, [B, samples] for a list.

        A stereo model gives [2, samples] and [B, 2, samples]. Takes the options of `generate_frames`.
        """
        return self.to_audio(self.generate_tokens(text, **options))

    def generate_tokens(self, text: str | Sequence[str] = "", **options: Any) -> Tensor:
        """Codec tokens: [K, T] for one text, [B, K, T] for a list."""
        texts = as_texts(text)
        frames = self.generate_frames(texts, **options)
        tokens = torch.empty(len(texts), self.lm.codebooks, frames.total, dtype=torch.long, device=self.device)
        with console.progress("Generating", frames.total) as advance:
            for position, frame in enumerate(frames):
                tokens[..., position : position + 1] = frame
                advance(1)
        return tokens[0] if isinstance(text, str) else tokens

    def generate_blocks(self, texts: Sequence[str], **options: Any) -> list[Iterable[np.ndarray]]:
        # Tokens are small, and are decoded a block at a time.
        return [self.audio_blocks(tokens) for tokens in self.generate_tokens(texts, **options)]

    def generate_each(self, texts: Sequence[str], seeds: Sequence[int], **options: Any) -> list[Iterable[np.ndarray]]:
        return self.generate_blocks(texts, seed=list(seeds), **options)

    def stream(self, text: str = "", *, chunk_duration: float = CHUNK_SECONDS, **options: Any) -> Iterator[Chunk]:
        batches = self.generate_frames(one_text(text), **options)
        frames = (batch[0] for batch in batches)
        chunks = decode_stream(self.codec, frames, self.frames(chunk_duration, "chunk_duration"))
        return (Chunk(samples, tokens) for tokens, samples in chunks)

    def take(self, text: str, *, seed: int | None = None, **options: Any) -> MusicTake:
        seed = self._generator(seed).initial_seed()
        alone = self.generate_frames(one_text(text), seed=seed, **options)
        # A file need not stay where it is, and tensors cannot be compared by their text. Such takes are not batched.
        is_alone = any(options.get(name) is not None for name in ("melody", "conditions", "prompt_audio"))
        key = object() if is_alone else repr(sorted(options.items()))
        return MusicTake(key, text=text, seed=seed, options=options, alone=alone)

    def perform(self, takes: Sequence[Take]) -> Round:
        """Generate all of the takes to their end."""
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
        conditions: Mapping[str, Any] | None = None,
        melody: StrPath | None = None,
        prompt_audio: StrPath | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        guidance: float | None = None,
        seed: int | list[int] | None = None,
        **unknown: Any,
    ) -> Frames:
        """[B, K, 1] tokens, frame by frame. Options that are left out take the run's values.

        - `conditions`: for each frame conditioner, a [frames, dim] tensor or the path of a recording to extract that
          from. The default duration is then the shortest of those. `melody=PATH` is `conditions={"melody": PATH}`.
        - `prompt_audio`: a recording whose end is continued. It is not part of the result.
        - `seed`: one for the batch, or a list with one for each text.
        """
        refuse_unknown(unknown, self.option_names())
        if melody is not None:
            if "melody" not in self.option_names():
                raise UserError("--melody needs a model from solver=musicgen/melody or conditioners.melody.use=true.")
            conditions = {**(conditions or {}), "melody": melody}
        known_labels = self._known_labels(labels or {})
        given = self._read_conditions(conditions)
        prompts = [
            Prompt(self._or_default_caption(text), known_labels | given.texts, features=given.features)
            for text in texts
        ]
        frames = self._frames_to_generate(duration, given)
        sampling = self._sampling(temperature=temperature, top_k=top_k, top_p=top_p, guidance=guidance)
        if isinstance(seed, list) and len(seed) != len(texts):
            raise UserError(f"There are {len(seed)} seeds for {len(texts)} texts. Give one seed, or one for each.")
        for text in dict.fromkeys(texts):
            self._warn_of_unused_text(text)

        recording = None
        if prompt_audio is not None:
            recording = self.to_tokens(self._end_of_recording(prompt_audio, self.window))
        return Frames(self._decode_in_windows(prompts, frames, sampling, seed, recording), frames)

    def sample_previews(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        frames = self._decode_in_windows(prompts, self.frames(duration), self.sampling, seed)
        tokens = torch.cat(list(frames), 2)
        return list(tokens)

    @classmethod
    def family_options(cls) -> list[str]:
        return options_of(cls.generate_frames)

    def option_names(self) -> list[str]:
        return [name for name in self.family_options() if name != "melody" or name in self.conditioner.sources]

    def _frames_to_generate(self, duration: float | None, given: GivenConditions) -> int:
        frames = min(given.frames.values(), default=self.window) if duration is None else self.frames(duration)
        for name, reader in self.feature_readers().items():
            available = given.frames.get(name, frames)
            if available < frames and not reader.repeats:
                raise UserError(
                    f"The condition {name} has {available} frames, and a duration of {duration:g} s needs {frames}, at "
                    f"{self.codec.frame_rate:g} a second. Give a longer condition or a shorter duration."
                )
        return frames

    def _decode_in_windows(
        self,
        prompts: Sequence[Prompt],
        frames: int,
        sampling: Sampling,
        seed: int | list[int] | None,
        recording: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """Past the trained window, each stretch continues the second half of the last. `recording` is [K, P]."""
        generator = [self._generator(one) for one in seed] if isinstance(seed, list) else self._generator(seed)
        rows = len(prompts)
        empty = self._no_tokens().expand(rows, -1, -1)
        recent_frames: deque[Tensor] = deque(maxlen=self.window // 2)
        if recording is not None:
            recent_frames.extend(recording.expand(rows, -1, -1).split(1, 2))

        readers = [reader for name, reader in self.feature_readers().items() if name in prompts[0].features]
        if not any(reader.sets_notes for reader in readers):
            sampling = replace(sampling, held_frames=round(HELD_SECONDS * self.codec.frame_rate))
        lead_in = self._lead_in(prompts, recording)
        has_features = any(prompt.features for prompt in prompts)
        context = None if has_features else self.context(prompts)

        remaining = frames
        while remaining:
            prefix = torch.cat([empty, *recent_frames], 2)
            stretch = min(remaining, self.window - len(recent_frames))
            if has_features:
                first = frames - remaining - len(recent_frames)
                context = self.context(self._windowed(prompts, first, self.window, lead_in))
            for frame in next_frames(self.lm, prefix, stretch, context, sampling, generator):
                recent_frames.append(frame)
                yield frame
            remaining -= stretch

    def _or_default_caption(self, text: str) -> str:
        if text.strip() or not self.default_caption:
            return text
        console.warn_once(f"there is no text, so it plays what it was trained on as {self.default_caption!r}.")
        return self.default_caption

    def _warn_of_unused_text(self, text: str) -> None:
        encoder = self.conditioner.text
        if encoder is None:
            if text.strip() and not self.conditioner.text_readers():
                console.warn("this model was trained without captions, so the text has no effect.")
            return
        unseen = encoder.tokenizer.unseen(text)
        if unseen:
            console.warn(f"these words are new to the model and will not steer it: {listing(unseen)}.")
        if encoder.max_tokens and len(encoder.tokenizer.encode(text)) > encoder.max_tokens:
            console.warn(f"only the first {encoder.max_tokens} tokens of the text are used.")


def _default_caption(settings: Settings, clips: Sequence[Clip], otherwise: str) -> str:
    given = settings.datasource.default_caption
    if given == "none" or count_captioned(clips) == len(clips):
        return ""
    return given or otherwise


@disk_cached_texts
def _captions_of(clips: Sequence[Clip], default: str) -> Iterator[str]:
    return (caption(clip.text_or(default), clip.tags) for clip in clips)


@disk_cached
def _caption_tags_in(clips: Sequence[Clip]) -> list[str]:
    present = {name for clip in clips for name in clip.tags}
    return [name for name in CAPTION_TAGS if name in present]


@disk_cached
def _longest_captions(clips: Sequence[Clip]) -> list[str]:
    return heapq.nlargest(CAPTIONS_TOKENIZED, (text for _, text in long_captions(clips)), key=len)
