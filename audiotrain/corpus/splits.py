"""Choosing validation audio where the corpus does not: a small share of its duration."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from audiotrain.corpus.clip import Clip
from audiotrain.utils.console import count, span

FEWEST_TO_SPARE_ONE = 5  # Recordings of a corpus, or segments of a recording.
TOLERANCE = 2  # Whole recordings may add up to this many times more or less than the share that was asked for.
SHORTEST_TO_DIVIDE = 8.0  # Seconds.
TRANSCRIPT_PACE = 8  # Characters a second. Such text is likely to be the words of the whole clip, whatever the solver.
SHORTEST_STRETCH = 0.5  # Seconds.
LARGEST_SEGMENT = 0.25  # As a share of its recording. A longer last segment is not spared.
OVERLAP_SECONDS = 0.5  # Cutters pad their segments by less.
ROUNDING_SECONDS = 1e-6
DIGEST_BYTES = 16

Recordings = dict[bytes, list[Clip]]  # By `Clip.recording`, so segments and duplicates stay together.
HeldOut = dict[bytes, tuple[float, float]]  # For some recordings, the start and end of their validation audio.
WHOLE = (0.0, math.inf)


def assign_splits(
    clips: list[Clip], valid_fraction: float, may_divide: bool = False, earlier: Sequence[Clip] = ()
) -> tuple[list[Clip], list[str]]:
    """The clips, each with a split, and notes on what was chosen. Splits that the corpus gives are kept.

    With `may_divide`, a stretch can be cut out of a clip, which suits music and not a transcript. `earlier` are the
    clips of a run that is resumed: their recordings stay on the side that they were on.
    """
    notes = []
    if clips and not any(clip.split in ("", "train") for clip in clips):
        notes.append("the corpus has no training split, so its clips are split anew")
        for clip in clips:
            clip.split = ""
    for clip in clips:
        clip.split = clip.split or "train"

    if not valid_fraction or any(clip.split == "valid" for clip in clips):
        leaked = _count_leaked(clips)
        if leaked:
            notes.append(f"validation clips whose recording is also trained on: {leaked:,}; their loss will flatter")
        return clips, notes

    held_out = _held_out(_by_recording(clips), valid_fraction, may_divide, _by_recording(earlier))
    clips = [part for clip in clips for part in _parts(clip, held_out.get(clip.recording), may_divide)]
    stretches = [end - start for start, end in held_out.values() if (start, end) != WHOLE]
    if stretches:
        recordings = count(len(stretches), "recording")
        notes.append(f"too few recordings to spare a whole one, so {span(sum(stretches))} of {recordings} is held out")
    return clips, notes


def _by_recording(clips: Iterable[Clip]) -> Recordings:
    recordings = defaultdict(list)
    for clip in clips:
        if clip.split != "test":
            recordings[clip.recording].append(clip)
    return recordings


def _held_out(recordings: Recordings, fraction: float, may_divide: bool, earlier: Recordings) -> HeldOut:
    before = {key: _validation_span(clips) for key, clips in earlier.items() if _has_validation(clips)}
    kept = {key: stretch for key, stretch in before.items() if key in recordings}
    new = {key: clips for key, clips in recordings.items() if key not in earlier}
    only_validation_is_left = not new and all(kept.get(key) == WHOLE for key in recordings)
    if (before and not kept) or only_validation_is_left:
        return _choose(recordings, fraction, may_divide)
    return kept | _choose(new, fraction, may_divide)


def _has_validation(clips: list[Clip]) -> bool:
    return any(clip.split == "valid" for clip in clips)


def _validation_span(clips: list[Clip]) -> tuple[float, float]:
    valid = [clip for clip in clips if clip.split == "valid"]
    if len(valid) == len(clips):
        return WHOLE
    return min(clip.start for clip in valid), max(_end_of(clip) for clip in valid)


def _choose(recordings: Recordings, fraction: float, may_divide: bool) -> HeldOut:
    """Whole recordings where some add up to about the share, or else a stretch of each recording."""
    seconds = {key: sum(clip.duration for clip in recordings[key]) for key in sorted(recordings)}
    total = sum(seconds.values())
    can_spare_one = len(recordings) >= FEWEST_TO_SPARE_ONE
    whole = _whole_recordings(seconds, fraction) if can_spare_one else []
    if whole and sum(seconds[key] for key in whole) >= fraction * total / TOLERANCE:
        return dict.fromkeys(whole, WHOLE)

    stretches = {key: _stretch_of(clips, fraction, may_divide) for key, clips in recordings.items()}
    if any(stretches.values()):
        return {key: stretch for key, stretch in stretches.items() if stretch}
    if can_spare_one and not whole:  # A few short clips, of which even one is more than the share.
        whole = [next(key for key in seconds if seconds[key] <= total / FEWEST_TO_SPARE_ONE + ROUNDING_SECONDS)]
    return dict.fromkeys(whole, WHOLE)


def _whole_recordings(seconds: dict[bytes, float], fraction: float) -> list[bytes]:
    """Chosen by content digest, in whose order `seconds` is, so that adding or renaming files seldom moves a clip."""
    total = sum(seconds.values())
    largest_share = min(TOLERANCE * fraction, (1 + fraction) / 2)
    # Digests are spread evenly, so about this share of them sorts below the bound.
    bound = int(fraction * 256**DIGEST_BYTES).to_bytes(DIGEST_BYTES)
    chosen: list[bytes] = []
    held = 0.0
    for key, duration in seconds.items():
        is_enough = key >= bound and held >= fraction * total / TOLERANCE
        if is_enough or len(chosen) >= largest_share * len(seconds):
            break
        if held + duration <= largest_share * total + ROUNDING_SECONDS:
            chosen.append(key)
            held += duration
    return chosen


def _stretch_of(clips: list[Clip], fraction: float, may_divide: bool) -> tuple[float, float] | None:
    """About that share of one recording, or None where the recording cannot be divided."""
    last_segments = _last_segments(clips, fraction)
    longest = max(clips, key=lambda clip: clip.duration)
    has_transcript = len(longest.text) >= TRANSCRIPT_PACE * longest.duration
    if last_segments or not may_divide or has_transcript or longest.duration < SHORTEST_TO_DIVIDE:
        return last_segments
    # From the middle, since a song's end is often a fade or silence.
    seconds = max(fraction * longest.duration, SHORTEST_STRETCH)
    start = longest.start + (longest.duration - seconds) / 2
    return round(start, 2), round(start + seconds, 2)


def _last_segments(clips: list[Clip], fraction: float) -> tuple[float, float] | None:
    """They start at a place that no segment spans."""
    if len(clips) < FEWEST_TO_SPARE_ONE:
        return None
    segments = sorted(clips, key=lambda clip: clip.start)
    ends = list(accumulate(map(_end_of, segments), max))
    seconds = list(accumulate(clip.duration for clip in segments))
    shares = {
        first: 1 - seconds[first - 1] / seconds[-1]
        for first in range(1, len(segments))
        if ends[first - 1] <= segments[first].start + OVERLAP_SECONDS
    }
    small_enough = [first for first, share in shares.items() if share <= max(TOLERANCE * fraction, LARGEST_SEGMENT)]
    if not small_enough:
        return None
    first = min(small_enough, key=lambda first: abs(shares[first] - fraction))
    return segments[first].start, ends[-1]


def _parts(clip: Clip, held_out: tuple[float, float] | None, may_divide: bool) -> list[Clip]:
    """The clip under its split, or its parts before, inside and after a stretch that is held out."""
    if held_out is None or clip.split == "test":
        return [clip]
    start, end = held_out
    clip_end = _end_of(clip)
    if start <= clip.start and clip_end <= end + ROUNDING_SECONDS:
        clip.split = "valid"
    elif may_divide and clip.start < start and end < clip_end:
        return [
            replace(clip, end=start, duration=start - clip.start),
            replace(clip, start=start, end=end, duration=end - start, split="valid"),
            replace(clip, start=end, duration=clip_end - end),
        ]
    return [clip]


def _end_of(clip: Clip) -> float:
    return round(clip.start + clip.duration, 9)  # So that a stretch which was cut at 12.3 s ends there again.


def _count_leaked(clips: list[Clip]) -> int:
    trained_on = {clip.recording for clip in clips if clip.split == "train"}
    return sum(clip.recording in trained_on for clip in clips if clip.split == "valid")
