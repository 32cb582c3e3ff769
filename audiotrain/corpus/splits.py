"""Choosing validation clips where the corpus does not."""

from audiotrain.corpus.clip import Clip

FEWEST_TO_SPARE_ONE = 5
DIGEST_BYTES = 16


def assign_splits(clips: list[Clip], valid_fraction: float) -> list[str]:
    """Give every clip a split, keeping those it has, and return notes on what was chosen.

    A recording's side depends on its content alone. So adding or renaming files moves no other clip, and
    segments and duplicates stay together. The exception is a corpus so small that no recording falls in the
    validation share: there the nearest one stands in.
    """
    notes = []
    if clips and not any(clip.split in ("", "train") for clip in clips):
        notes.append("the corpus has no training split, so its clips are split anew")
        for clip in clips:
            clip.split = ""
    if valid_fraction and not any(clip.split == "valid" for clip in clips):
        _hold_out([clip for clip in clips if clip.split != "test"], valid_fraction)
    for clip in clips:
        clip.split = clip.split or "train"

    leaked = _count_leaked(clips)
    if leaked:
        notes.append(f"validation clips whose recording is also trained on: {leaked:,}; their loss will flatter")
    return notes


def _hold_out(clips: list[Clip], valid_fraction: float) -> None:
    recordings = {clip.recording for clip in clips}
    if len(recordings) < FEWEST_TO_SPARE_ONE:
        return
    # Digests are spread evenly, so this share of them sorts below the bound.
    bound = int(valid_fraction * 256**DIGEST_BYTES).to_bytes(DIGEST_BYTES)
    held_out = {recording for recording in recordings if recording < bound}
    if not held_out or held_out == recordings:
        held_out = {min(recordings)}
    for clip in clips:
        if clip.recording in held_out:
            clip.split = "valid"


def _count_leaked(clips: list[Clip]) -> int:
    trained_on = {clip.recording for clip in clips if clip.split == "train"}
    return sum(clip.recording in trained_on for clip in clips if clip.split == "valid")
