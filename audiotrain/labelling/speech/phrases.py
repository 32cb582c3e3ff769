"""From a recording's activity to its phrases, which lie between pauses, and to its stretches of other sound."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from audiotrain.labelling.speech.activity import FRAME_SECONDS, Activity

# Speech starts above the first probability, and lasts until it falls below the second.
ONSET = 0.5
OFFSET = 0.3
MIN_PAUSE_SECONDS = 0.12  # A shorter silence may be the closure of a consonant.
MIN_PHRASE_SECONDS = 0.12
MAX_PHRASE_SECONDS = 14.0
# The detector is late to a word's soft start, and early from its decay.
LEAD_SECONDS = 0.15
TAIL_SECONDS = 0.25
ROOM_SECONDS = 1.0

# Other sound is this near to the speech's level and this far above the noise, for this long.
UNDER_SPEECH_DB = 20
OVER_NOISE_DB = 8
MIN_OTHER_SOUND_SECONDS = 1.0


class Phrase(NamedTuple):
    """In seconds. It includes a little of the silence at its ends."""

    start: float
    end: float
    pause_after: float  # From its last sound to the next phrase's first.
    earliest: float  # These two bound the silence that a short clip may be padded with.
    latest: float
    joins_next: bool = True  # False where something that no clip may hold comes next.


Stretch = tuple[float, float]


def phrases_of(activity: Activity, seconds: float) -> tuple[list[Phrase], list[Stretch]]:
    """The phrases of a recording that lasts `seconds`, and its stretches of music or noise."""
    runs = [part for run in _speech_runs(activity.speech) for part in _short_enough(run, activity)]
    edges = [0, *(frame for run in runs for frame in run), len(activity.speech)]
    gaps = list(zip(edges[::2], edges[1::2], strict=True))
    is_loud = activity.decibels > _level_of_other_sound(activity)
    has_sound = [is_loud[first:stop].sum() * FRAME_SECONDS >= MIN_OTHER_SOUND_SECONDS for first, stop in gaps]
    times = [(min(first * FRAME_SECONDS, seconds), min(stop * FRAME_SECONDS, seconds)) for first, stop in gaps]

    phrases = []
    for index in range(len(runs)):
        previous_end, start = times[index]
        end, next_start = times[index + 1]
        earliest, own_start = _margins(previous_end, start) if index else (0.0, max(start - LEAD_SECONDS, 0.0))
        is_last = index == len(runs) - 1
        own_end, latest = (min(end + TAIL_SECONDS, seconds), seconds) if is_last else _margins(end, next_start)
        room_before = LEAD_SECONDS if has_sound[index] else ROOM_SECONDS
        room_after = TAIL_SECONDS if has_sound[index + 1] else ROOM_SECONDS
        phrase = Phrase(
            start=round(own_start, 2),
            end=round(own_end, 2),
            pause_after=round(next_start - end, 2),
            earliest=round(max(start - room_before, earliest), 2),
            latest=round(min(end + room_after, latest), 2),
            joins_next=not has_sound[index + 1],
        )
        phrases.append(phrase)
    return phrases, [stretch for stretch, is_sound in zip(times, has_sound, strict=True) if is_sound]


def _margins(end: float, next_start: float) -> tuple[float, float]:
    """Where one phrase's margin ends and the next one's starts. They share a pause that is too short for both."""
    share = min((next_start - end) / (TAIL_SECONDS + LEAD_SECONDS), 1.0)
    return end + share * TAIL_SECONDS, next_start - share * LEAD_SECONDS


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


def _level_of_other_sound(activity: Activity) -> float:
    is_speech = activity.speech >= ONSET
    if not is_speech.any():
        return float(activity.decibels.max()) - UNDER_SPEECH_DB
    speech_level = np.median(activity.decibels[is_speech])
    noise_level = np.percentile(activity.decibels, 5)
    return float(max(speech_level - UNDER_SPEECH_DB, noise_level + OVER_NOISE_DB))
