"""A voice that decides when each phone is spoken before it makes a sound, so that it cannot skip or repeat a word."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.vocoder import Vocoder
from audiotrain.models import phrasing
from audiotrain.models.pieces import NothingToSay, Script, TextChunk, VoicePrompt
from audiotrain.models.speech_takes import SpeechTake
from audiotrain.models.takes import Round, Take
from audiotrain.models.voice import TTSModel
from audiotrain.nn.code_lm import CodeLanguageModel
from audiotrain.nn.conditioners.aligned import AlignedConditioner
from audiotrain.nn.conditioners.prompts import Conditions, Prompt, Prosody, on_device
from audiotrain.nn.context import Context
from audiotrain.nn.decoding import next_frames
from audiotrain.nn.sampling import Generators, Sampling
from audiotrain.text.phones import GAP, phone_symbols, phones_of
from audiotrain.text.transcripts import BREAKS, split_text
from audiotrain.utils.errors import UserError

MAX_SYMBOLS = 400  # Of one piece. A longer sentence is cut at its clauses.
PIECE_SECONDS = 30  # About what that many take to say.
MAX_SEMITONES = 12
FRAMES_AT_ONCE = 40  # Before a listener may hear them.
CARRIED_SHARE = 0.25  # Of the window: the frames that each stretch of a sentence carries on from.


@dataclass(frozen=True)
class TimedPrompt(Prompt):
    speed: float = 1.0


class AlignedTTSModel(TTSModel):
    task = "voice"
    conditioner_class = AlignedConditioner
    lm_class = CodeLanguageModel
    conditioner: AlignedConditioner

    @property
    def longest_piece(self) -> int:
        return self.frames(PIECE_SECONDS)

    def generate_pieces(self, texts: Sequence[str], *, pitch: float = 0.0, **options: Any) -> Script:
        """As `TTSModel.generate_pieces`, with a piece for each sentence. `pitch` shifts the voice by semitones."""
        if not isinstance(pitch, Real) or not -MAX_SEMITONES <= pitch <= MAX_SEMITONES:
            raise UserError(
                f"pitch must be a number from -{MAX_SEMITONES} to {MAX_SEMITONES} semitones, not {pitch!r}."
            )
        script = super().generate_pieces([phrasing.with_full_stops(text) for text in texts], **options)
        if not pitch:
            return script
        codec = self.codec
        if not isinstance(codec, Vocoder):
            raise UserError(f"pitch needs codec=vocoder, and this voice has {codec.kind}. Leave it out.")
        return replace(script, retouch=partial(codec.shift_pitch, semitones=pitch))

    def perform(self, takes: Sequence[Take]) -> Round:
        """One sentence of each. A take's first is heard before it is whole."""
        rows = cast(Sequence[SpeechTake], takes)
        prompts = [row.piece.prompt for row in rows]
        generators = [row.generator() for row in rows]
        unfinished = dict(enumerate(rows))
        for tokens, lengths in self._stretches(prompts, self._no_tokens(), rows[0].script.sampling, generators):
            for row, take in list(unfinished.items()):
                so_far = tokens[row, :, : lengths[row]]
                if so_far.shape[1] == lengths[row]:
                    del unfinished[row]
                    yield take, take.rest_of_piece(self._at_speed(so_far, prompts[row]))
                elif not take.pieces_done:
                    yield take, take.so_far(self._at_speed(so_far, prompts[row]))
                else:
                    yield take, np.zeros(0, np.float32)

    def sample_previews(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        shortened = [replace(prompt, text=split_text(prompt.text, MAX_SYMBOLS)[0]) for prompt in prompts]
        return self._decode(shortened, self._no_tokens(), self.sampling, self._generator(seed))

    def alignment(self, prompt: Prompt, tokens: Tensor) -> Tensor:
        """[S, T]: 1 where a frame of [K, T] tokens lies in a phone."""
        prosody = self.prosody([prompt])
        elapsed = torch.arange(tokens.shape[1], device=self.device) + 0.5 - prosody.starts.T
        return ((elapsed >= 0) & (elapsed < prosody.durations.T)).float()

    @torch.no_grad()
    def prosody(self, prompts: Sequence[Prompt]) -> Prosody:
        """When and how high each phone of these prompts will be spoken."""
        _, predicted = self.conditioner(self._conditions(prompts))
        durations = torch.zeros_like(predicted.log_durations)
        semitones = torch.zeros_like(predicted.semitones)
        for row, prompt in enumerate(prompts):
            phones = [phone for phone in phones_of(prompt.text) if phone.symbol != GAP]
            seconds = predicted.log_durations[row, : len(phones)].exp() / self.codec.frame_rate
            seconds = phrasing.with_pauses(phones, seconds)
            durations[row, : len(phones)] = seconds * self.codec.frame_rate / _speed_of(prompt)
            semitones[row, : len(phones)] = phrasing.with_questions(
                phones, seconds, predicted.semitones[row, : len(phones)]
            )
        return Prosody(durations.cumsum(1) - durations, durations, semitones)

    @torch.no_grad()
    def context(self, prompts: Sequence[Prompt]) -> Context:
        return self._context(prompts, self.prosody(prompts))

    @classmethod
    def option_names(cls) -> list[str]:
        return [*TTSModel.option_names(), "pitch"]

    @classmethod
    def arguments_from(cls, description: Mapping[str, Any]) -> dict[str, Any] | None:
        text_encoder = description["text_encoder"] or {}
        return super().arguments_from(description) if text_encoder.get("kind") == "phones" else None

    # From a request to a plan.

    def _check_speed(self, speed: float) -> None:
        if not isinstance(speed, Real) or not 0.25 <= speed <= 4:
            raise UserError(f"speed must be a number from 0.25 to 4, not {speed!r}.")

    def _read_voice_prompt(self, path: Any, text: str | None, lexicon: Any = None) -> VoicePrompt:
        if path is not None or text is not None:
            raise UserError(
                "A tts/voice model speaks only in the voices that it was trained on, and takes no recording. "
                "To add one, fine-tune with init_from on a few minutes of it."
            )
        return super()._read_voice_prompt(None, None)

    def _plan(
        self, scripts: list[str], labels: dict[str, str], speed: float, voice_prompt: VoicePrompt
    ) -> list[TextChunk]:
        plan = []
        for text_index, script in enumerate(scripts):
            sentences = BREAKS[0].split(script)
            pieces = [piece for sentence in sentences for piece in split_text(sentence, MAX_SYMBOLS)]
            spoken = [piece for piece in pieces if phone_symbols(piece)]
            if not spoken:
                raise NothingToSay(f"There is nothing to say in {script!r}. Give a text with at least one word.")
            plan += [TextChunk(text_index, TimedPrompt(piece, labels, speed=speed)) for piece in spoken]
        return plan

    # From a plan to tokens.

    def _batches(self, plan: list[TextChunk]) -> Iterator[list[TextChunk]]:
        """The first sentence is made alone, so that a stream starts as soon as it can."""
        yield plan[:1]
        yield from super()._batches(plan[1:])

    def _decode(self, prompts: list[Prompt], prefix: Tensor, sampling: Sampling, generator: Generators) -> list[Tensor]:
        tokens, lengths = deque(self._stretches(prompts, prefix, sampling, generator), maxlen=1).pop()
        rows = zip(tokens, lengths, prompts, strict=True)
        return [self._at_speed(row[:, :length], prompt) for row, length, prompt in rows]

    def _at_speed(self, tokens: Tensor, prompt: Prompt) -> Tensor:
        if _speed_of(prompt) == 1 or not isinstance(self.codec, Vocoder):
            return tokens
        return self.codec.change_speed(tokens, _speed_of(prompt))

    @torch.no_grad()
    def _stretches(
        self, prompts: list[Prompt], prefix: Tensor, sampling: Sampling, generator: Generators
    ) -> Iterator[tuple[Tensor, list[int]]]:
        """The [B, K, T] tokens so far, and how many frames each row will have, before `_at_speed`.

        Training saw only a window at once, so each stretch carries on from the end of the one before.
        """
        if isinstance(self.codec, Vocoder):
            # Given phones far shorter or longer than any in training, the model would blur them.
            prompts = [Prompt(prompt.text, prompt.labels) for prompt in prompts]
        prosody = self.prosody(prompts)
        context = self._context(prompts, prosody)
        assert context.bias is not None
        lengths = _lengths(prosody)
        carried = int(CARRIED_SHARE * self.window)

        tokens = prefix.expand(len(prompts), -1, -1)
        while tokens.shape[2] < max(lengths):
            start = max(tokens.shape[2] - carried, 0)
            frames = min(start + self.window, max(lengths)) - tokens.shape[2]
            stretch = context._replace(bias=context.bias[:, start:])
            made = next_frames(self.lm, tokens[..., start:], frames, stretch, sampling, generator, fast=self.fast)
            for _ in range(0, frames, FRAMES_AT_ONCE):
                tokens = torch.cat([tokens, *islice(made, FRAMES_AT_ONCE)], 2)
                yield tokens, lengths

    def _conditions(self, prompts: Sequence[Prompt]) -> Conditions:
        return on_device(self.conditioner.encode_prompts(prompts), self.device)

    def _context(self, prompts: Sequence[Prompt], prosody: Prosody) -> Context:
        context, _ = self.conditioner(self._conditions(prompts), prosody, max(_lengths(prosody)))
        return context._replace(bias=context.bias.to(self.lm.embedding.weight.dtype))


def _speed_of(prompt: Prompt) -> float:
    return prompt.speed if isinstance(prompt, TimedPrompt) else 1.0


def _lengths(prosody: Prosody) -> list[int]:
    """Each row's, in frames."""
    return [math.ceil(frames) for frames in prosody.durations.sum(1).tolist()]
