"""The beats of a corpus's clips, tracked once into the cache, and how much of the corpus has a clear beat."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TypedDict

import numpy as np

from audiotrain import audio
from audiotrain.audio.beats import BEAT_RECORD, METHOD, RATE, SHORTEST_SECONDS, track_beats
from audiotrain.corpus.audio_info import check_unchanged
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import cached_entries, disk_cached, seconds_of
from audiotrain.text.captions import caption, meter_in_caption, tempo_in_caption
from audiotrain.utils.cache_store import Store, key_of

STORE = "beats"
# A report is made from an even sample of at most this much.
CLIPS_SAMPLED = 200
SECONDS_SAMPLED = 2 * 3600
NO_BEAT = np.zeros(1, BEAT_RECORD).tobytes()  # It begins every entry, because a store cannot map an empty file.


class BeatReport(TypedDict):
    measured: int  # Clips.
    sampled: bool  # Whether those are only some of the clips.
    share: float  # Of their duration, with a clear beat.
    bpm: list[int]  # The range that holds nine tenths of the beats. Empty if there are none.


def beat_key(clip: Clip) -> bytes:
    return key_of(METHOD, clip.digest, clip.start, clip.duration, *_stated(clip))


def beat_entry(clip: Clip) -> bytes:
    """A clip's beats as the cache holds them."""
    if clip.duration < SHORTEST_SECONDS:
        return NO_BEAT
    with closing(audio.stream(clip.ref, RATE, clip.start, clip.channel)) as blocks:
        beats = track_beats(audio.first_samples(blocks, round(clip.duration * RATE)), *_stated(clip))
    check_unchanged(clip)
    return NO_BEAT + beats.tobytes()


def beats_in(entry: bytes | memoryview) -> np.ndarray:
    return np.frombuffer(entry, BEAT_RECORD)[1:]


def beats_of(clips: Sequence[Clip], cache: Path) -> list[np.ndarray]:
    """Each clip's `BEAT_RECORD`s, in seconds from the clip's start."""
    store = Store(cache / STORE)
    places = cached_entries(store, list(map(beat_key, clips)), clips, beat_entry, "Tracking beats")
    return [beats_in(store.read(place)) for place in places]


@disk_cached
def beat_report(clips: Sequence[Clip], cache: Path) -> BeatReport:
    stride = math.ceil(max(len(clips) / CLIPS_SAMPLED, seconds_of(clips) / SECONDS_SAMPLED, 1))
    sample = list(clips[::stride])
    tracked = list(zip(sample, beats_of(sample, cache), strict=True))
    periods = np.concatenate([np.zeros(0), *(beats["period"] for _, beats in tracked)])
    seconds = sum(np.minimum(beats["period"], clip.duration - beats["time"]).sum() for clip, beats in tracked)
    return {
        "measured": len(sample),
        "sampled": len(sample) < len(clips),
        "share": min(float(seconds) / (seconds_of(sample) or 1), 1.0),
        "bpm": [round(bpm) for bpm in np.percentile(60 / periods, [5, 95])] if len(periods) else [],
    }


def describe_beat(report: BeatReport) -> str:
    audio_name = f"a sample of {report['measured']:,} clips" if report["sampled"] else "the audio"
    if not report["bpm"]:
        return f"none of {audio_name} has a clear beat, so it trains without a beat grid"
    tempos = " to ".join(map(str, dict.fromkeys(report["bpm"])))
    share = max(round(100 * report["share"]), 1)
    rest = "; the rest trains without a beat grid" if share < 100 else ""
    return f"{share}% of {audio_name} has a clear beat, mostly at {tempos} bpm{rest}"


def _stated(clip: Clip) -> tuple[float | None, int | None]:
    """The tempo and the beats in a bar that a clip's caption and tags state."""
    text = caption(clip.text, clip.tags)
    meter = meter_in_caption(f"{text}, {clip.tags.get('meter', '')}")
    return tempo_in_caption(text), meter.quarter_beats if meter else None
