"""From a recording's activity to its phrases, which lie between pauses, and to its stretches of other sound."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from audiotrain.labelling.speech.activity import FRAME_SECONDS, Activity

# Speech starts above the first probability, and lasts until it falls below the second.
ONSET = 0.5
OFFSET = 0.3
MIN_PAUSE_SECONDS = 0.12  # A shorter silence may be the closure of a consonant.
MIN_PHRASE_SECONDS = 0.12
MAX_PHRASE_SECONDS = 13.5
# The detector is late to a word's soft start, and early from its decay. So a phrase has margins within these limits.
LEAD_SECONDS = (0.22, 0.4)
TAIL_SECONDS = (0.35, 0.7)
SPARE_FRAMES = 3
ROOM_SECONDS = 1.0

# Sound is this near to the speech's level, and this far above the noise.
UNDER_SPEECH_DB = 20
OVER_NOISE_DB = 8
MIN_OTHER_SOUND_SECONDS = 1.2  # In a pause. Less may be an echo or a breath.


class Phrase(NamedTuple):
    """In seconds. It includes a little of the silence at its ends."""

    start: float
    end: float
    pause_after: float  # From its last sound to the next phrase's first.
    earliest: float  # These two bound the silence that a short clip may be padded with.
    latest: float
    joins_next: bool = True  # False where something that no clip may hold comes next.


Stretch = tuple[float, float]


class _Pause(NamedTuple):
    """In seconds. From `tail_end` to `lead_start`, it belongs to neither of the phrases beside it."""

    start: float
    end: float
    tail_end: float
    lead_start: float
    has_other_sound: bool


def phrases_of(activity: Activity, seconds: float) -> tuple[list[Phrase], list[Stretch]]:
    """The phrases of a recording that lasts `seconds`, and its stretches of music or noise."""
    runs = [part for run in _speech_runs(activity.speech) for part in _short_enough(run, activity)]
    edges = [0, *(frame for run in runs for frame in run), len(activity.speech)]
    is_loud = activity.decibels > _level_of_sound(activity)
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
    share = (end - start) / max(tail + lead, end - start, 1e-9)  # Of both, where the pause is too short for them.
    return _Pause(start, end, start + share * tail, end - share * lead, has_other_sound)


def _margin(is_loud: np.ndarray, least: float, most: float) -> float:
    """For as long as the sound goes on, and a little more."""
    loud_frames = int(np.append(is_loud, False).argmin())
    return float(np.clip((loud_frames + SPARE_FRAMES) * FRAME_SECONDS, least, most))


def _speech_runs(speech: np.ndarray) -> list[tuple[int, int]]:
    """The first frame of each, and the one after its last."""
    edges = np.flatnonzero(np.diff(speech >= OFFSET, prepend=False, append=False)).tolist()
    runs: list[tuple[int, int]] = []
    for first, stop in zip(edges[::2], edges[1::2], strict=True):
        if speech[first:stop].max() < ONSET:
            continue
        if runs and (first - runs[-1][1]) * FRAME_SECONDS < MIN_PAUSE_SECONDS:
            first, _ = runs.pop()
        runs.append((first, stop))
    return [(first, stop) for first, stop in runs if (stop - first) * FRAME_SECONDS >= MIN_PHRASE_SECONDS]


def _short_enough(run: tuple[int, int], activity: Activity) -> list[tuple[int, int]]:
    """A run with no pause in it is cut at its quietest moments."""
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


def _level_of_sound(activity: Activity) -> float:
    is_speech = activity.speech >= ONSET
    if not is_speech.any():
        return float(activity.decibels.max()) - UNDER_SPEECH_DB
    speech_level = np.median(activity.decibels[is_speech])
    noise_level = np.percentile(activity.decibels, 5)
    return float(max(speech_level - UNDER_SPEECH_DB, noise_level + OVER_NOISE_DB))
