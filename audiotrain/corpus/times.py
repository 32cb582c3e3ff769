"""Which stretch of its file a clip is, once the file's length and silences are known."""

import os

from audiotrain.corpus.audio_info import AudioInfo
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import FROM_THE_START, times_in
from audiotrain.corpus.reading import Reading

SLACK_SECONDS = 0.2  # Decoders disagree by this much on an MP3's length.
ROUNDING_SECONDS = 0.06
LONG_SILENCE_SECONDS = 0.7
KEPT_SILENCE_SECONDS = 0.15


def settle_times(clip: Clip, file_seconds: float, reading: Reading) -> None:
    """Published tables often say where a clip was cut from, though its file holds only the clip."""
    if FROM_THE_START in clip.tags:
        clip.tags = {name: value for name, value in clip.tags.items() if name != FROM_THE_START}
        if 0 < clip.duration < file_seconds - ROUNDING_SECONDS:
            clip.end = clip.duration
            clip.duration = 0.0
    if clip.end is not None:
        is_already_cut = _is_whole_file(clip.start, clip.end, file_seconds)
    else:
        times = None if clip.is_segment else times_in(clip.tags)
        if times is None:
            return
        clip.start, clip.end = times
        is_already_cut = _is_whole_file(*times, file_seconds) or clip.start >= file_seconds
    if is_already_cut:
        clip.start = 0.0
        clip.end = None
        name = os.path.basename(clip.path)
        reading.note(f"files that end before their times are taken as already cut, such as {name}", topic="cut")


def silence_at_ends(clip: Clip, facts: AudioInfo, trim: bool) -> str:
    """Describe a long silence round a whole file's speech, if there is one. With `trim`, the clip leaves it out."""
    before = facts.silence_before
    after = facts.silence_after
    if clip.is_segment or max(before, after) < LONG_SILENCE_SECONDS:
        return ""
    detail = f"{before:.1f} s before the speech and {after:.1f} s after it"
    if not trim:
        return detail
    clip.start = round(max(before - KEPT_SILENCE_SECONDS, 0.0), 3)
    clip.end = round(facts.frames / facts.rate - max(after - KEPT_SILENCE_SECONDS, 0.0), 3)
    return f"{detail} are left out (datasource.trim_silence=false keeps them)"


def _is_whole_file(start: float, end: float, file_seconds: float) -> bool:
    return end > file_seconds + SLACK_SECONDS and abs(end - start - file_seconds) <= SLACK_SECONDS
