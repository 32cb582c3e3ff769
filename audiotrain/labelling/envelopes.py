"""Finding a stretch of a recording again after the recording was edited, by its loudness envelope."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.signal import correlate

from audiotrain import audio
from audiotrain.corpus.clip import Clip
from audiotrain.labelling.memory import once_each

RATE = 8000
FRAMES_PER_SECOND = 50
FRAME = RATE // FRAMES_PER_SECOND
FRAMES_IN_MEMORY = 3000
STEPS_PER_DECIBEL = 2  # A frame is stored as one byte, which counts these steps down from full scale.
SPARE_FRAMES = 50  # Silence is imagined beyond both ends, since a trim may take some of a stretch's own silence.
WHOLE_FILE_SECONDS = 10  # A stretch with no end is recognised by this much of its middle.
# Two stretches are the same audio if, in every window of this many frames, their envelopes differ by less than this
# many standard deviations. A word that is cut out is usually over the limit. Gain, noise and encoding are not.
WINDOW_FRAMES = 10
MAX_DIFFERENCE = 0.5


def envelopes_of(recordings: Sequence[Clip], cache: Path) -> list[str]:
    """Each recording's envelope, as text for the label record."""

    def work(missing: list[Clip]) -> Iterator[list[str]]:
        for recording in missing:
            pieces = audio.in_pieces(recording.stream(RATE), FRAMES_IN_MEMORY * FRAME)
            yield [base64.b64encode(b"".join(map(_levels, pieces))).decode()]

    return once_each(recordings, lambda recording: ("envelope", recording.digest), work, cache)


def shift_of(start: float, end: float, old_envelope: str, new_envelope: str) -> float | None:
    """How many seconds later a stretch of the old recording comes in the new one. None if it is not there whole."""
    old = _loudness(old_envelope)
    if end == np.inf:
        start = max(start, (start + len(old) / FRAMES_PER_SECOND - WHOLE_FILE_SECONDS) / 2)
        end = start + WHOLE_FILE_SECONDS
    first = round(start * FRAMES_PER_SECOND)
    stretch = old[first : round(end * FRAMES_PER_SECOND)]
    new = np.pad(_loudness(new_envelope), SPARE_FRAMES, "minimum")
    if not 0 < len(stretch) <= len(new) or not np.ptp(stretch):
        return None

    stretch = _standardised(stretch)
    window = np.full(len(stretch), 1 / len(stretch))
    variances = correlate(new**2, window, "valid") - correlate(new, window, "valid") ** 2
    correlations = correlate(new, stretch, "valid") / np.sqrt(variances.clip(1e-9))
    best = int(correlations.argmax())
    differences = (_standardised(new[best : best + len(stretch)]) - stretch) ** 2
    if uniform_filter1d(differences, WINDOW_FRAMES).max() > MAX_DIFFERENCE**2:
        return None
    return (best - SPARE_FRAMES - first) / FRAMES_PER_SECOND


def _levels(samples: np.ndarray) -> bytes:
    frames = np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME)
    decibels = 10 * np.log10(frames.var(1) + 1e-14)
    return (-STEPS_PER_DECIBEL * decibels).round().clip(0, 255).astype(np.uint8).tobytes()


def _loudness(envelope: str) -> np.ndarray:
    """The square root of the amplitude, smoothed so that it matters little where the frames begin."""
    decibels = np.frombuffer(base64.b64decode(envelope), np.uint8) / -STEPS_PER_DECIBEL
    return uniform_filter1d(10 ** (decibels / 40), 3)


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() + 1e-9)
