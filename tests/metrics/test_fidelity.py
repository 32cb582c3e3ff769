"""The measures of a round trip, on signals whose scores are known."""

import numpy as np
import pytest
import torch
from scipy.ndimage import uniform_filter1d

from audiotrain.metrics import fidelity
from audiotrain.metrics.codecs import FIDELITY, codebook_use
from audiotrain.metrics.fidelity import RATE

TIMES = np.arange(2 * RATE) / RATE
NOISE, OTHER_NOISE = np.random.default_rng(0).normal(0, 0.1, (2, len(TIMES))).astype(np.float32)


def chord(*pitches, phase=0.0):
    waves = [np.sin(2 * np.pi * 440 * 2 ** (pitch / 12) * TIMES + phase) for pitch in pitches]
    return 0.2 * np.sum(waves, axis=0, dtype=np.float32)


@pytest.mark.parametrize("decibels", [-10, 0, 25])
def test_si_snr_is_the_level_of_added_noise_at_any_gain_and_offset(decibels):
    noisy = NOISE + OTHER_NOISE * 10 ** (-decibels / 20)
    assert fidelity.si_snr(NOISE, 0.3 * noisy + 0.1) == pytest.approx(decibels, abs=0.2)


def test_another_phase_ruins_si_snr_and_leaves_the_chroma():
    shifted = chord(0, 4, 7, phase=np.pi / 2)
    assert fidelity.si_snr(chord(0, 4, 7), shifted) < -40
    assert fidelity.chroma_correlation(chord(0, 4, 7), shifted) > 0.99


def test_chroma_correlation_hears_a_semitone_and_not_an_octave():
    assert fidelity.chroma_correlation(chord(0, 4, 7), chord(12, 16, 19)) > 0.95
    assert fidelity.chroma_correlation(chord(0, 4, 7), chord(1, 5, 8)) < 0.3


def test_stft_distance_of_half_the_amplitude_follows_from_its_definition():
    assert fidelity.stft_distance(NOISE, NOISE / 2) == pytest.approx((0.5 + np.log(2)) / 2, abs=1e-3)
    assert fidelity.stft_distance(NOISE, -NOISE) == 0


def test_onset_correlation_falls_as_clicks_are_smeared():
    envelope = np.exp(-60 * (TIMES % 0.25)).astype(np.float32) + 0.01
    smeared = [OTHER_NOISE * uniform_filter1d(envelope, samples) for samples in (1, RATE // 25, RATE // 8)]
    sharp, blurred, washed = (fidelity.onset_correlation(NOISE * envelope, sound) for sound in smeared)
    assert sharp > 0.95
    assert sharp - 0.15 > blurred > washed


@pytest.mark.parametrize("samples", [1, 100, RATE])
def test_silence_and_very_short_clips_give_finite_scores(samples):
    sound, silence = NOISE[:samples], np.zeros(samples, np.float32)
    for measure in FIDELITY.values():
        assert np.isfinite([measure(sound, silence), measure(silence, sound), measure(silence, silence)]).all()
    assert fidelity.si_snr(sound, silence) == -100


def test_codebook_use_is_the_share_of_codes_and_is_withheld_for_few_frames():
    generator = torch.Generator().manual_seed(0)
    every, quarter = (torch.randint(used, (1, 40_000), generator=generator) for used in (2048, 512))
    assert codebook_use(torch.cat([every, quarter]), 2048) == pytest.approx((1 + 0.25) / 2)
    assert codebook_use(every[:, :4096], 2048) > 0.98  # Only 86% of the codes have occurred by then.
    assert codebook_use(every[:, :4095], 2048) is None
