"""The noise and reverberation of a speech corpus: measuring each clip, and cleaning those that need it into the cache.

The result depends only on the clips' content and speakers, not on their names, order or split, so a resumed run hears
the same audio. A cleaned copy is a FLAC file inside a cache shard, and is read as a member of any other shard is.
"""

import hashlib
import io
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache as memoised
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np
import soundfile

from audiotrain import audio
from audiotrain.audio.cleaning import clean, fit_echo_filter
from audiotrain.audio.room import WEIGHTS, Room, measure_room, pooled
from audiotrain.corpus import grouped
from audiotrain.corpus.audio_info import check_unchanged, stamp_of
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, RoomReport, cached_entries, disk_cached
from audiotrain.utils.cache_store import Store, key_of

METHOD = 1  # Part of the cache keys. Raise it when measuring or cleaning changes its result.
CLIPS_SAMPLED = 200  # Where nothing is cleaned, these stand for the corpus.
MEASURED_SECONDS = 20  # Of each clip.
FITTED_SECONDS = 180  # Of each speaker, for the echo filter.
# How far the measurement of a 1 s clip may be off: the slow end of a lone word resembles an echo. The doubt shrinks in
# proportion to a clip's length.
DOUBT_DB = 14.0


def with_room(corpus: Corpus, cleaning: bool | Literal["auto"], cache: Path) -> Corpus:
    """The corpus with its `room` report, and with a `cleaned` copy on each clip that `datasource.clean` asks for.

    A test set is left as it is. `reviewed` clips count too, so that a run's stored list gives what its data gave.
    """
    if not cleaning:
        return replace(corpus, room=_sampled_report(corpus.clips, cache))
    everything = list(corpus.clips)
    clips = list({id(clip): clip for clip in everything + corpus.reviewed if clip.split != "test"}.values())
    measured = _measured(clips, cache)
    judged = zip(clips, _judged(clips, measured), strict=True)
    needy = [(clip, room) for clip, room in judged if cleaning is True or _is_flawed(room)]
    chosen = [clip for clip, _ in needy]
    copies = _cleaned_copies(chosen, [clip for clip, room in needy if room.is_reverberant], cache)
    new = {id(clip): replace(clip, cleaned=copy) for clip, copy in zip(chosen, copies, strict=True)}
    everything, reviewed = ([new.get(id(clip), clip) for clip in some] for some in (everything, corpus.reviewed))
    return replace(corpus, clips=everything, reviewed=reviewed, room=_report(clips, measured, len(chosen)))


def _is_flawed(room: Room) -> bool:
    return room.is_noisy or room.is_reverberant


@disk_cached
def _sampled_report(clips: Sequence[Clip], cache: Path) -> RoomReport | None:
    sample = [clip for clip in clips[:: math.ceil(len(clips) / CLIPS_SAMPLED) or 1] if clip.split != "test"]
    return _report(sample, _measured(sample, cache), cleaned=0)


def _report(clips: list[Clip], measured: list[Room], cleaned: int) -> RoomReport | None:
    if not clips:
        return None
    rooms = _judged(clips, measured)
    noisy = list(compress(measured, (room.is_noisy for room in rooms)))
    reverberant = list(compress(measured, (room.is_reverberant for room in rooms)))
    flawed = [clip.path for clip, room in zip(clips, rooms, strict=True) if _is_flawed(room)]
    return {
        "measured": len(clips),
        "noisy": len(noisy),
        "snr": round(pooled(noisy or measured).snr, 1),
        "reverberant": len(reverberant),
        "c50": round(pooled(reverberant or measured).c50, 1),
        "cleaned": cleaned,
        "files": list(dict.fromkeys(flawed)),
    }


def _measured(clips: list[Clip], cache: Path) -> list[Room]:
    def entry(clip: Clip) -> bytes:
        return json.dumps(measure_room(_read(clip, MEASURED_SECONDS), clip.sample_rate)).encode()

    store = Store(cache / "rooms")
    places = cached_entries(store, list(map(_key, clips)), clips, entry, "Measuring the room")
    return [Room(*json.loads(bytes(store.read(place)))) for place in places]


def _judged(clips: list[Clip], measured: list[Room]) -> list[Room]:
    """Each clip's room, moved towards that of the speaker's clips together as far as chance could explain."""
    by_speaker = grouped(zip(clips, measured, strict=True), lambda pair: pair[0].speaker)
    usual = {speaker: pooled(sorted(room for _, room in pairs)) for speaker, pairs in by_speaker.items()}
    judged = []
    for clip, room in zip(clips, measured, strict=True):
        own, doubt = np.array(room[:2]), DOUBT_DB / min(clip.duration, MEASURED_SECONDS)
        judged.append(Room(*np.clip(usual[clip.speaker][:2], own - doubt, own + doubt).tolist()))
    return judged


def _cleaned_copies(clips: list[Clip], reverberant: list[Clip], cache: Path) -> list[Clip]:
    """For each clip, a clip of the same length and labels that reads the cleaned audio."""
    fitted_on = {}
    for session, members in grouped(reverberant, _session).items():
        stride = math.ceil(math.fsum(min(clip.duration, MEASURED_SECONDS) for clip in members) / FITTED_SECONDS)
        fitted_on[session] = sorted(members, key=_key)[::stride]
    filter_keys = {session: key_of(list(map(_key, members))) for session, members in fitted_on.items()}

    @memoised
    def echo_filter(session: tuple[str, int]) -> np.ndarray | None:
        if session not in fitted_on:
            return None
        return fit_echo_filter((_read(clip, MEASURED_SECONDS) for clip in fitted_on[session]), session[1])

    def flac(clip: Clip) -> bytes:
        file = io.BytesIO()
        samples = clean(_read(clip, clip.duration), clip.sample_rate, echo_filter(_session(clip)))
        soundfile.write(file, samples, clip.sample_rate, "PCM_24", format="FLAC")
        return file.getvalue()

    store = Store(cache / "cleaned")
    keys = [key_of(_key(clip), filter_keys.get(_session(clip))) for clip in clips]
    places = cached_entries(store, keys, clips, flac, "Cleaning")
    copies = []
    for clip, key, (shard, offset, size, _) in zip(clips, keys, places.tolist(), strict=True):
        member = audio.Member(str(store.shards[shard].with_suffix(".data")), f"{key.hex()}.flac", offset, size)
        whole = replace(clip, start=0.0, end=None, channel=None)
        copies.append(replace(whole, member=member, stamp=stamp_of(member), digest=key))
    return copies


def _read(clip: Clip, seconds: float) -> np.ndarray:
    samples = clip.read(clip.sample_rate, samples=round(min(seconds, clip.duration) * clip.sample_rate))
    check_unchanged(clip)  # Or the result would be stored under the old content's key.
    return samples


def _session(clip: Clip) -> tuple[str, int]:
    """Clips that are equal in this are taken to come from one room."""
    return clip.speaker, clip.sample_rate


def _key(clip: Clip) -> bytes:
    return key_of(METHOD, _weights_digest(), clip.digest, clip.start, clip.duration)


@memoised
def _weights_digest() -> str:
    return hashlib.sha256(WEIGHTS.read_bytes()).hexdigest()
