"""Speaking: text of any length, in a chosen voice and at a chosen speed."""

import itertools
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from audiotrain import console
from audiotrain.bundle.base import Bundle, Chunk, one_text, refuse_unknown, texts_of
from audiotrain.bundle.pace import ANYONE, Speaking
from audiotrain.codec.base import Codec
from audiotrain.errors import UserError, listing
from audiotrain.generation.decoding import Sampling, continue_tokens
from audiotrain.model.conditioner import Conditioner, Prompt
from audiotrain.model.delay import delay, inputs_for
from audiotrain.model.lm import LanguageModel
from audiotrain.model.text_encoders import TranscriptEncoder
from audiotrain.model.transformer import CrossAttention
from audiotrain.text.tokenizers import CharacterTokenizer
from audiotrain.text.transcripts import split_text, to_symbols

PIECES_AT_ONCE = 16
PAUSE_SECONDS = 0.15  # Between the pieces of a long text.
EARLIEST_END = 0.8  # Of the planned length.


class Voice(Bundle):
    task = "speech"

    def __init__(
        self,
        codec: Codec,
        conditioner: Conditioner,
        lm: LanguageModel,
        window: int,
        sampling: Sampling,
        speaking: Speaking,
    ) -> None:
        super().__init__(codec, conditioner, lm, window, sampling)
        self.speaking = speaking

    @property
    def speakers(self) -> list[str]:
        return self.labels.get("speaker", [])

    @property
    def tokenizer(self) -> CharacterTokenizer:
        assert isinstance(self.conditioner.text, TranscriptEncoder)
        return self.conditioner.text.tokenizer

    def symbols(self, texts: Sequence[str], cache: Path | None = None) -> list[str]:
        """Texts as the model reads them."""
        return to_symbols(texts, self.speaking.language, self.speaking.phonemes, cache)

    def generate(self, text: str | Sequence[str] = "", **options: Any) -> np.ndarray | list[np.ndarray]:
        """Mono float32 speech at `sample_rate`: [samples] for one text, and a list of those for a list.

        Takes the options of `generate_pieces`.
        """
        clips = [np.concatenate([c.samples for c in self._chunks(own)]) for own in self._by_text(text, options)]
        return clips[0] if isinstance(text, str) else clips

    def generate_tokens(self, text: str | Sequence[str], **options: Any) -> Tensor | list[Tensor]:
        """Codec tokens, [K, T], for one text or for each of a list."""
        tokens = [torch.cat(own, 1) for own in self._by_text(text, options)]
        return tokens[0] if isinstance(text, str) else tokens

    def stream(self, text: str = "", **options: Any) -> Iterator[Chunk]:
        return self._chunks(tokens for _, tokens in self.generate_pieces(one_text(text), **options))

    def generate_pieces(
        self,
        texts: Sequence[str],
        *,
        speaker: str | None = None,
        speed: float = 1.0,
        prompt_audio: str | os.PathLike[str] | None = None,
        prompt_text: str | None = None,
        duration: float | None = None,
        labels: Mapping[str, str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        guidance: float | None = None,
        seed: int | None = None,
        **unknown: Any,
    ) -> Iterator[tuple[int, Tensor]]:
        """The tokens of each piece that a text is spoken in, with the text's index. `duration` caps each text's length.

        With a prompt, every piece carries on from that recording, whose own audio is left out of the result.
        """
        refuse_unknown(unknown, self.generate_pieces)
        if not 0.25 <= speed <= 4:
            raise UserError(f"speed must be from 0.25 to 4, not {speed}.")
        if not 0.8 <= speed <= 1.25:
            console.note(f"at speed {speed:g} the model may drop or repeat words. It does best from 0.85 to 1.15.")
        spoken = self._sayable(texts)
        sampling = self._sampling(temperature=temperature, top_k=top_k, top_p=top_p, guidance=guidance)
        budget = sys.maxsize if duration is None else self.frames(duration)
        prefix, lead = self._prefix(prompt_audio, prompt_text)
        known = self._known_labels({**(labels or {}), **({} if speaker is None else {"speaker": speaker})})
        if "speaker" not in known and not lead and (commonest := next(iter(self.speaking.paces))) in self.speakers:
            known["speaker"] = commonest
            if others := [name for name in self.speakers if name != commonest]:
                console.note(f"no speaker was chosen, so {commonest} speaks. Others: {listing(others)}.")
        most = max(self.speaking.longest - len(lead), self.speaking.longest // 2, 1)
        if lead:  # The recording sets the pace.
            speed *= self._usual_frames(Prompt(lead[:-1], known)) / prefix.shape[1]
        plan = []
        for index, symbols in enumerate(spoken):
            for piece in split_text(symbols, most):
                usual = self._usual_frames(Prompt(piece, known))
                plan.append((index, Prompt(lead + piece, known, prefix.shape[1] + math.ceil(usual / speed))))
        return self._follow(plan, prefix, sampling, self._generator(seed), budget)

    def _follow(
        self, plan: list[tuple[int, Prompt]], prefix: Tensor, sampling: Sampling, rng: torch.Generator, budget: int
    ) -> Iterator[tuple[int, Tensor]]:
        spent: Counter[int] = Counter()
        cut, pause = set(), math.ceil(PAUSE_SECONDS * self.codec.frame_rate)
        with console.progress("Speaking", len(plan)) as advance:
            for start in range(0, len(plan), PIECES_AT_ONCE):
                some = plan[start : start + PIECES_AT_ONCE]
                made = self._say([prompt for _, prompt in some], prefix, sampling, rng)
                advance(len(some))
                for (index, prompt), tokens in zip(some, made, strict=True):
                    if self.lm.end_token and tokens.shape[1] == self._cap(prompt, prefix):
                        seconds = tokens.shape[1] / self.codec.frame_rate
                        console.note(
                            f"{prompt.text[-60:]!r} reached its length cap of {seconds:.1f} s without ending. "
                            "Try another seed."
                        )
                    left = budget - spent[index]
                    spent[index] += tokens.shape[1] + pause
                    if left < tokens.shape[1] and index not in cut:
                        cut.add(index)
                        console.note("the speech reached the length cap that duration sets, so its end is cut off.")
                    if left > 0:
                        yield index, tokens[:, :left]

    def _by_text(self, text: str | Sequence[str], options: dict[str, Any]) -> list[list[Tensor]]:
        pieces = self.generate_pieces(texts_of(text), **options)
        return [[tokens for _, tokens in own] for _, own in itertools.groupby(pieces, lambda piece: piece[0])]

    def _chunks(self, pieces: Iterable[Tensor]) -> Iterator[Chunk]:
        for number, tokens in enumerate(pieces):
            pause = round(PAUSE_SECONDS * self.sample_rate) if number else 0
            yield Chunk(np.pad(self.to_audio(tokens), (pause, 0)), tokens)

    def demonstrate(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        timed = [replace(prompt, frames=math.ceil(self._usual_frames(prompt))) for prompt in prompts]
        return self._say(timed, self._prefix(None, None)[0], self.sampling, self._generator(seed))

    @torch.no_grad()
    def alignment(self, prompt: Prompt, tokens: Tensor) -> Tensor:
        """[S, T]: how each frame of [K, T] tokens attends to the text, in the head that does so most sharply."""
        maps: list[Tensor] = []
        layers = [layer for layer in self.lm.modules() if isinstance(layer, CrossAttention)]
        hooks = [
            layer.register_forward_pre_hook(lambda one, args: maps.append(one.weights(*args)[0])) for layer in layers
        ]
        try:
            inputs = inputs_for(delay(tokens[None], self.lm.filler), self.lm.filler)[..., : tokens.shape[1]]
            self.lm(inputs, self.context([replace(prompt, frames=math.ceil(self._usual_frames(prompt)))]))
        finally:
            for hook in hooks:
                hook.remove()
        heads = torch.cat(maps)
        # Sharp along both axes: a head that stares at one symbol throughout is not an alignment.
        return heads[(heads.amax(2).mean(1) * heads.amax(1).mean(1)).argmax()].T

    def _say(self, prompts: list[Prompt], prefix: Tensor, sampling: Sampling, rng: torch.Generator) -> list[Tensor]:
        caps = [self._cap(prompt, prefix) for prompt in prompts]
        # With progress positions, an end long before the plan's has always left words out.
        share = EARLIEST_END if self.lm.config.progress else 0
        fewest = torch.tensor([share * (prompt.frames - prefix.shape[1]) for prompt in prompts], device=self.device)
        starts, context = prefix.expand(len(prompts), -1, -1), self.context(prompts)
        rows = continue_tokens(self.lm, starts, max(caps), context, sampling, rng, fewest=fewest, fast=self.fast)
        return [row[:, row[0] != self.lm.filler][:, :cap] for row, cap in zip(rows, caps, strict=True)]

    def _cap(self, prompt: Prompt, prefix: Tensor) -> int:
        """The most frames that a piece may take. Without an end token, it takes exactly those planned."""
        planned = prompt.frames - prefix.shape[1]
        return round(1.5 * planned + self.codec.frame_rate) if self.lm.end_token else planned

    def _usual_frames(self, prompt: Prompt) -> float:
        return self.speaking.seconds(prompt.text, prompt.labels.get("speaker", ANYONE)) * self.codec.frame_rate

    def _sayable(self, texts: Sequence[str]) -> list[str]:
        for text in texts:
            if not any(map(str.isalnum, text)):
                raise UserError(f"There is nothing to say in {text!r}. Give a text with at least one word.")
        spoken = self.symbols(texts)
        if unseen := self.tokenizer.unseen("".join(spoken)):
            console.note(f"the model never saw these symbols, and may stumble on them: {listing(map(repr, unseen))}.")
        return spoken

    def _prefix(self, path: str | os.PathLike[str] | None, text: str | None) -> tuple[Tensor, str]:
        """A prompt recording's tokens, [K, P], and its symbols; or nothing of either."""
        if path is None and text is None:
            return torch.zeros(self.lm.codebooks, 0, dtype=torch.long, device=self.device), ""
        if path is None or text is None:
            raise UserError("A prompt needs both its recording and its words: --prompt-audio and --prompt-text.")
        samples = self._recording(path, self.window)
        if len(samples) == self.window * self.codec.hop:
            limit = self.window / self.codec.frame_rate
            raise UserError(f"{path} is over the {limit:g} s that the model can hold. Give a few seconds.")
        return self.to_tokens(samples), self._sayable([text])[0] + " "
