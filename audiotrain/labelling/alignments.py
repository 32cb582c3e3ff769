"""Aligning a corpus's transcripts to its audio, once for all runs on it."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from audiotrain import audio, console
from audiotrain.audio.pitch import track_pitch
from audiotrain.cache_store import Store, key_of, locked
from audiotrain.corpus.clip import Clip
from audiotrain.labelling.cepstra import FRAMES_PER_SECOND, RATE, STEP, cepstra_of
from audiotrain.text.phones import COMMA, GAP, Phone, phones_of

METHOD = 1  # Raise it when aligning changes its result.
FITTED_SECONDS = 3600  # More does not improve a few hundred Gaussians.
REFERENCE_HZ = 150.0
MIN_PAUSE_SECONDS = 0.1  # Between words. A shorter silence is a part of the next sound.
SILENCE_BEFORE_SECONDS = 0.06  # Of a clip's ends, only this much is kept.
SILENCE_AFTER_SECONDS = 0.12


class Alignment(NamedTuple):
    """When a clip's phones are spoken. Where the speaker paused between words, there is a comma."""

    phones: list[Phone]
    edges: np.ndarray  # In seconds: where each phone but the gaps starts, and where the last ends.
    semitones: np.ndarray  # The mean pitch of each of those, from REFERENCE_HZ.
    misfit: str  # Why the words do not fit the audio, or nothing if they do.


class _Record(NamedTuple):
    """What the cache keeps of a clip. The lists have a value for every phone, and durations are in frames."""

    durations: list[int]
    semitones: list[float]
    misfit: str


def align_corpus(clips: Sequence[Clip], scripts: Sequence[str], cache: Path) -> list[Alignment]:
    """Fit an aligner on these clips, and align each. The result is cached.

    `scripts` are their words in a voice's symbols, and each must have a sound.
    """
    if not clips:
        return []
    # By content, so that neither names nor order matter.
    contents = [
        (clip.digest, clip.start, clip.duration, clip.speaker, text) for clip, text in zip(clips, scripts, strict=True)
    ]
    order = sorted(range(len(clips)), key=contents.__getitem__)
    key = key_of(METHOD, sorted(contents))
    phones = [phones_of(script) for script in scripts]

    store = Store(cache / "alignments")
    with locked(store.folder):
        place = store.locate([key])[0]
        if place["shard"] >= 0:
            records = [_Record(*fields) for fields in json.loads(bytes(store.read(place)))]
        else:
            with audio.reading_forward():
                records = _align([clips[index] for index in order], [phones[index] for index in order])
            with store.appending() as put:
                put({key: json.dumps(records).encode()})
    by_index = dict(zip(order, records, strict=True))
    return [_alignment(phones[index], by_index[index]) for index in range(len(clips))]


def _align(clips: Sequence[Clip], phones: Sequence[list[Phone]]) -> list[_Record]:
    from audiotrain.labelling.aligner import ROUNDS, Aligner, Utterance, misfits  # numba is slow to import.

    stride = math.ceil(sum(clip.duration for clip in clips) / FITTED_SECONDS)
    fitted_on = range(0, len(clips), stride)
    as_stored = sorted(range(len(clips)), key=lambda index: clips[index].place_in_shard)
    heard = {index: cepstra_of(_samples(clips[index])) for index in as_stored if index in fitted_on}
    voices = _mean_features([clips[index].speaker for index in heard], list(heard.values()))

    def utterance(index: int, features: np.ndarray, is_loud: np.ndarray) -> Utterance:
        voice = voices.get(clips[index].speaker, features[is_loud].mean(0))
        return Utterance(features - voice, is_loud, phones[index])

    aligner = Aligner({phone.symbol for row in phones for phone in row if not phone.is_pause})
    with console.progress("Fitting the aligner", ROUNDS) as advance:
        aligner.fit([utterance(index, *heard[index]) for index in fitted_on], advance)

    fits = {}
    records = {}
    with console.progress("Aligning", len(clips)) as advance:
        for index in as_stored:
            samples = _samples(clips[index])
            fits[index] = aligner.align(utterance(index, *cepstra_of(samples)))
            records[index] = _record(samples, fits[index].durations, len(phones[index]))
            advance(1)

    for index in np.flatnonzero(misfits([fits[index] for index in range(len(clips))])).tolist():
        reason = records[index].misfit or "they match it far worse than other clips' words do"
        records[index] = records[index]._replace(misfit=reason)
    return [records[index] for index in range(len(clips))]


def _samples(clip: Clip) -> np.ndarray:
    samples = clip.read(RATE)
    return np.pad(samples, (0, -len(samples) % STEP))


def _mean_features(speakers: list[str], heard: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, np.ndarray]:
    """Of each speaker's speech. Without it, voices and microphones are alike enough to share a model."""
    speech = defaultdict(list)
    for speaker, (features, is_loud) in zip(speakers, heard, strict=True):
        speech[speaker].append(features[is_loud])
    return {speaker: np.concatenate(frames).mean(0) for speaker, frames in speech.items()}


def _record(samples: np.ndarray, durations: np.ndarray | None, phone_count: int) -> _Record:
    semitones = 12 * np.log2(track_pitch(samples, RATE, STEP).hertz / REFERENCE_HZ)
    misfit = ""
    if durations is None:
        misfit = "there are too many for its length"
        durations = np.diff(np.linspace(0, len(semitones), phone_count + 1).astype(int))
    ends = np.cumsum(durations)
    starts = np.minimum(ends - durations, len(semitones) - 1)
    means = [semitones[start : max(end, start + 1)].mean() for start, end in zip(starts, ends, strict=True)]
    return _Record(durations.tolist(), np.round(means, 2).tolist(), misfit)


def _alignment(written: list[Phone], record: _Record) -> Alignment:
    ends = np.cumsum(record.durations) / FRAMES_PER_SECOND
    phones = []
    kept = []
    for index, phone in enumerate(written):
        is_heard_pause = phone.symbol == GAP and record.durations[index] >= MIN_PAUSE_SECONDS * FRAMES_PER_SECOND
        phones.append(Phone(COMMA) if is_heard_pause else phone)
        if phones[-1].symbol != GAP:
            kept.append(index)

    edges = np.concatenate([[0], ends[kept]])
    edges[0] = max(edges[1] - SILENCE_BEFORE_SECONDS, 0)
    edges[-1] = min(edges[-2] + SILENCE_AFTER_SECONDS, edges[-1])
    return Alignment(phones, edges, np.array(record.semitones)[kept], record.misfit)
