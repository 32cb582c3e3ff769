"""Tracking beats with librosa: the tempo as it drifts, each beat's time, and each beat's place in its bar."""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np

from audiotrain.audio.reading import in_pieces
from audiotrain.utils.cache_store import compiling_folder, locked

METHOD = 2  # In cache keys. Raise it when `track_beats` changes its output.
# `period` is the seconds until the next beat. `place` counts from 0, the downbeat, and a bar has `meter` beats.
BEAT_RECORD = np.dtype([("time", "<f8"), ("period", "<f8"), ("place", "u1"), ("meter", "u1")])

RATE = 16000
FRAMES_PER_SECOND = 100
HOP = RATE // FRAMES_PER_SECOND
WINDOW = 512
MELS = 48
BASS_MELS = 3  # Up to about 200 Hz.
ACCENT_MELS = slice(BASS_MELS, None)  # A bass line often plays between the beats.
RISE_FRAMES = 2
LATENCY = 0.005  # Seconds by which an onset is found late.
PIECE_SECONDS = 600  # So much is tracked at once, which bounds the memory.
SHORTEST_SECONDS = 2

# The tempo is measured once a second. Its pulse is how well the onsets repeat after whole beats, from 0 to 1.
TEMPOS = 60 * 2 ** np.arange(0, 1.75, 0.005)  # 60 to 200 BPM.
PULSE_SECONDS = 8
TREND_FRAMES = 51
RIPPLE = 0.055  # Onsets under this share of the loudness count for little. A held tone has a periodic ripple.
MIN_PULSE = 0.12  # In a window of PULSE_SECONDS. Noise, speech and free tempo have less.
USUAL_BPM = 115  # Of half and double tempo, the nearer to this wins.
USUAL_OCTAVES = 1.0
STATED_OCTAVES = 0.06  # Tempos this near to a stated tempo are favoured.
STATED_FAVOUR = 1.6
DRIFT_OCTAVES = 0.01  # In a second.
TEMPO_JUMP = 1e-25  # The probability of a jump to any one other tempo. Only a lasting change outweighs it.
PULSE_EVIDENCE = 30  # A tempo's log-likelihood for each unit of pulse.

TIGHTNESS = 2000  # How strictly librosa holds the beats to the tempo.
MARGIN_FRAMES = 3000
FITTED_BEATS = 9  # Each beat is moved onto the line through so many, which removes the frames' rounding.
MIN_BEATS = 3

USUAL_METER = 4
TRIPLE_METER = 3
TRIPLE_LEAD = 1.5  # How much better than USUAL_METER it must fit.
BAR_SLIP = 1e-7  # The probability that a beat does not follow on in its bar.
ON_THE_BEAT = 0.1  # In beats.
OPENING_ODDS = 300  # That audio which begins on a beat begins on a downbeat.
CHROMA_WINDOW = 4096


@cache
def import_librosa() -> Any:
    """librosa, which takes seconds to import. The very first import also compiles it, into numba's cache."""
    import librosa

    with locked(compiling_folder(librosa.__file__), quietly=True):
        for name in ("beat", "core.constantq", "feature.spectral", "onset", "sequence"):
            import_module(f"librosa.{name}")
    return librosa


def track_beats(blocks: Iterable[np.ndarray], bpm: float | None = None, meter: int | None = None) -> np.ndarray:
    """A `BEAT_RECORD` for each beat of mono audio at RATE. Stretches with no clear beat have none.

    `bpm` and `meter` are what a caption states. `bpm` only settles a doubt, such as between half and double tempo.
    """
    found = [np.zeros(0, BEAT_RECORD)]
    for number, samples in enumerate(in_pieces(blocks, PIECE_SECONDS * RATE)):
        if len(samples) >= SHORTEST_SECONDS * RATE:
            found.append(_track_piece(samples, bpm, meter))
            found[-1]["time"] += number * PIECE_SECONDS
    return np.concatenate(found)


