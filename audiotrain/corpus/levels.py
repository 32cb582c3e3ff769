"""What a file's samples say about it, gathered a block at a time."""

import hashlib

import numpy as np

from audiotrain import audio

FULL_SCALE = 0.999
CANCELLED_SHARE = 0.3  # Of the power that the mix of unrelated channels would have.
FRAME_SECONDS = 0.02
CLICK_FRAMES = 5  # So many of the loudest frames say nothing of the level.
SILENCE_DB = 45  # Below the loudest sound.
OVER_NOISE_DB = 8  # What is no further above the noise is silence too,
SOFT_SPEECH_DB = 30  # unless it is this near to the loudest sound.


class Levels:
    """Of the mono signal that training hears: the channels' mean, or one `channel`."""

    def __init__(self, rate: int, channels: int, channel: int | None = None) -> None:
        self.frames = 0
        self.clipped_samples = 0
        self.samples_hash = hashlib.sha256()
        self._rate = rate
        self._channel = channel
        self._lowest = np.inf
        self._highest = -np.inf
        self._mono_energy = 0.0
        self._channel_energies = np.zeros(channels)
        self._frame_length = max(round(FRAME_SECONDS * rate), 1)
        self._unframed = np.zeros(0, np.float32)
        self._frame_powers = [np.zeros(0, np.float32)]

    def add(self, block: np.ndarray) -> None:
        mono = audio.to_mono(block, self._channel)
        self.frames += len(block)
        self.clipped_samples += int(np.count_nonzero(np.abs(block) >= FULL_SCALE))
        self.samples_hash.update(mono.tobytes())
        self._lowest = float(mono.min(initial=self._lowest))
        self._highest = float(mono.max(initial=self._highest))
        if block.shape[1] > 1:
            self._mono_energy += float(mono @ mono)
            self._channel_energies += [channel @ channel for channel in block.T]

        samples = np.concatenate([self._unframed, mono])
        whole = len(samples) - len(samples) % self._frame_length
        self._frame_powers.append(samples[:whole].reshape(-1, self._frame_length).var(1))
        self._unframed = samples[whole:]

    @property
    def peak(self) -> float:
        return max(-self._lowest, self._highest)

    @property
    def swing(self) -> float:
        """The peak without any constant offset, which makes no sound."""
        return (self._highest - self._lowest) / 2

    def channel_to_read_alone(self) -> int | None:
        """The loudest one, if mixing the channels would cancel most of the sound."""
        energies = self._channel_energies
        if self._mono_energy < CANCELLED_SHARE * energies.sum() / len(energies) ** 2:
            return int(energies.argmax())
        return None

    def silence_at_ends(self) -> tuple[float, float]:
        """The seconds before the first sound, and after the last."""
        decibels = 10 * np.log10(np.concatenate(self._frame_powers) + 1e-14)
        if len(decibels) <= CLICK_FRAMES:
            return 0.0, 0.0
        ordered = np.sort(decibels)
        loudest = ordered[-CLICK_FRAMES]
        over_noise = min(ordered[len(ordered) // 10] + OVER_NOISE_DB, loudest - SOFT_SPEECH_DB)
        sounding = np.flatnonzero(decibels >= max(loudest - SILENCE_DB, over_noise))
        if not len(sounding):
            return 0.0, 0.0
        seconds = self._frame_length / self._rate
        return round(float(sounding[0] * seconds), 3), round(float((len(decibels) - 1 - sounding[-1]) * seconds), 3)
