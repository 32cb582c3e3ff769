"""Generating music that follows a tune."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import soxr
from torch import Tensor

from audiotrain import audio
from audiotrain.codec import chroma
from audiotrain.corpus.audio_info import Levels
from audiotrain.corpus.clip import Clip
from audiotrain.data.melodies import chroma_of_clip
from audiotrain.models.composer import MusicModel
from audiotrain.nn.conditioners.fuser import Place
from audiotrain.nn.conditioners.melody import MelodyConditioner, MelodyPrompt
from audiotrain.nn.conditioners.prompts import Prompt
from audiotrain.nn.context import Context
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath

SILENT_PEAK = 1e-4


class MelodyModel(MusicModel):
    """`generate` also takes `melody`, the path of a recording. The music is as long as that, unless told otherwise."""

    conditioner_class = MelodyConditioner
    conditioner: MelodyConditioner

    @classmethod
    def option_names(cls) -> list[str]:
        return [*MusicModel.option_names(), "melody"]

    @classmethod
    def arguments_from(cls, description: Mapping[str, Any]) -> dict[str, Any] | None:
        return {} if "steps_per_frame" in description.get("conditioner", {}) else None

    def context(self, prompts: Sequence[Prompt]) -> Context:
        """Never None: in a prefix, the null condition too has states."""
        return self._encode_prompts(prompts)

    @classmethod
    def around(cls, base: MusicModel, place: Place) -> Self:
        """With the parts of a model that follows no tune."""
        steps_per_frame = chroma.STEPS_PER_SECOND / base.codec.frame_rate
        conditioner = MelodyConditioner.extending(base.conditioner, place, 1, steps_per_frame)
        model = cls(base.codec, conditioner, base.lm, base.window, base.sampling)
        model.origin = base.origin
        model.sources = base.sources
        model.default_caption = base.default_caption
        model.set_window(base.window)
        return model

    def set_window(self, frames: int) -> None:
        """The tune must cover the window. A prefix never shrinks, since that would move every frame."""
        super().set_window(frames)
        self.conditioner.steps = max(self.conditioner.steps, chroma.steps_in(frames / self.codec.frame_rate))

    def prompt_for(self, prompt: Prompt, clip: Clip, offset: float = 0.0) -> Prompt:
        seconds = self.conditioner.steps / chroma.STEPS_PER_SECOND
        return MelodyPrompt.of(prompt, chroma_of_clip(clip, start=offset, seconds=seconds))

    def tune_in(self, samples: np.ndarray) -> np.ndarray:
        """The chroma of audio at `sample_rate`."""
        return chroma.chroma_of([soxr.resample(audio.mixed_down(samples), self.sample_rate, chroma.RATE)])

    def _prompts(
        self, texts: Sequence[str], labels: dict[str, str], *, melody: StrPath | None = None, **unknown: Any
    ) -> list[Prompt]:
        prompts = super()._prompts(texts, labels, **unknown)
        if melody is None:
            return prompts
        tune, seconds = _read_tune(melody)
        return [MelodyPrompt.of(replace(prompt, frames=self.frames(seconds)), tune) for prompt in prompts]

    def _usual_length(self, prompts: Sequence[Prompt]) -> int:
        return prompts[0].frames if isinstance(prompts[0], MelodyPrompt) else self.window

    def _held_frames(self, prompts: Sequence[Prompt]) -> int:
        """A tune says when each note ends."""
        return 0 if isinstance(prompts[0], MelodyPrompt) else super()._held_frames(prompts)

    def _contexts(self, prompts: Sequence[Prompt], recording: Tensor | None) -> Callable[[int], Context | None]:
        lead_in = np.zeros(0, np.uint8) if recording is None else self.tune_in(self.to_audio(recording))

        def from_step(prompt: Prompt, first: int) -> Prompt:
            if not isinstance(prompt, MelodyPrompt) or not prompt.melody:
                return prompt
            steps = range(first, first + self.conditioner.steps)
            tune = prompt.melody
            melody = [lead_in[max(step, -len(lead_in))] if step < 0 else tune[step % len(tune)] for step in steps]
            return MelodyPrompt.of(prompt, melody)

        def context_from(first_frame: int) -> Context:
            first_step = round(first_frame * self.conditioner.steps_per_frame)
            return self.context([from_step(prompt, first_step) for prompt in prompts])

        return context_from


def _read_tune(melody: StrPath) -> tuple[np.ndarray, float]:
    """A recording's chroma, and its length in seconds."""
    if not isinstance(melody, str | os.PathLike):
        raise UserError("melody must be the path of a file. audiotrain.audio.write saves samples as one.")
    path = Path(melody).expanduser()
    try:
        levels, rate = _levels_of(path)
    except audio.AudioError as error:
        advice = "Give the melody as a recording, such as a WAV or an MP3. MIDI must be played into one first."
        raise UserError(f"Cannot read {melody}: {error.cause}. {advice}") from error
    if not levels.frames or (levels.swing < SILENT_PEAK and levels.channel_to_read_alone() is None):
        raise UserError(f"{melody} is silent, so it has no tune to follow. Give a recording of one.")
    seconds = levels.frames / rate
    if seconds < 1 / chroma.STEPS_PER_SECOND:
        raise UserError(f"{melody} lasts {seconds:.2f} s, which is less than one note. Give a longer recording.")
    blocks = audio.stream(path, chroma.RATE, channel=levels.channel_to_read_alone())
    return chroma.chroma_of(blocks), seconds


def _levels_of(path: Path) -> tuple[Levels, int]:
    """With its sample rate."""
    with audio.decode(path) as source:
        levels = Levels(source.rate, source.channels)
        for block in source.blocks:
            levels.add(block)
    return levels, source.rate
