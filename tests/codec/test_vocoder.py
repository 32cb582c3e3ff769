import numpy as np
import pytest
import soxr
import torch
from helpers import corpus_at

from audiotrain import audio
from audiotrain.audio.pitch import track_pitch
from audiotrain.codec.base import check_codec
from audiotrain.codec.source_filter import bandwidth_of
from audiotrain.codec.vocoder import Vocoder
from audiotrain.metrics.speech import MosPredictor

RATE = Vocoder.sample_rate


def whole_frames(samples):
    return torch.from_numpy(samples[: len(samples) // Vocoder.hop * Vocoder.hop]).float()


def buzz(hertz):
    """A second of a vowel-like sound, gliding up by a tenth."""
    phase = 2 * np.pi * np.cumsum(hertz * np.linspace(0.95, 1.05, RATE)) / RATE
    return sum(0.2 / number * np.sin(number * phase) for number in range(1, int(3500 / hertz))).astype(np.float32)


def median_pitch(samples):
    track = track_pitch(np.asarray(samples), RATE, 320)
    return np.median(track.hertz[track.voiced])


@pytest.fixture(scope="module")
def speech(prompts):
    """The longest first: the judge of naturalness marks short clips down, however clean."""
    clips = sorted(corpus_at(prompts).clips, key=lambda clip: -clip.duration)
    return [whole_frames(audio.read(clip.path, RATE)) for clip in clips]


@pytest.fixture(scope="module")
def codec(speech):
    fitted = Vocoder()
    fitted.fit(speech[4:])
    return fitted


def test_it_keeps_the_contract_of_a_codec(codec):
    check_codec(codec)


def test_speech_that_it_was_not_fitted_on_keeps_its_pitch_level_and_naturalness(codec, speech):
    decoded = [codec.decode(codec.encode(samples[None]))[0] for samples in speech[:4]]
    for real, rebuilt in zip(speech, decoded, strict=False):
        assert median_pitch(rebuilt) == pytest.approx(median_pitch(real), rel=0.03)
        assert abs(20 * torch.log10(rebuilt.std() / real.std())) < 2
    mos = MosPredictor(torch.device("cpu"))
    assert np.mean([mos(samples.numpy(), RATE) for samples in decoded]) > 3.8


@pytest.mark.parametrize("hertz", [62, 110, 240, 520])
def test_low_and_high_voices_keep_their_pitch(codec, hertz):
    tokens = codec.encode(whole_frames(buzz(hertz))[None])
    assert median_pitch(codec.decode(tokens)[0]) == pytest.approx(hertz, rel=0.02)


def test_shifting_the_pitch_leaves_the_timbres_tokens(codec, speech):
    tokens = codec.encode(speech[0][None])[0]
    lowered = codec.shift_pitch(tokens, -7)
    assert torch.equal(lowered[2:], tokens[2:])
    assert median_pitch(codec.decode(lowered[None])[0]) == pytest.approx(median_pitch(speech[0]) * 2 / 3, rel=0.04)


@pytest.mark.parametrize("recorded_at", [8000, 22050, 32000])
def test_the_band_is_that_of_the_recordings(recorded_at):
    noise = np.random.default_rng(0).normal(0, 0.1, recorded_at).astype(np.float32)
    band = bandwidth_of([torch.from_numpy(soxr.resample(noise, recorded_at, RATE))], RATE)
    assert band == pytest.approx(recorded_at / 2, rel=0.05)


def test_tokens_depend_neither_on_neighbours_nor_on_the_cores(codec, speech):
    rows = torch.stack([samples[:RATE] for samples in speech[:3]])
    alone = torch.cat([codec.encode(row[None]) for row in rows])
    torch.set_num_threads(2)
    try:
        assert torch.equal(codec.encode(rows), alone)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("frames", [1, 50])
def test_silence_stays_silent(codec, frames):
    decoded = codec.decode(codec.encode(torch.zeros(1, frames * codec.hop)))
    assert decoded.shape == (1, frames * codec.hop)
    assert decoded.abs().max() < 2e-3


def test_loud_speech_stays_within_full_scale(codec, speech):
    loud = speech[0] / speech[0].abs().max()
    assert 0.8 < codec.decode(codec.encode(loud[None])).abs().max() <= 1


def test_the_code_map_takes_frames_to_a_vocoder_that_was_fitted_on_other_audio(codec, speech):
    other = Vocoder()
    other.fit(speech[:20])

    def frames(vocoder):
        tokens = vocoder.encode(speech[0][None])[0]
        vectors = torch.stack([codes[row] for codes, row in zip(vocoder.code_vectors(), tokens, strict=True)], 1)
        return (vectors - vectors.mean(0)).flatten(1)

    ours, theirs = frames(codec), frames(other)
    assert (ours @ codec.code_map(other) - theirs).norm() < 0.5 * (ours - theirs).norm()
