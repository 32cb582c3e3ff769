"""Where a recording has speech, by Silero's voice activity detector."""

import functools
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from audiotrain import audio
from audiotrain.corpus.clip import Clip

RATE = 16000
FRAME = 512  # Samples. The detector takes no other size.
FRAME_SECONDS = FRAME / RATE
CONTEXT = 64  # The samples that the detector adds on each side of a frame.
WEIGHTS = "silero_vad/data/silero_vad_16k.safetensors"
# Audio is analysed in windows of 30 s. Each has its own gain, and starts early so that the LSTM's state has settled.
WINDOWS_IN_MEMORY = 16
WINDOW_FRAMES = 940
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
    all_frames = torch.from_numpy(np.concatenate([before, frames]))
    probabilities = []
    for start in range(0, len(frames), WINDOW_FRAMES):
        window = all_frames[start : start + WARM_UP_FRAMES + WINDOW_FRAMES]
        gain = (USUAL_PEAK / window.abs().max()).clamp(1, MAX_GAIN)
        probabilities.append(_detector()(gain * window)[WARM_UP_FRAMES:])
    return torch.cat(probabilities).numpy()


def _frames_of(recording: Clip) -> Iterator[np.ndarray]:
    for samples in audio.in_pieces(recording.stream(RATE), WINDOWS_IN_MEMORY * WINDOW_FRAMES * FRAME):
        yield framed(samples)


class _SileroNetwork(nn.Module):
    """Silero VAD at 16 kHz. Its own package loads it as TorchScript, which torch 2.16 cannot read."""

    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, stride=128, bias=False)
        self.conv1 = nn.Conv1d(129, 128, 3, padding=1)
        self.conv2 = nn.Conv1d(128, 64, 3, stride=2, padding=1)
        self.conv3 = nn.Conv1d(64, 64, 3, stride=2, padding=1)
        self.conv4 = nn.Conv1d(64, 128, 3, padding=1)
        self.lstm = nn.LSTM(128, 128)
        self.final_conv = nn.Conv1d(128, 1, 1)

    def forward(self, frames: Tensor) -> Tensor:
        """The probability of speech in each of some consecutive frames, [frames, FRAME]."""
        previous_ends = functional.pad(frames[:-1, -CONTEXT:], (0, 0, 1, 0))
        samples = functional.pad(torch.cat([previous_ends, frames], 1), (0, CONTEXT), mode="reflect")
        features = torch.hypot(*self.stft_conv(samples[:, None]).chunk(2, dim=1))
        for convolution in (self.conv1, self.conv2, self.conv3, self.conv4):
            features = convolution(features).relu()
        states, _ = self.lstm(features[:, :, 0])
        return self.final_conv(states.relu().T)[0].sigmoid()


@functools.cache
def _detector() -> _SileroNetwork:
    """The package is not imported, because that would set the whole process to one thread."""
    weights = load_file(str(distribution("silero-vad").locate_file(WEIGHTS)))
    for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
        weights[f"lstm.{name}_l0"] = weights.pop(f"lstm_cell.{name}")
    with torch.device("meta"):  # No random numbers are drawn for weights that are replaced.
        network = _SileroNetwork()
    network.load_state_dict(weights, assign=True)
    return network.eval()
