"""Where a recording has speech, by Silero's voice activity detector."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from audiotrain import audio
from audiotrain.corpus.clip import Clip

RATE = 16000
FRAME = 512  # Samples. The detector takes no other size.
FRAME_SECONDS = FRAME / RATE
# The detector is recurrent, and several times as fast on stretches side by side. Each hears a little before its start.
LANES = 16
LANE_FRAMES = 940
WARM_UP_FRAMES = 60
USUAL_PEAK = 0.5  # It misses speech that is much quieter.
MAX_GAIN = 100
EXCERPTS = 16
EXCERPT_SECONDS = 8
SOUNDING_SHARE = 0.01  # Of the loudest frame's power.


class Activity(NamedTuple):
    """A value for each frame."""

    speech: np.ndarray  # A probability.
    decibels: np.ndarray


def activity_of(recording: Clip, advance: Callable[[float], None]) -> Activity:
    """It holds a few minutes of audio at a time. `advance` is told of the seconds that are done."""
    speech = []
    decibels = []
    before = np.zeros((WARM_UP_FRAMES, FRAME), np.float32)
    for frames in _frames_of(recording):
        speech.append(speech_in(frames, before))
        decibels.append(10 * np.log10(frames.var(1) + 1e-12))
        before = frames[-WARM_UP_FRAMES:]
        advance(len(frames) * FRAME_SECONDS)
    return Activity(np.concatenate(speech), np.concatenate(decibels))


def is_mostly_speech(recordings: Sequence[Clip]) -> bool:
    """By excerpts from across them. Silence counts for neither side."""
    ends = np.cumsum([recording.duration for recording in recordings])
    speech = []
    with audio.reading_forward():
        for moment in (np.arange(EXCERPTS) + 0.5) / EXCERPTS * ends[-1]:
            index = int(np.searchsorted(ends, moment))
            offset = max(moment - ends[index] + recordings[index].duration - EXCERPT_SECONDS / 2, 0.0)
            frames = framed(recordings[index].read(RATE, offset, EXCERPT_SECONDS * RATE))
            power = frames.var(1)
            speech.append(speech_in(frames)[power >= power.max() * SOUNDING_SHARE])
    return bool(np.concatenate(speech).mean() > 0.5)


def framed(samples: np.ndarray) -> np.ndarray:
    """[frames, FRAME]"""
    return np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME)


@torch.no_grad()
def speech_in(frames: np.ndarray, before: np.ndarray | None = None) -> np.ndarray:
    """Each frame's probability of speech. `before` holds the frames that lead up to them."""
    if before is None:
        before = np.zeros((WARM_UP_FRAMES, FRAME), np.float32)
    lane_frames = min(len(frames), LANE_FRAMES)
    padded = np.pad(np.concatenate([before, frames]), ((0, -len(frames) % lane_frames), (0, 0)))
    starts = range(0, len(frames), lane_frames)
    lanes = torch.from_numpy(np.stack([padded[start : start + WARM_UP_FRAMES + lane_frames] for start in starts]))
    peaks = lanes.abs().amax((1, 2), keepdim=True)
    lanes *= (USUAL_PEAK / peaks).clamp(1, MAX_GAIN)

    detector = _detector()
    detector.reset_states()
    probabilities = torch.cat([detector(frame, RATE) for frame in lanes.unbind(1)], dim=1)
    return probabilities[:, WARM_UP_FRAMES:].flatten()[: len(frames)].numpy()


def _frames_of(recording: Clip) -> Iterator[np.ndarray]:
    for samples in audio.in_pieces(recording.stream(RATE), LANES * LANE_FRAMES * FRAME):
        yield framed(samples)


@functools.cache
def _detector() -> Any:
    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)  # Importing it leaves the whole process with one.
    with warnings.catch_warnings(action="ignore"):  # It loads by calls that are deprecated.
        return silero_vad.load_silero_vad()
