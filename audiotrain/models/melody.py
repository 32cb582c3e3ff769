"""Melody: the built-in frame conditioner, which reads chroma as MusicGen's melody models do."""

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import soxr
import torch
from pydantic import Field
from torch import Tensor, nn

from audiotrain import audio
from audiotrain.codec import chroma
from audiotrain.corpus.audio_info import Levels
from audiotrain.data.augment import Augmentation
from audiotrain.data.features import FeatureReader
from audiotrain.data.windows import Variant, check_unchanged
from audiotrain.nn.conditioners import Conditioner, FrameConditioner
from audiotrain.text.chords import Bar
from audiotrain.utils.cache_store import key_of
from audiotrain.utils.errors import UserError

METHOD = 1  # In cache keys. Raise it when `chroma_of` changes its output.
SILENT_PEAK = 1e-4
NOTES_PER_CHORD = 4
ONE_HOT = np.eye(chroma.PITCH_CLASSES, dtype=np.float32)


class ChromaReader(FeatureReader):
    """Reads a one-hot pitch class for every 128 ms, in constant memory. Of the augmentations, only speed applies."""

    cache_name = "chroma"
    repeats = True
    sets_notes = True
    unused_draws = 1

    conditioner: "Melody"

    def cover_window(self, frames: int) -> None:
        """The melody must be as long as the window. A prefix never shrinks, since that would move every frame."""
        self.conditioner.steps = max(self.conditioner.steps, chroma.steps_in(frames / self.framing.frame_rate))

    @cached_property
    def cache_key_parts(self) -> list[object]:
        return [self.cache_name, METHOD, self.framing.hop]

    def cache_key(self, variant: Variant, augmentation: Augmentation) -> bytes:
        clip = variant.clip
        return key_of(METHOD, clip.digest, clip.start, clip.duration, self.framing.true_speed(variant))

    def cache_entry(self, variant: Variant, augmentation: Augmentation) -> bytes:
        return self._pitch_classes(variant, 0, np.inf).tobytes()

    def crop_entry(
        self, entry: bytes | memoryview, variant: Variant, augmentation: Augmentation, first: int, frames: int
    ) -> np.ndarray:
        """The melody goes on past a crop that is shorter than the window, as it does in generation."""
        classes = np.frombuffer(entry, np.uint8)
        start = first * self.framing.hop / self.framing.sample_rate
        first_step = min(round(start * chroma.STEPS_PER_SECOND), len(classes) - 1)
        return ONE_HOT[classes[first_step : first_step + self.conditioner.steps]]

    def read_crop(self, variant: Variant, augmentation: Augmentation, first: int, frames: int) -> np.ndarray:
        steps = self.conditioner.steps
        start = first * self.framing.hop / self.framing.sample_rate
        return ONE_HOT[self._pitch_classes(variant, start, steps / chroma.STEPS_PER_SECOND)[:steps]]

    def of_recording(self, path: Path) -> tuple[np.ndarray, int]:
        try:
            with audio.decode(path) as source:
                levels = Levels(source.rate, source.channels)
                for block in source.blocks:
                    levels.add(block)
        except audio.AudioError as error:
            advice = "Give the melody as a recording, such as a WAV or an MP3. MIDI must be played into one first."
            raise UserError(f"Cannot read {path}: {error.cause}. {advice}") from error
        channel = levels.channel_to_read_alone()
        if not levels.frames or (levels.swing < SILENT_PEAK and channel is None):
            raise UserError(f"{path} is silent, so it has no melody to follow. Give a recording of one.")
        seconds = levels.frames / source.rate
        if seconds < 1 / chroma.STEPS_PER_SECOND:
            raise UserError(f"{path} lasts {seconds:.2f} s, which is less than one note. Give a longer recording.")
        classes = chroma.chroma_of(audio.stream(path, chroma.RATE, channel=channel))
        return ONE_HOT[classes], max(1, round(seconds * self.framing.frame_rate))

    def of_frames(self, features: np.ndarray) -> np.ndarray:
        steps_per_frame = self.conditioner.steps_per_frame
        steps = np.arange(max(1, round(len(features) * steps_per_frame)))
        return features[(steps / steps_per_frame).astype(int).clip(max=len(features) - 1)]

    def of_samples(self, samples: np.ndarray, source: str = "") -> np.ndarray:
        return ONE_HOT[pitch_classes_of(samples, self.framing.sample_rate)]

    def window(self, features: np.ndarray, lead_in: np.ndarray | None, first: int, frames: int) -> np.ndarray:
        steps = round(first * self.conditioner.steps_per_frame) + np.arange(self.conditioner.steps)
        window = features[steps % len(features)]
        if lead_in is not None:
            window[steps < 0] = lead_in[steps[steps < 0].clip(min=-len(lead_in))]
        return window

    def _pitch_classes(self, variant: Variant, start: float, seconds: float) -> np.ndarray:
        """Those of a clip at its variant's speed, which also changes the pitch. The times are those at that speed."""
        clip, speed = variant.clip, self.framing.true_speed(variant)
        samples = round(min(seconds, clip.duration / speed - start) * chroma.RATE)
        rate = round(chroma.RATE / speed)
        with closing(audio.stream(clip.ref, rate, clip.start + start * speed, clip.channel)) as blocks:
            classes = chroma.chroma_of(audio.first_samples(blocks, samples))
        check_unchanged(clip)
        return classes


