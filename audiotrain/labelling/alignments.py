"""Aligning a corpus's transcripts with its audio. The result is cached, and needs neither torch nor a download."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.fft import dct, rfft

from audiotrain import audio
from audiotrain.audio.pitch import REFERENCE_HZ, track_pitch
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import as_heard
from audiotrain.text.phones import COMMA, GAP, Phone, phones_of
from audiotrain.utils import console
from audiotrain.utils.cache_store import Store, key_of, locked

if TYPE_CHECKING:
    from audiotrain.labelling.aligner import Aligner, Utterance

# The aligner's features: MFCCs with their deltas, every 10 ms.
RATE = 16000
STEP = 160
WINDOW = 400
FFT = 512
MELS = 32
CEPSTRA = 13
FRAMES_PER_SECOND = RATE // STEP
PRE_EMPHASIS = 0.97
RANGE_DB = 65  # The dynamic range below a clip's peak. Anything quieter is the same silence.
SPEECH_DB = 30  # A frame within this of the clip's loudest frame is loud,
OVER_NOISE_DB = 6  # unless it is also within this of the clip's noise floor.


def _mfccs(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[frames, 3 * CEPSTRA] features that do not depend on the clip's level, and a [frames] mask of loud frames."""
    emphasised = samples - PRE_EMPHASIS * np.roll(samples, 1)
    padded = np.pad(emphasised, (WINDOW - STEP) // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::STEP]
    power = np.abs(rfft(frames * np.hanning(WINDOW).astype(np.float32), FFT)) ** 2 @ _mel_filters()
    power /= max(power.max(), 1e-20)

    cepstra = dct(np.log(power + 10 ** (-RANGE_DB / 10)), norm="ortho")[:, :CEPSTRA]
    deltas = _deltas(cepstra)
    decibels = 10 * np.log10(power.sum(1) + 1e-12)
    over_noise = min(np.percentile(decibels, 5) + OVER_NOISE_DB, decibels.max() - SPEECH_DB / 2)
    is_loud = decibels >= max(decibels.max() - SPEECH_DB, over_noise)
    return np.hstack([cepstra, deltas, _deltas(deltas)]).astype(np.float32), is_loud


def _deltas(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, ((2, 2), (0, 0)), mode="edge")
    return (2 * (padded[4:] - padded[:-4]) + padded[3:-1] - padded[1:-3]) / 10


@cache
def _mel_filters() -> np.ndarray:
    """[bins, MELS]"""
    mels = np.log1p(np.fft.rfftfreq(FFT, 1 / RATE) / 700)
    places = mels / mels[-1] * (MELS + 1) - 1
    return np.maximum(1 - np.abs(places[:, None] - np.arange(MELS)), 0).astype(np.float32)


BASE_ALIGNER = Path(__file__).parent.parent / "weights/base_voice/aligner.npz"
METHOD = 1  # Part of the cache key. Increment it when a change to the aligner alters its results.
FITTED_SECONDS = 3600  # More does not improve a few hundred Gaussians.
MIN_SPEAKER_SECONDS = 20  # A speaker with this much audio gets a separately adapted aligner.
FITTED_SPEAKER_SECONDS = 180  # The minimum per speaker, when FITTED_SECONDS is shared among many.
MIN_PAUSE_SECONDS = 0.1  # Between words. A shorter silence is a part of the next sound.
SILENCE_BEFORE_SECONDS = 0.06  # The silence that is kept at each end of a clip.
SILENCE_AFTER_SECONDS = 0.12


class Alignment(NamedTuple):
    """When each phone of a clip is spoken. A pause between two words appears as a comma."""

    phones: list[Phone]
    edges: np.ndarray  # In seconds: the start of each phone except `GAP`, and then the end of the last.
    semitones: np.ndarray  # The mean pitch of each of those phones, relative to REFERENCE_HZ.
    misfit: str  # Why the transcript does not fit the audio, or "" if it does.


# A clip's cached alignment: each phone's duration in frames, each phone's pitch in semitones, and `Alignment.misfit`.
Record = tuple[list[int], list[float], str]
Groups = dict[str | None, list[int]]  # The clips of each speaker. Those of speakers with little audio are under None.


def align_corpus(
    clips: Sequence[Clip], transcripts: Sequence[str], cache: Path, by_speaker: bool = True, from_base: bool = False
) -> list[Alignment]:
    """Train an aligner on these clips and align each of them.

    `transcripts` are in a voice's symbols, and each must have at least one phone. `by_speaker` adapts the aligner to
    each speaker, and compares a clip's fit only with the same speaker's other clips. `from_base` adapts the base
    voice's aligner, which knows only phonemes, and needs far less audio than a flat start.
    """
    if not clips:
        return []
    clips = as_heard(clips)
    # The key depends on content alone, and not on file names or order.
    contents = [
        (clip.digest, clip.start, clip.duration, clip.speaker, text)
        for clip, text in zip(clips, transcripts, strict=True)
    ]
    order = sorted(range(len(clips)), key=contents.__getitem__)
    clips = [clips[index] for index in order]
    phones = [phones_of(transcripts[index]) for index in order]
    seconds: dict[str, float] = defaultdict(float)
    for clip in clips:
        seconds[clip.speaker] += clip.duration
    groups: Groups = defaultdict(list)
    for index, clip in enumerate(clips):
        groups[clip.speaker if by_speaker and seconds[clip.speaker] >= MIN_SPEAKER_SECONDS else None].append(index)
    key = key_of(METHOD, sorted(contents), *(["by speaker"] if len(groups) > 1 else []))
    if from_base:
        key = key_of(key, BASE_ALIGNER.read_bytes())

    store = Store(cache / "alignments")
    with locked(store.folder):
        stored = store.get(key)
        if stored is None:
            with audio.reading_forward():
                stored = store.put(key, json.dumps(_align(clips, phones, groups, from_base)).encode())
    records = json.loads(bytes(stored))
    return [_alignment(phones[place], *records[place]) for place in np.argsort(order)]


def _sample(clips: Sequence[Clip], indices: list[int], seconds: float) -> list[int]:
    """An evenly spaced subset of `indices` whose clips last at most about `seconds`."""
    return indices[:: math.ceil(sum(clips[index].duration for index in indices) / seconds)]


class _Features:
    """The aligner's input for a corpus's clips. That of the `sampled` clips, which aligners are fitted on, is kept."""

    def __init__(self, clips: Sequence[Clip], phones: Sequence[list[Phone]], sampled: set[int]) -> None:
        self._clips = clips
        self._phones = phones
        self.symbols = {phone.symbol for row in phones for phone in row if not phone.is_pause}
        self.in_shard_order = sorted(range(len(clips)), key=lambda index: clips[index].place_in_shard)
        self._mfccs = {index: _mfccs(_samples(clips[index])) for index in self.in_shard_order if index in sampled}
        # Subtracting each speaker's mean features lets different voices and microphones share one model.
        speech = defaultdict(list)
        for index, (features, is_loud) in self._mfccs.items():
            speech[clips[index].speaker].append(features[is_loud])
        self._speaker_means = {speaker: np.concatenate(speech.pop(speaker)).mean(0) for speaker in list(speech)}

    def utterance(self, index: int, samples: np.ndarray | None = None) -> "Utterance":
        """A clip that was not sampled needs its `samples`."""
        from audiotrain.labelling.aligner import Utterance

        features, is_loud = self._mfccs[index] if samples is None else _mfccs(samples)
        mean = self._speaker_means.get(self._clips[index].speaker, features[is_loud].mean(0))
        return Utterance(features - mean, is_loud, self._phones[index])


def train_base_aligner(clips: Sequence[Clip], transcripts: Sequence[str]) -> "Aligner":
    """One aligner for all of these clips' speakers, from a flat start."""
    features = _Features(clips, list(map(phones_of, transcripts)), set(range(len(clips))))
    return _from_flat_start(features, features.in_shard_order, {})[None]


def _from_flat_start(features: _Features, pooled: list[int], speakers: Groups) -> dict[str | None, "Aligner"]:
    """An aligner for the `pooled` clips under None, and one that is refitted from it for each of `speakers`."""
    from audiotrain.labelling.aligner import ROUNDS, Aligner  # numba is slow to import.

    aligners = {speaker: Aligner(features.symbols) for speaker in (None, *speakers)}
    with console.progress("Fitting the aligner", ROUNDS * len(aligners)) as advance:
        aligners[None].fit(list(map(features.utterance, pooled)), advance)
        for speaker, indices in speakers.items():
            aligners[speaker].fit(list(map(features.utterance, indices)), advance, start=aligners[None])
    return aligners


def _from_base(features: _Features, groups: Groups) -> dict[str | None, "Aligner"]:
    from audiotrain.labelling.aligner import ADAPTATION_ROUNDS, Aligner

    aligners = {speaker: Aligner.load(BASE_ALIGNER, features.symbols) for speaker in groups}
    with console.progress("Adapting the aligner", ADAPTATION_ROUNDS * len(groups)) as advance:
        for speaker, indices in groups.items():
            aligners[speaker].adapt(list(map(features.utterance, indices)), advance)
    return aligners


def _align(clips: Sequence[Clip], phones: Sequence[list[Phone]], groups: Groups, from_base: bool) -> list[Record]:
    from audiotrain.labelling.aligner import misfits

    seconds = max(FITTED_SECONDS / len(groups), FITTED_SPEAKER_SECONDS)
    fitted_on = {speaker: _sample(clips, indices, seconds) for speaker, indices in groups.items()}
    sampled = sorted(set().union(*fitted_on.values()))
    features = _Features(clips, phones, set(sampled))
    if from_base:
        aligners = _from_base(features, fitted_on)
    elif len(groups) == 1:
        aligners = _from_flat_start(features, sampled, {})
    else:
        speakers: Groups = {speaker: indices for speaker, indices in fitted_on.items() if speaker is not None}
        aligners = _from_flat_start(features, _sample(clips, sampled, FITTED_SECONDS), speakers)

    fits, timings, reasons = {}, {}, {}
    with console.progress("Aligning", len(clips)) as advance:
        for index in features.in_shard_order:
            samples = _samples(clips[index])
            aligner = aligners.get(clips[index].speaker) or aligners[None]
            fits[index] = aligner.align(features.utterance(index, samples))
            semitones = 12 * np.log2(track_pitch(samples, RATE, STEP).hertz / REFERENCE_HZ)
            durations = fits[index].durations
            if durations is None:
                reasons[index] = "there are too many for its length"
                durations = np.diff(np.linspace(0, len(semitones), len(phones[index]) + 1).astype(int))
            ends = np.cumsum(durations)
            starts = np.minimum(ends - durations, len(semitones) - 1)
            means = [semitones[start : max(end, start + 1)].mean() for start, end in zip(starts, ends, strict=True)]
            timings[index] = durations.tolist(), np.round(means, 2).tolist()
            advance(1)

    for indices in groups.values():
        for index in compress(indices, misfits([fits[index] for index in indices])):
            reasons.setdefault(index, "they match it far worse than other clips' words do")
    return [(*timings[index], reasons.get(index, "")) for index in range(len(clips))]


def _samples(clip: Clip) -> np.ndarray:
    samples = clip.read(RATE)
    return np.pad(samples, (0, -len(samples) % STEP))


def _alignment(written: list[Phone], durations: list[int], semitones: list[float], misfit: str) -> Alignment:
    phones = [
        Phone(COMMA) if phone.symbol == GAP and frames >= MIN_PAUSE_SECONDS * FRAMES_PER_SECOND else phone
        for phone, frames in zip(written, durations, strict=True)
    ]
    kept = [phone.symbol != GAP for phone in phones]
    edges = np.concatenate([[0], np.cumsum(durations)[kept] / FRAMES_PER_SECOND])
    edges[0] = max(edges[1] - SILENCE_BEFORE_SECONDS, 0)
    edges[-1] = min(edges[-2] + SILENCE_AFTER_SECONDS, edges[-1])
    return Alignment(phones, edges, np.array(semitones)[kept], misfit)
