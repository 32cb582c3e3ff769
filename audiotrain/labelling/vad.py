"""Voice activity detection with Silero VAD, and cutting a recording into clips at its pauses."""

import functools
import math
from collections.abc import Callable, Sequence
from importlib.metadata import distribution
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from scipy.ndimage import uniform_filter1d
from torch import Tensor, nn
from torch.nn import functional

from audiotrain import audio
from audiotrain.corpus.clip import Clip

RATE = 16000
FRAME = 512  # In samples. Silero VAD takes no other size.
FRAME_SECONDS = FRAME / RATE
CONTEXT = 64  # The samples that the detector adds on each side of a frame.
WEIGHTS = "silero_vad/data/silero_vad_16k.safetensors"
# Audio is analysed in windows of 30 s. Each has its own gain, and starts early so that the LSTM's state has settled.
WINDOWS_IN_MEMORY = 16
WINDOW_FRAMES = 940
WARM_UP_FRAMES = 60
TARGET_PEAK = 0.5  # Silero VAD misses speech that is much quieter.
MAX_GAIN = 100
EXCERPTS = 16
EXCERPT_SECONDS = 8
AUDIBLE_SHARE = 0.01  # Of the loudest frame's power.


class Activity(NamedTuple):
    """[frames] arrays: the probability of speech, and the level."""

    speech: np.ndarray
    decibels: np.ndarray


def detect_activity(recording: Clip, advance: Callable[[float], None]) -> Activity:
    """Analyse a recording, a few minutes at a time. `advance` is called with the seconds just processed."""
    speech, decibels = [], []
    before = np.zeros((WARM_UP_FRAMES, FRAME), np.float32)
    for samples in audio.in_pieces(recording.stream(RATE), WINDOWS_IN_MEMORY * WINDOW_FRAMES * FRAME):
        frames = framed(samples)
        speech.append(speech_probabilities(frames, before))
        decibels.append(10 * np.log10(frames.var(1) + 1e-12))
        before = frames[-WARM_UP_FRAMES:]
        advance(len(frames) * FRAME_SECONDS)
    return Activity(np.concatenate(speech), np.concatenate(decibels))


def is_mostly_speech(recordings: Sequence[Clip]) -> bool:
    """Whether evenly spaced excerpts of the recordings are mostly speech. Silent frames are not counted."""
    ends = np.cumsum([recording.duration for recording in recordings])
    speech = []
    with audio.reading_forward():
        for moment in (np.arange(EXCERPTS) + 0.5) / EXCERPTS * ends[-1]:
            index = int(np.searchsorted(ends, moment))
            offset = max(moment - ends[index] + recordings[index].duration - EXCERPT_SECONDS / 2, 0.0)
            frames = framed(recordings[index].read(RATE, offset, EXCERPT_SECONDS * RATE))
            power = frames.var(1)
            speech.append(speech_probabilities(frames)[power >= power.max() * AUDIBLE_SHARE])
    return bool(np.concatenate(speech).mean() > 0.5)


def framed(samples: np.ndarray) -> np.ndarray:
    """1-D samples as [frames, FRAME], padded with zeros."""
    return np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME)


@torch.no_grad()
def speech_probabilities(frames: np.ndarray, before: np.ndarray | None = None) -> np.ndarray:
    """The probability of speech in each of [frames, FRAME]. `before` holds the preceding frames, if any."""
    if before is None:
        before = np.zeros((WARM_UP_FRAMES, FRAME), np.float32)
    all_frames = torch.from_numpy(np.concatenate([before, frames]))
    probabilities = []
    for start in range(0, len(frames), WINDOW_FRAMES):
        window = all_frames[start : start + WARM_UP_FRAMES + WINDOW_FRAMES]
        gain = (TARGET_PEAK / window.abs().max()).clamp(1, MAX_GAIN)
        probabilities.append(_load_network()(gain * window)[WARM_UP_FRAMES:])
    return torch.cat(probabilities).numpy()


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
def _load_network() -> _SileroNetwork:
    """The silero_vad package is not imported, because importing it limits the whole process to one thread."""
    weights = load_file(str(distribution("silero-vad").locate_file(WEIGHTS)))
    for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
        weights[f"lstm.{name}_l0"] = weights.pop(f"lstm_cell.{name}")
    with torch.device("meta"):  # No random numbers are drawn for weights that are replaced.
        network = _SileroNetwork()
    network.load_state_dict(weights, assign=True)
    return network.eval()


