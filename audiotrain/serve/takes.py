"""Checking one take from the microphone: finding its speech between the key clicks, and naming its flaws."""

from io import BytesIO
from typing import NamedTuple

import numpy as np
import soundfile

from audiotrain.audio.room import measure_room
from audiotrain.corpus.audio_info import Levels
from audiotrain.corpus.audit import QUIET_PEAK, SILENT_PEAK
from audiotrain.serve.options import MAX_TAKE_SECONDS
from audiotrain.serve.protocol import APIError

UNUSABLE = 422  # The HTTP status of a take that has to be made again.
LOWEST_RATE = 8000
FASTEST_SOUNDS_PER_SECOND = 25  # People read at 10 to 15.
MAX_CLIPPED_SHARE = 0.001  # A tenth of what the audit accepts, since a retake is cheap.
NO_RETAKE = "training reduces it, so you can go on."

# Lengths are in windows of 10 ms.
WINDOWS_PER_SECOND = 100
OVER_NOISE_DB = 8  # A window is sound if it is this far above the noise floor,
UNDER_SPEECH_DB = 35  # and no further than this below the loudest vowel.
GAP = 5  # This much silence separates two bursts of sound.
NEAR_PEAK_DB = 10
SHORTEST_VOWEL = 6  # A click stays near its peak for less time than this.
LONGEST_CLICK = 35  # With its echo.
KEY_ZONE = 20  # Any click this near an end of the take is the key's.
WIDE_KEY_ZONE = 50  # Here, only a click that is too far from the speech to be a consonant.
LONGEST_CLOSURE = 15  # The silence in a consonant such as t.
LEAD = 25  # The silence that is kept before the speech,
TAIL = 40  # and after the speech.
CUT_OFF = 3  # Speech this near an end may have been cut off.


class Take(NamedTuple):
    samples: np.ndarray
    rate: int
    warnings: list[str]

    def wav(self) -> bytes:
        """In 24 bits, which hold all that a microphone's converter delivers."""
        file = BytesIO()
        soundfile.write(file, self.samples, self.rate, "PCM_24", format="WAV")
        return file.getvalue()


class _Burst(NamedTuple):
    start: int
    stop: int
    is_click: bool


def check_take(wav: bytes, sounds: int) -> Take:
    """An uploaded take of a sentence with that many sounds, trimmed to its speech. Refuses a take that is no use."""
    samples, rate = _decode(wav)
    window = rate // WINDOWS_PER_SECOND
    power = samples[: len(samples) // window * window].reshape(-1, window).var(1)
    bursts = _bursts(10 * np.log10(power + 1e-14)) if len(power) > SHORTEST_VOWEL else []
    vowels = [burst for burst in bursts if not burst.is_click]
    if not vowels or np.ptp(samples) / 2 < SILENT_PEAK:
        advice = "Check that the right microphone is chosen and not muted, and that you are louder than the room."
        raise APIError(UNUSABLE, f"No speech was heard, so this take was not saved. {advice}", "silent")

    first_key = [burst for burst in bursts if _is_key(burst, burst.start, vowels[0].start - burst.stop)]
    last_key = [burst for burst in bursts if _is_key(burst, len(power) - burst.start, burst.start - vowels[-1].stop)]
    speech = [burst for burst in bursts if burst not in first_key + last_key]
    start, stop = speech[0].start, speech[-1].stop
    seconds = (stop - start) / WINDOWS_PER_SECOND
    if sounds > FASTEST_SOUNDS_PER_SECOND * seconds:
        cause = f"{seconds:.1f} s of speech is too short for this sentence, so this take was not saved."
        raise APIError(UNUSABLE, f"{cause} Read the whole sentence before you stop.", "too_short")

    first = max([0, start - LEAD, *(click.stop + GAP - 1 for click in first_key if click.stop < start)])
    last = min([len(power), stop + TAIL, *(click.start - 1 for click in last_key if click.start > stop)])
    kept = samples[first * window : last * window]
    warnings = _flaws(kept, rate)
    if start < CUT_OFF or stop > len(power) - CUT_OFF:
        warnings.append("Cut off: there is sound at the very start or end. Retake, and pause before and after.")
    return Take(kept, rate, warnings)


def _decode(wav: bytes) -> tuple[np.ndarray, int]:
    try:
        with soundfile.SoundFile(BytesIO(wav)) as file:
            if file.format not in ("WAV", "WAVEX") or file.samplerate < LOWEST_RATE:
                raise APIError(UNUSABLE, f"A take must be a WAV file of at least {LOWEST_RATE} Hz.")
            if file.frames > MAX_TAKE_SECONDS * file.samplerate:
                raise APIError(413, f"The take is over the limit of {MAX_TAKE_SECONDS} s. Stop after one sentence.")
            channels, rate = file.read(dtype="float32", always_2d=True), file.samplerate
    except soundfile.LibsndfileError as error:
        raise APIError(UNUSABLE, "The take is not a WAV file that can be read.") from error
    return np.nan_to_num(channels).clip(-1, 1).mean(1), rate


def _bursts(decibels: np.ndarray) -> list[_Burst]:
    """The stretches of sound, from the level of each window."""
    loudest_vowel = np.lib.stride_tricks.sliding_window_view(decibels, SHORTEST_VOWEL).min(1).max()
    audible = decibels[decibels > -120]  # A microphone may deliver zeros while it starts.
    noise = np.percentile(audible, 5) if len(audible) else 0.0
    sounding = np.flatnonzero(decibels > max(noise + OVER_NOISE_DB, loudest_vowel - UNDER_SPEECH_DB))
    bursts = []
    for windows in filter(len, np.split(sounding, np.flatnonzero(np.diff(sounding) > GAP) + 1)):
        start, stop = int(windows[0]), int(windows[-1]) + 1
        near_peak = np.count_nonzero(decibels[windows] > decibels[windows].max() - NEAR_PEAK_DB)
        bursts.append(_Burst(start, stop, bool(near_peak < SHORTEST_VOWEL and stop - start < LONGEST_CLICK)))
    return bursts


def _is_key(burst: _Burst, from_end: int, from_speech: int) -> bool:
    """Whether a burst between the speech and an end of the take is the key that started or stopped the take."""
    zone = WIDE_KEY_ZONE if from_speech > LONGEST_CLOSURE else KEY_ZONE
    return burst.is_click and from_speech > 0 and from_end < zone


def _flaws(samples: np.ndarray, rate: int) -> list[str]:
    levels = Levels(rate, channels=1)
    levels.add(samples[:, None])
    room = measure_room(samples, rate)
    flaws = {
        "Clipping: the loudest words are distorted. Turn the microphone down, or move back, and retake.": (
            levels.clipped_samples > MAX_CLIPPED_SHARE * levels.frames
        ),
        "Very quiet: turn the microphone up, or move closer, and retake.": levels.swing < QUIET_PEAK,
        f"Noise: {NO_RETAKE} For a better voice, turn off fans, close the window, or move closer.": room.is_noisy,
        f"Echo: {NO_RETAKE} For a better voice, move closer, or record among soft furnishings.": room.is_reverberant,
    }
    return [warning for warning, is_present in flaws.items() if is_present]
