"""Choosing validation clips where the corpus does not."""

from audiotrain.corpus.clip import Clip

FEWEST_TO_SPARE_ONE = 5


def assign_splits(clips: list[Clip], valid_fraction: float) -> list[str]:
    """Give every clip a split, keeping those it has, and return notes on what was chosen.

    A recording's side depends on its content alone. So adding or renaming files moves no other clip, and
    segments and duplicates stay together. The exception is a corpus so small that no recording falls in the
    validation share: there the nearest one stands in.
    """
    notes = []
    if clips and all(clip.split not in ("", "train") for clip in clips):
        notes.append("the corpus has no training split, so its clips are split anew")
        for clip in clips:
            clip.split = ""
    if not any(clip.split == "valid" for clip in clips) and valid_fraction:
        draws = {clip.recording for clip in clips if clip.split != "test"}
        bound = int(valid_fraction * 2**128).to_bytes(16)
        held = {draw for draw in draws if draw < bound}
        if len(draws) < FEWEST_TO_SPARE_ONE:
            held = set()
        elif not held or held == draws:
            held = {min(draws)}
        for clip in clips:
            if clip.recording in held and clip.split != "test":
                clip.split = "valid"
    for clip in clips:
        clip.split = clip.split or "train"
    trained = {clip.recording for clip in clips if clip.split == "train"}
    if shared := sum(clip.split == "valid" and clip.recording in trained for clip in clips):
        notes.append(f"validation clips whose recording is also trained on: {shared:,}; their loss will flatter")
    return notes