# Finding phrases, which are the runs of speech between pauses.

# Speech starts when its probability rises above ONSET, and ends when the probability falls below OFFSET.
ONSET = 0.5
OFFSET = 0.3
MIN_PAUSE_SECONDS = 0.12  # A shorter silence may be the closure of a consonant.
MIN_PHRASE_SECONDS = 0.12
MAX_PHRASE_SECONDS = 13.5
# The VAD misses a word's soft start and its decay, so each phrase gets margins within these limits.
LEAD_SECONDS = (0.22, 0.4)
TAIL_SECONDS = (0.35, 0.7)
SPARE_FRAMES = 3
ROOM_SECONDS = 1.0

# A frame is loud if it is within UNDER_SPEECH_DB of the speech, and OVER_NOISE_DB above the noise floor.
UNDER_SPEECH_DB = 20
OVER_NOISE_DB = 8
MIN_OTHER_SOUND_SECONDS = 1.2  # Shorter sounds in a pause may be an echo or a breath.


class Phrase(NamedTuple):
    """A run of speech with a little silence at each end. Times are in seconds. The cache holds these as lists."""

    start: float
    end: float
    pause_after: float  # From its last sound to the next phrase's first.
    earliest: float  # These two bound the silence that a short clip may be padded with.
    latest: float
    joins_next: bool = True  # False if music or noise follows, which no clip may include.


Span = tuple[float, float]


class _Pause(NamedTuple):
    """In seconds. The part from `tail_end` to `lead_start` belongs to neither adjacent phrase."""

    start: float
    end: float
    tail_end: float
    lead_start: float
    has_other_sound: bool


def find_phrases(activity: Activity, seconds: float) -> tuple[list[Phrase], list[Span]]:
    """The phrases of a recording that lasts `seconds`, and the spans that hold music or noise."""
    runs = [part for run in _speech_runs(activity.speech) for part in _split_long_run(run, activity)]
    threshold = float(activity.decibels.max()) - UNDER_SPEECH_DB
    if (is_speech := activity.speech >= ONSET).any():
        noise_level = np.percentile(activity.decibels, 5)
        threshold = float(max(np.median(activity.decibels[is_speech]) - UNDER_SPEECH_DB, noise_level + OVER_NOISE_DB))
    is_loud = activity.decibels > threshold
    edges = [0, *(frame for run in runs for frame in run), len(is_loud)]
    pauses = [_pause(first, stop, is_loud, seconds) for first, stop in zip(edges[::2], edges[1::2], strict=True)]

    phrases = []
    for before, after in pairwise(pauses):
        earliest = before.lead_start if before.has_other_sound else max(before.end - ROOM_SECONDS, before.tail_end)
        latest = after.tail_end if after.has_other_sound else min(after.start + ROOM_SECONDS, after.lead_start)
        times = (before.lead_start, after.tail_end, after.end - after.start, earliest, latest)
        start, end, pause_after, earliest, latest = (round(time, 2) for time in times)
        phrases.append(Phrase(start, end, pause_after, earliest, latest, joins_next=not after.has_other_sound))
    return phrases, [(pause.start, pause.end) for pause in pauses if pause.has_other_sound]


def _pause(first: int, stop: int, is_loud: np.ndarray, seconds: float) -> _Pause:
    start = min(first * FRAME_SECONDS, seconds)
    end = min(stop * FRAME_SECONDS, seconds)
    frames = is_loud[first:stop]
    has_other_sound = bool(frames.sum() * FRAME_SECONDS >= MIN_OTHER_SOUND_SECONDS)
    if has_other_sound:
        frames = frames[:0]
    tail = _margin(frames, *TAIL_SECONDS) if first else 0.0
    lead = _margin(frames[::-1], *LEAD_SECONDS) if stop < len(is_loud) else 0.0
    share = (end - start) / max(tail + lead, end - start, 1e-9)  # Shrinks both margins if the pause is too short.
    return _Pause(start, end, start + share * tail, end - share * lead, has_other_sound)