class Melody(FrameConditioner):
    """The strongest pitch class, one-hot. A window has `steps` of them, and a frame lasts `steps_per_frame` steps.

    With the fuse method "sum", each frame is given its own pitch class. With "prefix" the steps come first and the
    text follows, with no cross-attention. That is MusicGen's way, where attention must learn which step a frame is in.
    """

    kind = "melody"
    dim = chroma.PITCH_CLASSES
    reader_class = ChromaReader

    def __init__(
        self,
        fuse_method: Literal["prefix", "sum"],
        steps: Annotated[int, Field(gt=0, le=1_000_000)],
        steps_per_frame: Annotated[float, Field(ge=1e-4)],
    ) -> None:
        super().__init__()
        self.fuse_method = fuse_method
        self.steps = steps
        self.steps_per_frame = steps_per_frame

    @classmethod
    def at_frame_rate(cls, frame_rate: float, fuse_method: Literal["prefix", "sum"]) -> "Melody":
        """A conditioner for a codec's frames. The model's `set_window` then gives it its length."""
        return cls(fuse_method, 1, chroma.STEPS_PER_SECOND / frame_rate)

    def extract(self, samples: Tensor, sample_rate: int, frames: int) -> Tensor:
        classes = pitch_classes_of(samples.numpy(), sample_rate)
        return torch.from_numpy(ONE_HOT[classes])[self._nearest_steps(frames, samples).clamp(max=len(classes) - 1)]

    def to_model_steps(self, features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """A melody that is shorter than the window repeats. In a prefix, an absent one is read as silence."""
        if self.fuse_method == "prefix":
            steps = torch.arange(self.steps, device=features.device)
        else:
            steps = self._nearest_steps(round(self.steps / self.steps_per_frame), features)
        lengths = mask.sum(1, keepdim=True)
        rows = steps % lengths.clamp(min=1)
        features = features.gather(1, rows[..., None].expand(-1, -1, self.dim))
        is_given = (lengths > 0).expand_as(rows)
        if self.fuse_method != "prefix":
            return features, is_given
        silence = torch.arange(self.dim, device=features.device) == 0  # Its strongest class counts as the first.
        return torch.where(is_given[..., None], features, silence), torch.ones_like(is_given)

    def initialise_projection(self, projection: nn.Linear) -> None:
        nn.init.normal_(projection.weight)  # The features are one-hot, so each column is an embedding.

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"steps": self.steps}

    def _nearest_steps(self, frames: int, like: Tensor) -> Tensor:
        return ((torch.arange(frames, device=like.device) + 0.5) * self.steps_per_frame).round().long()


def melody_of(conditioner: Conditioner) -> Melody | None:
    """The built-in melody conditioner of a model, if it has one."""
    melody = conditioner.named.get("melody")
    return melody if isinstance(melody, Melody) else None


def arpeggio(chords: Sequence[Bar], bars: np.ndarray) -> np.ndarray:
    """A melody that outlines a repeating progression, with a step at each of these times, which count bars."""
    classes = []
    for number, fraction in zip(*np.divmod(bars, 1), strict=True):
        bar = chords[int(number) % len(chords)]
        index, within_chord = divmod(fraction * len(bar), 1)
        notes = bar[int(index)]
        classes.append(notes[int(within_chord * NOTES_PER_CHORD) % len(notes)])
    return ONE_HOT[classes]


def pitch_classes_of(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """The chroma of [samples] or [2, samples], as an index for each step."""
    return chroma.chroma_of([soxr.resample(audio.mixed_down(samples), sample_rate, chroma.RATE)])
