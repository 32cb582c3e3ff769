"""Choosing validation audio for a corpus that has none: a small share of its duration."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from audiotrain.corpus import grouped
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import ClipTable, Corpus, disk_cached
from audiotrain.utils.console import count, format_duration

MIN_TO_HOLD_OUT_ONE = 5  # Recordings of a corpus, or segments of a recording.
TOLERANCE = 2  # Whole recordings may add up to this many times more or less than the share that was asked for.
MIN_SECONDS_TO_DIVIDE = 8.0
MIN_SPAN_SECONDS = 0.5
TRANSCRIPT_RATE = 8  # Characters a second. Text this dense is probably a transcript, whatever the solver.
MAX_SEGMENT_SHARE = 0.25  # A last segment that is a larger share of its recording is not held out.
OVERLAP_SECONDS = 0.5  # Tools that cut segments pad them by less than this.
ROUNDING_SECONDS = 1e-6
DIGEST_BYTES = 16

Recordings = dict[bytes, list[Clip]]  # By `Clip.recording`, so that segments and duplicates stay on one side.
Span = tuple[float, float]  # The start and end of a recording's validation audio, in seconds.
WHOLE = (0.0, math.inf)


def settle_given_splits(clips: list[Clip]) -> list[str]:
    """Put the clips that have no split into the training split. Returns notes on the splits that the corpus gives."""
    notes = []
    has_training_clips = any(clip.split in ("", "train") for clip in clips)
    if clips and not has_training_clips:
        notes.append("the corpus has no training split, so its clips are split anew")
    for clip in clips:
        if not (clip.split and has_training_clips):
            clip.split = "train"
    if valid := [clip for clip in clips if clip.split == "valid"]:
        trained_on = {clip.recording for clip in clips if clip.split == "train"}
        if leaked := sum(clip.recording in trained_on for clip in valid):
            notes.append(f"validation clips whose recording is also trained on: {leaked:,}; their loss will be too low")
    return notes


def hold_out_validation(
    corpus: Corpus, fraction: float, may_divide: bool = False, earlier: Sequence[Clip] = ()
) -> Corpus:
    """A copy of the corpus with about `fraction` of its duration in the validation split, unless it already has one.

    With `may_divide`, a span can be cut from the middle of a clip, which suits music but not a transcript. `earlier`
    are the clips of a run that is resumed: their recordings stay in the split that they were in.
    """
    if not fraction:
        return corpus
    clips = list(corpus.clips) if earlier else corpus.clips  # `earlier` is too large for the key of a cached call.
    plan = _plan_validation(clips, fraction, may_divide, earlier)
    if isinstance(clips, ClipTable) and not plan["cuts"]:
        return replace(corpus, clips=clips.with_held_out(plan["rows"]), notes=corpus.notes + plan["notes"])

    clips = list(clips)
    for row in plan["rows"]:
        clips[row] = replace(clips[row], split="valid")
    for row, start, end in reversed(plan["cuts"]):
        clip = clips[row]
        clips[row : row + 1] = [
            replace(clip, end=start, duration=start - clip.start),
            replace(clip, start=start, end=end, duration=end - start, split="valid"),
            replace(clip, start=end, duration=_end_of(clip) - end),
        ]
    return replace(corpus, clips=clips, notes=corpus.notes + plan["notes"])


@disk_cached
def _plan_validation(
    clips: Sequence[Clip], fraction: float, may_divide: bool, earlier: Sequence[Clip]
) -> dict[str, list[Any]]:
    """The `rows` to hold out whole, the `cuts` (row, start and end) to hold out of other clips, and `notes`."""
    plan: dict[str, list[Any]] = {"rows": [], "cuts": [], "notes": []}
    if any(clip.split == "valid" for clip in clips):
        return plan
    spans = _spans_keeping_earlier(_by_recording(clips), _by_recording(earlier), fraction, may_divide)
    for row, clip in enumerate(clips):
        if clip.recording in spans and clip.split != "test":
            start, end = spans[clip.recording]
            if start <= clip.start and _end_of(clip) <= end + ROUNDING_SECONDS:
                plan["rows"].append(row)
            elif may_divide and clip.start < start and end < _end_of(clip):
                plan["cuts"].append([row, start, end])
    if partial := [end - start for start, end in spans.values() if (start, end) != WHOLE]:
        held_out = f"{format_duration(sum(partial))} of {count(len(partial), 'recording')}"
        plan["notes"].append(f"too few recordings to spare a whole one, so {held_out} is held out")
    return plan


def _by_recording(clips: Iterable[Clip]) -> Recordings:
    return grouped((clip for clip in clips if clip.split != "test"), lambda clip: clip.recording)


def _spans_keeping_earlier(
    recordings: Recordings, earlier: Recordings, fraction: float, may_divide: bool
) -> dict[bytes, Span]:
    """Keep the earlier validation audio and choose among the new recordings, unless that would leave a split empty."""
    before = {}
    for key, clips in earlier.items():
        if valid := [clip for clip in clips if clip.split == "valid"]:
            is_whole = len(valid) == len(clips)
            before[key] = WHOLE if is_whole else (min(clip.start for clip in valid), max(map(_end_of, valid)))
    kept = {key: held_out for key, held_out in before.items() if key in recordings}
    new = {key: clips for key, clips in recordings.items() if key not in earlier}
    only_validation_is_left = not new and all(kept.get(key) == WHOLE for key in recordings)
    if (before and not kept) or only_validation_is_left:
        return _choose_spans(recordings, fraction, may_divide)
    return kept | _choose_spans(new, fraction, may_divide)


def _choose_spans(recordings: Recordings, fraction: float, may_divide: bool) -> dict[bytes, Span]:
    """Whole recordings if some add up to about the fraction, or else a span of each recording."""
    seconds = {key: sum(clip.duration for clip in recordings[key]) for key in sorted(recordings)}
    total = sum(seconds.values())
    can_hold_out_one = len(recordings) >= MIN_TO_HOLD_OUT_ONE
    whole = _whole_recordings(seconds, fraction) if can_hold_out_one else []
    if whole and sum(seconds[key] for key in whole) >= fraction * total / TOLERANCE:
        return dict.fromkeys(whole, WHOLE)

    spans = {key: held_out for key, clips in recordings.items() if (held_out := _span_of(clips, fraction, may_divide))}
    if spans:
        return spans
    if can_hold_out_one and not whole:  # A few short clips, of which even one is more than the fraction.
        whole = [next(key for key in seconds if seconds[key] <= total / MIN_TO_HOLD_OUT_ONE + ROUNDING_SECONDS)]
    return dict.fromkeys(whole, WHOLE)


def _whole_recordings(seconds: dict[bytes, float], fraction: float) -> list[bytes]:
    """`seconds` is sorted by content digest. Choosing in that order means that adding files seldom moves a clip."""
    total = sum(seconds.values())
    largest_share = min(TOLERANCE * fraction, (1 + fraction) / 2)
    # Digests are uniformly distributed, so about this fraction of them sorts below the bound.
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


def _span_of(clips: list[Clip], fraction: float, may_divide: bool) -> Span | None:
    """About that fraction of one recording, or None if the recording cannot be divided."""
    last_segments = _last_segments(clips, fraction)
    longest = max(clips, key=lambda clip: clip.duration)
    has_transcript = len(longest.text) >= TRANSCRIPT_RATE * longest.duration
    if last_segments or not may_divide or has_transcript or longest.duration < MIN_SECONDS_TO_DIVIDE:
        return last_segments
    # From the middle, since a song's end is often a fade or silence.
    seconds = max(fraction * longest.duration, MIN_SPAN_SECONDS)
    start = longest.start + (longest.duration - seconds) / 2
    return round(start, 2), round(start + seconds, 2)


def _last_segments(clips: list[Clip], fraction: float) -> Span | None:
    """The span of a recording's last segments. It starts at a point that no earlier segment overlaps."""
    if len(clips) < MIN_TO_HOLD_OUT_ONE:
        return None
    segments = sorted(clips, key=lambda clip: clip.start)
    ends = list(accumulate(map(_end_of, segments), max))
    seconds = list(accumulate(clip.duration for clip in segments))
    shares = {
        first: 1 - seconds[first - 1] / seconds[-1]
        for first in range(1, len(segments))
        if ends[first - 1] <= segments[first].start + OVERLAP_SECONDS
    }
    small_enough = [first for first, share in shares.items() if share <= max(TOLERANCE * fraction, MAX_SEGMENT_SHARE)]
    if not small_enough:
        return None
    first = min(small_enough, key=lambda first: abs(shares[first] - fraction))
    return segments[first].start, ends[-1]


def _end_of(clip: Clip) -> float:
    return round(clip.start + clip.duration, 9)  # Rounded, so that a span which was cut at 12.3 s ends there again.
