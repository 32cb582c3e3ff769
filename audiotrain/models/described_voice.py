"""Parler-TTS: a voice that is chosen by describing it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.corpus.clip import Clip
from audiotrain.data.described import described
from audiotrain.models.pace import SpeechProfile
from audiotrain.models.pieces import DurationCap, Script, TextChunk
from audiotrain.models.speech_takes import SpeechTake
from audiotrain.models.voice import TTSModel
from audiotrain.nn.conditioners.conditioner import Conditioner
from audiotrain.nn.conditioners.described import DESCRIPTION, DescribedConditioner
from audiotrain.nn.conditioners.prompts import Prompt
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.parler_lm import ParlerLanguageModel
from audiotrain.nn.sampling import Sampling
from audiotrain.text.lexicon import LexiconSource, merge_lexicons, read_lexicon
from audiotrain.text.transcripts import as_prose
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, listing, suggest

# "Very clear audio" is the phrase under which Parler-TTS learnt its cleanest recordings.
PLAIN_DESCRIPTION = "A speaker talks at a moderate pace, close to the microphone, with very clear audio."
LATEST_END = 3  # Of the usual length. A description may ask for slow speech.


class ParlerTTS(TTSModel):
    """`generate` also takes `description`. Without one, a `speaker` stands for the one that they were trained with."""

    task = "parler"
    conditioner_class = DescribedConditioner
    lm_class = ParlerLanguageModel
    conditioner: DescribedConditioner

    def __init__(
        self,
        codec: Codec,
        conditioner: Conditioner,
        lm: LanguageModel,
        window: int,
        sampling: Sampling,
        speaking: SpeechProfile,
        descriptions: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(codec, conditioner, lm, window, sampling, speaking)
        self.descriptions = dict(descriptions or {})  # By speaker.
        self.default_caption = PLAIN_DESCRIPTION

    @property
    def speakers(self) -> list[str]:
        return list(self.descriptions)

    def symbols(
        self, texts: Sequence[str], cache: Path | None = None, lexicon: LexiconSource | None = None
    ) -> Sequence[str]:
        return as_prose(texts, self.speaking.language, merge_lexicons(self.speaking.lexicon, read_lexicon(lexicon)))

    def generate_pieces(
        self,
        texts: Sequence[str],
        *,
        description: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Script:
        """As `TTSModel.generate_pieces`. A text's later pieces carry on from its first, so that the voice stays."""
        if options.get("guidance") not in (None, 1):
            raise UserError("Parler-TTS never learnt to speak without its text, so it takes no guidance. Leave it out.")
        if description is not None:
            labels = {**(labels or {}), DESCRIPTION: description}
        return super().generate_pieces(texts, labels=labels, **options)

    def prompt_for(self, prompt: Prompt, clip: Clip, offset: float = 0.0) -> Prompt:
        return described(prompt, clip, self.descriptions, self.default_caption)

    def sample_previews(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        default = {DESCRIPTION: self.default_caption}
        with_descriptions = [replace(prompt, labels={**default, **prompt.labels}) for prompt in prompts]
        return super().sample_previews(with_descriptions, duration, seed)

    @classmethod
    def option_names(cls) -> list[str]:
        return [*TTSModel.option_names(), DESCRIPTION]

    def description_entries(self) -> dict[str, Any]:
        return super().description_entries() | {"descriptions": self.descriptions}

    @classmethod
    def arguments_from(cls, description: Mapping[str, Any]) -> dict[str, Any] | None:
        arguments = super().arguments_from(description)
        if arguments is None or "descriptions" not in description:
            return None
        return arguments | {"descriptions": description["descriptions"]}

    def _check_speed(self, speed: float) -> None:
        if speed != 1:
            raise UserError('Parler-TTS takes its pace from the description. Put "speaks slowly" or "fast" in that.')

    def _unseen(self, scripts: Sequence[str]) -> list[str]:
        return self.tokenizer.unseen(" ".join(scripts))

    def _known_labels(self, labels: Mapping[str, str]) -> dict[str, str]:
        super()._known_labels({name: value for name, value in labels.items() if name not in ("speaker", DESCRIPTION)})
        speaker = labels.get("speaker")
        if DESCRIPTION in labels and not labels[DESCRIPTION].strip():
            raise UserError("The description is empty. Say how the voice sounds, or leave it out.")
        if speaker is None:
            return dict(labels)
        if speaker not in self.descriptions:
            known = f"It was tuned on: {listing(self.speakers)}. " if self.speakers else ""
            raise UserError(
                f"This model has no speaker {speaker}.{suggest(speaker, self.speakers)} {known}"
                f"For one of Parler-TTS's own, use their name in --description, as in \"Jon's voice is calm.\""
            )
        return {DESCRIPTION: self.descriptions[speaker], **labels}

    def _choose_voice(self, labels: dict[str, str], has_recording: bool) -> dict[str, str]:
        if DESCRIPTION in labels:
            return labels
        speaker = self._default_speaker()
        if speaker:
            return self._known_labels(speaker)
        console.warn_once(f"there is no description, so it speaks as {self.default_caption!r}")
        return {DESCRIPTION: self.default_caption}

    def _speak(
        self, plan: list[TextChunk], prefix: Tensor, sampling: Sampling, generator: torch.Generator, cap: DurationCap
    ) -> Iterator[tuple[int, Tensor]]:
        by_text = [list(pieces) for _, pieces in groupby(plan, lambda piece: piece.text_index)]
        if prefix.shape[1] or len(by_text) == len(plan):
            yield from super()._speak(plan, prefix, sampling, generator, cap)
            return
        for first, *later in by_text:
            for text_index, tokens in list(super()._speak([first], prefix, sampling, generator, cap)):
                yield text_index, tokens
                following = [_after(first, tokens.shape[1], piece) for piece in later]
                yield from super()._speak(following, tokens, sampling, generator, cap)

    def _end_piece(self, take: SpeechTake, tokens: Tensor) -> np.ndarray:
        script = take.script
        if not script.prefix.shape[1]:
            first, *later = script.plan
            script.plan = [first, *(_after(first, tokens.shape[1], piece) for piece in later)]
            script.prefix = tokens
            take.batch_key = object()
        return super()._end_piece(take, tokens)

    def _max_frames(self, planned: int) -> int:
        return min(round(LATEST_END * planned + self.codec.frame_rate), self.window)


def _after(first: TextChunk, first_frames: int, piece: TextChunk) -> TextChunk:
    text = f"{first.prompt.text} {piece.prompt.text}"
    return piece._replace(prompt=replace(piece.prompt, text=text, frames=first_frames + piece.prompt.frames))
