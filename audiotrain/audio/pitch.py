"""Tracking a voice's pitch, with Praat's autocorrelation method."""

from typing import Any, NamedTuple

import numpy as np
import soxr

from audiotrain.utils.errors import UserError

LOWEST_HZ = 50.0
HIGHEST_HZ = 800.0
UNVOICED_HZ = 150.0  # For audio with no voiced frame at all.
REFERENCE_HZ = 150.0  # A phone's pitch is counted in semitones above this.
TRACKING_RATE = 8000
PADDING_SECONDS = 0.05  # Praat has no frame within half a window of either end.
MIN_FRAMES_FOR_A_RANGE = 10
# A voice's range, as multiples of its lower and upper quartile. Tracking within it prevents most octave errors.
BELOW_LOWER_QUARTILE = 0.6
ABOVE_UPPER_QUARTILE = 1.9
# Below Praat's defaults, since a voiced frame that is missed sounds worse than one too many.
THRESHOLDS = {"voicing_threshold": 0.35, "silence_threshold": 0.01}


class PitchTrack(NamedTuple):
    hertz: np.ndarray  # [frames], carried smoothly across unvoiced frames.
    voiced: np.ndarray  # [frames]


def track_pitch(samples: np.ndarray, rate: int, step: int) -> PitchTrack:
    """The pitch in the middle of every `step` samples. A first pass finds the range of this voice."""
    try:
        import parselmouth
    except ImportError as error:
        raise UserError('Pitch is tracked with Praat, which is GPL. In a clone, run: pip install ".[voice]"') from error
    padded = np.pad(soxr.resample(samples, rate, TRACKING_RATE), round(PADDING_SECONDS * TRACKING_RATE))
    sound = parselmouth.Sound(padded.astype(np.float64), TRACKING_RATE, start_time=-PADDING_SECONDS)

    _, rough = _track(sound, 2 * step / rate, LOWEST_HZ, HIGHEST_HZ)
    floor, ceiling = LOWEST_HZ, HIGHEST_HZ
    if (rough > 0).sum() >= MIN_FRAMES_FOR_A_RANGE:
        lower, upper = np.percentile(rough[rough > 0], [25, 75])
        floor, ceiling = max(BELOW_LOWER_QUARTILE * lower, floor), min(ABOVE_UPPER_QUARTILE * upper, ceiling)
    times, hertz = _track(sound, step / rate, floor, ceiling)

    frame_times = (np.arange(len(samples) // step) + 0.5) * step / rate
    voiced = hertz > 0
    if not voiced.any():
        return PitchTrack(np.full(len(frame_times), UNVOICED_HZ), np.zeros(len(frame_times), bool))
    log_hertz = np.interp(frame_times, times[voiced], np.log(hertz[voiced]))
    return PitchTrack(np.exp(log_hertz), np.interp(frame_times, times, voiced) > 0.25)


def _track(sound: Any, seconds_apart: float, floor: float, ceiling: float) -> tuple[np.ndarray, np.ndarray]:
    """Times, and the pitch at each, which is 0 where it is unvoiced."""
    pitch = sound.to_pitch_ac(time_step=seconds_apart, pitch_floor=floor, pitch_ceiling=ceiling, **THRESHOLDS)
    return pitch.xs(), pitch.selected_array["frequency"]