def _margin(is_loud: np.ndarray, least: float, most: float) -> float:
    """The length of the initial loud frames plus a little, in seconds, clamped to [least, most]."""
    loud_frames = int(np.append(is_loud, False).argmin())
    return float(np.clip((loud_frames + SPARE_FRAMES) * FRAME_SECONDS, least, most))


def _speech_runs(speech: np.ndarray) -> list[tuple[int, int]]:
    """The (first, stop) frames of each run of speech."""
    edges = np.flatnonzero(np.diff(speech >= OFFSET, prepend=False, append=False)).tolist()
    runs: list[tuple[int, int]] = []
    for first, stop in zip(edges[::2], edges[1::2], strict=True):
        if speech[first:stop].max() < ONSET:
            continue
        if runs and (first - runs[-1][1]) * FRAME_SECONDS < MIN_PAUSE_SECONDS:
            first, _ = runs.pop()
        runs.append((first, stop))
    return [(first, stop) for first, stop in runs if (stop - first) * FRAME_SECONDS >= MIN_PHRASE_SECONDS]


def _split_long_run(run: tuple[int, int], activity: Activity) -> list[tuple[int, int]]:
    """Split a run that exceeds MAX_PHRASE_SECONDS at its quietest moments."""
    first, stop = run
    longest = int(MAX_PHRASE_SECONDS / FRAME_SECONDS)
    margin = longest // 4
    parts = []
    while stop - first > longest:
        allowed = slice(first + margin, min(first + longest, stop - margin))
        cut = allowed.start + int(uniform_filter1d(activity.decibels[allowed], size=3).argmin())
        parts.append((first, cut))
        first = cut
    return [*parts, (first, stop)]


# Joining phrases into clips.

SHORTEST_SECONDS = 2.0
LONGEST_SECONDS = 15.0
MAX_PAUSE_SECONDS = 2.0  # Within a clip.
SENTENCE_PAUSE_SECONDS = 0.3  # Most pauses within a sentence are shorter, and most between two are longer.
# The cost of a clip that is too short, if padding with silence can fix that and if it cannot.
PADDING_COST = 10
LOSS_COST = 100


def group_phrases(phrases: Sequence[Phrase], gains: Sequence[float], shortest: float = SHORTEST_SECONDS) -> list[range]:
    """The best grouping into clips, by dynamic programming. `gains` scores a cut after each phrase."""
    best = [0.0] + [-math.inf] * len(phrases)  # For the phrases before each index.
    last_cut = [0] * len(best)
    for stop in range(1, len(best)):
        for first in reversed(range(stop)):
            clip = join_phrases(phrases[first:stop])
            seconds = clip.end - clip.start
            may_join = phrases[first].joins_next and phrases[first].pause_after <= MAX_PAUSE_SECONDS
            if first < stop - 1 and not (may_join and seconds < LONGEST_SECONDS):
                break
            score = best[first] + gains[stop - 1]
            if seconds < shortest:
                score -= PADDING_COST if clip.latest - clip.earliest > shortest else LOSS_COST
            if score > best[stop]:
                best[stop], last_cut[stop] = score, first

    groups = []
    stop = len(phrases)
    while stop:
        groups.append(range(last_cut[stop], stop))
        stop = last_cut[stop]
    return groups[::-1]


def cut_at_long_pauses(phrases: Sequence[Phrase], shortest: float) -> list[Phrase]:
    """Group phrases before they are transcribed, when a long pause is the best sign that a sentence ends."""
    gains = [min(phrase.pause_after, 1.0) - SENTENCE_PAUSE_SECONDS for phrase in phrases]
    return [join_phrases(phrases[group.start : group.stop]) for group in group_phrases(phrases, gains, shortest)]


def join_phrases(phrases: Sequence[Phrase]) -> Phrase:
    return phrases[-1]._replace(start=phrases[0].start, earliest=phrases[0].earliest)


def pad_to_shortest(phrase: Phrase) -> Phrase:
    """Extend a phrase into the silence around it, until it lasts SHORTEST_SECONDS if possible."""
    lacking = SHORTEST_SECONDS + 0.01 - (phrase.end - phrase.start)
    if lacking <= 0:
        return phrase
    end = min(phrase.end + max(lacking / 2, lacking - (phrase.start - phrase.earliest)), phrase.latest)
    start = max(end - SHORTEST_SECONDS - 0.01, phrase.earliest)
    return phrase._replace(start=round(start, 2), end=round(end, 2))
