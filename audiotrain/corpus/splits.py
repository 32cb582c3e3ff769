"""Choosing validation clips where the corpus does not."""

from collections import Counter
from itertools import accumulate

from audiotrain.corpus.clip import Clip

FEWEST_TO_SPARE_ONE = 5
OVERLAP_SECONDS = 0.5  # Cutters pad their segments by less.
DIGEST_BYTES = 16


def assign_splits(clips: list[Clip], valid_fraction: float, may_divide: bool = True) -> list[str]:
    """Give every clip a split, keeping those it has, and return notes on what was chosen.

    A recording's side depends on its content alone. So adding or renaming files moves no other clip, and
    segments and duplicates stay together. The exception is a corpus so small that no recording falls in the
    validation share: there the nearest one stands in. Where there are too few to spare one, and it `may_divide` one,
    the end of the one with the most segments is held out.
    """
    notes = []
    stretch = []
    if clips and not any(clip.split in ("", "train") for clip in clips):
        notes.append("the corpus has no training split, so its clips are split anew")
        for clip in clips:
            clip.split = ""
    if valid_fraction and not any(clip.split == "valid" for clip in clips):
        usable = [clip for clip in clips if clip.split != "test"]
        if len({clip.recording for clip in usable}) >= FEWEST_TO_SPARE_ONE:
            _hold_out(usable, valid_fraction)
        elif may_divide:
            stretch = _hold_out_stretch(usable, valid_fraction)
    for clip in clips:
        clip.split = clip.split or "train"

    leaked = _count_leaked(clips)
    if stretch:
        notes.append(
            f"too few recordings to spare one, so {stretch[0].path} is held out from {stretch[0].start:g} s on"
        )
    elif leaked:
        notes.append(f"validation clips whose recording is also trained on: {leaked:,}; their loss will flatter")
    return notes


def _hold_out(clips: list[Clip], valid_fraction: float) -> None:
    recordings = {clip.recording for clip in clips}
    # Digests are spread evenly, so this share of them sorts below the bound.
    bound = int(valid_fraction * 256**DIGEST_BYTES).to_bytes(DIGEST_BYTES)
    held_out = {recording for recording in recordings if recording < bound}
    if not held_out or held_out == recordings:
        held_out = {min(recordings)}
    for clip in clips:
        if clip.recording in held_out:
            clip.split = "valid"


def _hold_out_stretch(clips: list[Clip], valid_fraction: float) -> list[Clip]:
    """The last segments of one recording, from a place that no segment spans. There may be none."""
    if not clips:
        return []
    ((recording, _),) = Counter(clip.recording for clip in clips).most_common(1)
    segments = sorted((clip for clip in clips if clip.recording == recording), key=lambda clip: clip.start)
    if len(segments) < FEWEST_TO_SPARE_ONE:
        return []
    ends_so_far = list(accumulate((clip.start + clip.duration for clip in segments), max))
    wanted = max(round(valid_fraction * len(clips)), 1)
    sizes = range(1, len(segments) // 2 + 1)
    clean_sizes = [size for size in sizes if ends_so_far[-size - 1] <= segments[-size].start + OVERLAP_SECONDS]
    if not clean_sizes:
        return []
    stretch = segments[-min(clean_sizes, key=lambda size: abs(size - wanted)) :]
    for clip in stretch:
        clip.split = "valid"
    return stretch


def _count_leaked(clips: list[Clip]) -> int:
    trained_on = {clip.recording for clip in clips if clip.split == "train"}
    return sum(clip.recording in trained_on for clip in clips if clip.split == "valid")