def _track_piece(samples: np.ndarray, bpm: float | None, meter: int | None) -> np.ndarray:
    librosa = import_librosa()
    loudness = librosa.feature.melspectrogram(y=samples, sr=RATE, n_fft=WINDOW, hop_length=HOP, n_mels=MELS) ** 0.25
    rises = np.maximum(loudness - np.pad(loudness, ((0, 0), (RISE_FRAMES, 0)), "edge")[:, :-RISE_FRAMES], 0)
    onsets, bass_onsets = rises.mean(0), rises[:BASS_MELS].mean(0)
    tempos, is_clear = _tempo_by_second(onsets, RIPPLE * loudness.mean(0), bpm)
    if not is_clear.any():
        return np.zeros(0, BEAT_RECORD)

    frames = _beat_frames(rises[ACCENT_MELS].mean(0), tempos.repeat(FRAMES_PER_SECOND)[: len(onsets)])
    is_kept = is_clear[frames // FRAMES_PER_SECOND]
    runs = np.split(np.arange(len(frames)), np.flatnonzero(np.diff(is_kept)) + 1)
    stretches = [frames[run] for run in runs if len(run) >= MIN_BEATS and is_kept[run[0]]]
    if not stretches:
        return np.zeros(0, BEAT_RECORD)

    downbeat_evidence = _downbeat_evidence(samples, bass_onsets, stretches)
    meter = meter or _meter_of(downbeat_evidence)
    tracked = []
    for stretch, evidence in zip(stretches, downbeat_evidence, strict=True):
        beats = np.zeros(len(stretch), BEAT_RECORD)
        times = _smoothed(stretch / FRAMES_PER_SECOND - LATENCY)
        beats["time"] = times
        beats["period"] = np.append(np.diff(times), times[-1] - times[-2])
        beats["place"] = _places_in_bars(evidence, meter, times[0] / beats["period"][0])
        beats["meter"] = meter
        tracked.append(beats)
    return np.concatenate(tracked)


def _tempo_by_second(onsets: np.ndarray, ripple: np.ndarray, stated_bpm: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest course of the tempo, and for each second whether its pulse is clear."""
    from scipy.ndimage import median_filter, uniform_filter1d

    librosa = import_librosa()
    length = min(PULSE_SECONDS * FRAMES_PER_SECOND, len(onsets))
    centres = np.arange(0, len(onsets), FRAMES_PER_SECOND) + FRAMES_PER_SECOND // 2
    starts = np.clip(centres - length // 2, 0, len(onsets) - length)
    peaks = onsets - uniform_filter1d(onsets, TREND_FRAMES)
    windows = starts[:, None] + np.arange(length)
    correlations = librosa.autocorrelate(peaks[windows])
    correlations /= np.maximum(correlations[:, :1], np.square(ripple[windows]).sum(1, keepdims=True)) + 1e-12

    def after(beats: float) -> np.ndarray:
        lags = beats * 60 / TEMPOS * FRAMES_PER_SECOND
        return np.stack([np.interp(lags, np.arange(length), row, right=0) for row in correlations])

    pulses = (np.maximum(after(1 / 2), after(1 / 3)) + after(1) + after(2) + np.maximum(after(3), after(4))) / 4
    octaves = np.log2(TEMPOS)
    favour = _bell(octaves - np.log2(USUAL_BPM), USUAL_OCTAVES)
    if stated_bpm:
        favour = np.maximum(favour, STATED_FAVOUR * _bell(octaves - np.log2(stated_bpm), STATED_OCTAVES))
    scores = PULSE_EVIDENCE * pulses * favour
    transitions = _bell(octaves[:, None] - octaves, DRIFT_OCTAVES) + TEMPO_JUMP
    likelihoods = np.exp(scores - scores.max(1, keepdims=True)).T
    path = librosa.sequence.viterbi(likelihoods, transitions / transitions.sum(1, keepdims=True))

    by_chance = (PULSE_SECONDS * FRAMES_PER_SECOND / length) ** 0.5  # A short clip has more pulse by chance.
    is_clear = median_filter(pulses[np.arange(len(path)), path], PULSE_SECONDS + 1) >= MIN_PULSE * by_chance
    return TEMPOS[path], is_clear


def _beat_frames(onsets: np.ndarray, tempos: np.ndarray) -> np.ndarray:
    """The frames of the strongest beats, given the tempo at each frame.

    librosa starts within half a beat of the first frame and ends at the last onset, whether or not those are beats.
    That puts a third of short clips half a beat off. So the onsets get silent margins, which leave both ends free: a
    beat at every second frame, and then one long beat to a final onset.
    """
    librosa = import_librosa()
    padded = np.pad(onsets.astype(float), MARGIN_FRAMES)
    padded[-1] = onsets.max()
    periods = np.pad(60 * FRAMES_PER_SECOND / tempos, MARGIN_FRAMES, constant_values=2)
    periods[-1] = MARGIN_FRAMES
    # librosa divides the onsets by their spread, which the margins lower.
    tightness = float(TIGHTNESS * onsets.std() / padded.std())
    _, frames = librosa.beat.beat_track(
        onset_envelope=padded,
        sr=RATE,
        hop_length=HOP,
        bpm=60 * FRAMES_PER_SECOND / periods,
        tightness=tightness,
        trim=False,
    )
    frames = frames - MARGIN_FRAMES
    return frames[(frames >= 0) & (frames < len(onsets))]


def _bell(distances: np.ndarray, width: float) -> np.ndarray:
    return np.exp(-0.5 * (distances / width) ** 2)


def _smoothed(times: np.ndarray) -> np.ndarray:
    from scipy.signal import savgol_filter

    return savgol_filter(times, min(FITTED_BEATS, len(times) - 1 + len(times) % 2), polyorder=1)


def _downbeat_evidence(samples: np.ndarray, bass_onsets: np.ndarray, stretches: list[np.ndarray]) -> list[np.ndarray]:
    """For each beat of each stretch, as a standard score: how much the harmony changes and the bass strikes there."""
    from scipy.ndimage import maximum_filter1d

    librosa = import_librosa()
    frames_per_step = 5
    chroma = librosa.feature.chroma_stft(
        y=samples, sr=RATE, n_fft=CHROMA_WINDOW, hop_length=frames_per_step * HOP, tuning=0, norm=None
    )
    strikes = maximum_filter1d(bass_onsets, 5)
    evidence = []
    for frames in stretches:
        edges = np.append(frames, 2 * frames[-1] - frames[-2]) // frames_per_step
        notes = np.stack([chroma[:, start:stop].mean(1) for start, stop in pairwise(edges)])
        notes = np.sqrt(notes / (notes.sum(1, keepdims=True) + 1e-12))
        padded = np.pad(notes, ((2, 1), (0, 0)), "edge")
        changes = np.linalg.norm(padded[2:-1] + padded[3:] - padded[1:-2] - padded[:-3], axis=1)
        evidence.append(_standard(changes) + _standard(strikes[frames]) / 2)
    return evidence


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() + 1e-12)


def _meter_of(evidence: list[np.ndarray]) -> int:
    """Three beats to a bar only if the downbeats clearly recur in threes."""

    def recurrence(meter: int) -> float:
        return sum(float(one[lag:] @ one[:-lag]) for one in evidence for lag in (meter, 2 * meter))

    beats = sum(map(len, evidence))
    is_triple = recurrence(TRIPLE_METER) - max(recurrence(USUAL_METER), 0) > 2 * TRIPLE_LEAD * beats**0.5
    return TRIPLE_METER if is_triple else USUAL_METER


def _places_in_bars(evidence: np.ndarray, meter: int, beats_before: float) -> np.ndarray:
    """`beats_before` is the audio before the first beat. Audio that begins on a beat mostly begins with a bar."""
    librosa = import_librosa()
    likelihoods = np.ones((len(evidence), meter)).T  # In the layout of the tempo's, so that numba compiles once.
    likelihoods[0] = np.exp(evidence.clip(-3, 3))
    if beats_before < meter and abs(beats_before - round(beats_before)) < ON_THE_BEAT:
        likelihoods[round(beats_before) % meter, 0] *= OPENING_ODDS
    transitions = np.roll(np.eye(meter), 1, axis=1) + BAR_SLIP
    return librosa.sequence.viterbi(likelihoods / likelihoods.max(), transitions / transitions.sum(1, keepdims=True))
