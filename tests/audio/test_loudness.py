import math

import numpy as np
import pyloudnorm
import pytest

from audiotrain.audio.loudness import integrated_loudness


@pytest.mark.parametrize("rate", [8000, 22050, 32000, 48000])
@pytest.mark.parametrize("channels", [1, 2, 5])
def test_the_meter_equals_pyloudnorm_on_rumble_and_hiss_with_quiet_and_silent_stretches(rate, channels):
    random = np.random.default_rng(0)
    noise = random.normal(size=(channels, round(4.27 * rate)))
    gains = np.interp(np.arange(noise.shape[1]) / rate, [0, 1, 1.1, 2, 2.1, 3, 3.1], [1, 1, 0.02, 0.02, 0, 0, 0.5])
    samples = 0.05 * gains * (noise + 0.02 * noise.cumsum(1))
    expected = pyloudnorm.Meter(rate).integrated_loudness(samples.T)
    assert integrated_loudness(samples.astype(np.float32).squeeze(), rate) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("seconds", [0.05, 3])
def test_a_full_scale_tone_has_the_loudness_that_the_standard_states_however_short(seconds):
    tone = np.sin(2 * np.pi * 1000 * np.arange(round(seconds * 48000)) / 48000)
    assert integrated_loudness(tone, 48000) == pytest.approx(-3.01, abs=0.1)


@pytest.mark.parametrize("samples", [0, 10, 20000])
def test_silence_has_no_loudness(samples):
    assert integrated_loudness(np.zeros(samples), 16000) == -math.inf
