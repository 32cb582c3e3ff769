"""What the aligner hears: mel cepstra and their rates of change, every 10 ms."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.fft import dct, rfft

from audiotrain import audio
from audiotrain.audio.pitch import track_pitch
from audiotrain.corpus.clip import Clip
from audiotrain.text.phones import COMMA, GAP, Phone, phones_of
from audiotrain.utils import console
from audiotrain.utils.cache_store import Store, key_of, locked

RATE = 16000
STEP = 160
WINDOW = 400
FFT = 512
MELS = 32
CEPSTRA = 13
FRAMES_PER_SECOND = RATE // STEP
PRE_EMPHASIS = 0.97
RANGE_DB = 65  # Anything quieter than this, below a clip's loudest, is the same silence.
SPEECH_DB = 30  # Anything louder than this, below its loudest frame, is no pause.
OVER_NOISE_DB = 6  # Unless it is this near to the clip's noise.


def cepstra_of(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[frames, 3 * CEPSTRA] features that do not depend on the clip's level, and which frames are loud."""
    emphasised = samples - PRE_EMPHASIS * np.roll(samples, 1)
    padded = np.pad(emphasised, (WINDOW - STEP) // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::STEP]
    power = np.abs(rfft(frames * np.hanning(WINDOW).astype(np.float32), FFT)) ** 2 @ _mel_filters()
    power /= max(power.max(), 1e-20)

    cepstra = dct(np.log(power + 10 ** (-RANGE_DB / 10)), norm="ortho")[:, :CEPSTRA]
    slopes = _slope(cepstra)
    decibels = 10 * np.log10(power.sum(1) + 1e-12)
    over_noise = min(np.percentile(decibels, 5) + OVER_NOISE_DB, decibels.max() - SPEECH_DB / 2)
    is_loud = decibels >= max(decibels.max() - SPEECH_DB, over_noise)
    return np.hstack([cepstra, slopes, _slope(slopes)]).astype(np.float32), is_loud


def _slope(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, ((2, 2), (0, 0)), mode="edge")
    return (2 * (padded[4:] - padded[:-4]) + padded[3:-1] - padded[1:-3]) / 10


@cache
def _mel_filters() -> np.ndarray:
    """[bins, MELS]"""
    mels = np.log1p(np.fft.rfftfreq(FFT, 1 / RATE) / 700)
    places = mels / mels[-1] * (MELS + 1) - 1
    return np.maximum(1 - np.abs(places[:, None] - np.arange(MELS)), 0).astype(np.float32)


METHOD = 1  # Raise it when aligning changes its result.
FITTED_SECONDS = 3600  # More does not improve a few hundred Gaussians.
MIN_SPEAKER_SECONDS = 20  # A speaker with this much audio has an aligner of their own.
FITTED_SPEAKER_SECONDS = 180  # Of each speaker, where there are too many to share out FITTED_SECONDS.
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


def align_corpus(
    clips: Sequence[Clip], scripts: Sequence[str], cache: Path, by_speaker: bool = True
) -> list[Alignment]:
    """Fit an aligner on these clips, and align each. The result is cached.

    `scripts` are their words in a voice's symbols, and each must have a sound. `by_speaker` adapts the aligner to
    each speaker, and compares a clip's fit only with that speaker's other clips.
    """
    if not clips:
        return []
    # By content, so that neither names nor order matter.
    contents = [
        (clip.digest, clip.start, clip.duration, clip.speaker, text) for clip, text in zip(clips, scripts, strict=True)
    ]
    order = sorted(range(len(clips)), key=contents.__getitem__)
    groups = _speaker_groups([clips[index] for index in order], MIN_SPEAKER_SECONDS if by_speaker else math.inf)
    key = key_of(METHOD, sorted(contents), *(["by speaker"] if len(groups) > 1 else []))
    phones = [phones_of(script) for script in scripts]

    store = Store(cache / "alignments")
    with locked(store.folder):
        place = store.locate([key])[0]
        if place["shard"] >= 0:
            records = [_Record(*fields) for fields in json.loads(bytes(store.read(place)))]
        else:
            with audio.reading_forward():
                records = _align([clips[index] for index in order], [phones[index] for index in order], groups)
            with store.appending() as put:
                put({key: json.dumps(records).encode()})
    by_index = dict(zip(order, records, strict=True))
    return [_alignment(phones[index], by_index[index]) for index in range(len(clips))]


def _speaker_groups(clips: Sequence[Clip], min_seconds: float) -> dict[str | None, list[int]]:
    """Each speaker's clips, by index. Speakers with too little audio for an aligner of their own are under None."""
    seconds: dict[str, float] = defaultdict(float)
    for clip in clips:
        seconds[clip.speaker] += clip.duration
    groups = defaultdict(list)
    for index, clip in enumerate(clips):
        groups[clip.speaker if seconds[clip.speaker] >= min_seconds else None].append(index)
    return groups


def _sample(clips: Sequence[Clip], indices: list[int], seconds: float) -> list[int]:
    """Evenly spaced indices, whose clips last about that long at most."""
    return indices[:: math.ceil(sum(clips[index].duration for index in indices) / seconds)]


def _align(clips: Sequence[Clip], phones: Sequence[list[Phone]], groups: dict[str | None, list[int]]) -> list[_Record]:
    from audiotrain.labelling.aligner import ROUNDS, Aligner, Utterance, misfits  # numba is slow to import.

    seconds = max(FITTED_SECONDS / len(groups), FITTED_SPEAKER_SECONDS)
    fitted_on = {speaker: _sample(clips, indices, seconds) for speaker, indices in groups.items()}
    sampled = set().union(*fitted_on.values())
    as_stored = sorted(range(len(clips)), key=lambda index: clips[index].place_in_shard)
    heard = {index: cepstra_of(_samples(clips[index])) for index in as_stored if index in sampled}
    voices = _mean_features([clips[index].speaker for index in heard], list(heard.values()))

    def utterance(index: int, features: np.ndarray, is_loud: np.ndarray) -> Utterance:
        voice = voices.get(clips[index].speaker, features[is_loud].mean(0))
        return Utterance(features - voice, is_loud, phones[index])

    symbols = {phone.symbol for row in phones for phone in row if not phone.is_pause}
    shared = Aligner(symbols)
    own = {speaker: Aligner(symbols) for speaker in groups if speaker is not None and len(groups) > 1}
    with console.progress("Fitting the aligner", ROUNDS * (1 + len(own))) as advance:
        everyone = _sample(clips, sorted(sampled), FITTED_SECONDS) if own else sorted(sampled)
        shared.fit([utterance(index, *heard[index]) for index in everyone], advance)
        for speaker, aligner in own.items():
            aligner.fit([utterance(index, *heard[index]) for index in fitted_on[speaker]], advance, start=shared)

    fits = {}
    records = {}
    with console.progress("Aligning", len(clips)) as advance:
        for index in as_stored:
            samples = _samples(clips[index])
            fits[index] = own.get(clips[index].speaker, shared).align(utterance(index, *cepstra_of(samples)))
            records[index] = _record(samples, fits[index].durations, len(phones[index]))
            advance(1)

    for indices in groups.values():
        for index in compress(indices, misfits([fits[index] for index in indices])):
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
