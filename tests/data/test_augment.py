import random

import numpy as np
import pytest
import torch
from helpers import checkpoint, metrics
from torch._subclasses.fake_tensor import FakeTensorMode

from audiotrain.corpus.clip import Clip
from audiotrain.data.augment import Augmentation, Filter, Gain, Noise, Shift, stretch
from audiotrain.utils.errors import UserError

RATE = 32000
TRANSFORMS = [Shift(), Gain(), Noise(), Filter()]


class Wobble(torch.nn.Module):
    """Called as torch-audiomentations' transforms are, and as they do, it draws from the global generators."""

    def __init__(self, depth=0.5):
        super().__init__()
        self.depth = depth

    def forward(self, samples, sample_rate):
        assert samples.ndim == 3
        draw = torch.rand(1, device=samples.device) * random.random() * np.random.rand()
        return {"samples": samples * (1 - self.depth * draw)}


def sine(hertz, rows=1):
    return torch.sin(2 * torch.pi * hertz * torch.arange(RATE) / RATE).expand(rows, -1) * 0.3


@pytest.mark.parametrize("transform", [*TRANSFORMS, Wobble()], ids=lambda t: type(t).__name__)
def test_a_clip_changes_by_its_own_seed_whatever_its_batch(transform):
    augment, audio = Augmentation(transforms=[transform]), torch.randn(1, RATE).expand(3, -1)
    state = torch.get_rng_state(), random.getstate()
    batch = augment(audio, [7, None, 8], RATE)
    torch.testing.assert_close(batch[2:], augment(audio[:1], [8], RATE))
    assert torch.equal(batch[1], audio[1])
    assert not torch.allclose(batch[0], batch[2])
    assert torch.equal(torch.get_rng_state(), state[0])
    assert random.getstate() == state[1]


def test_each_transform_stays_within_its_settings():
    def changed(transform, audio):
        return Augmentation(transforms=[transform])(audio, range(len(audio)), RATE)

    def decibels(a, b):
        return 20 * (a.norm(dim=1) / b.norm(dim=1)).log10()

    tone = sine(1000, 50)
    assert 3 < decibels(changed(Gain(db=4), tone), tone).abs().max() <= 4
    assert decibels(tone, changed(Noise(1, 20, 30), tone) - tone).sub(25).abs().max() < 5.1
    assert decibels(changed(Filter(), tone), tone).abs().max() < 0.1
    assert decibels(changed(Filter(), sine(15000, 50)), tone).mean() < -3
    assert 300 < (changed(Shift(), torch.ones(50, RATE)) == 0).sum(1).max() < 640
    assert 15 < (changed(Gain(p=0.5), tone) == tone).all(1).sum() < 35


@pytest.mark.parametrize("speed", [0.9, 1.1])
def test_speed_moves_pitch_and_keeps_level(speed):
    changed = stretch(sine(1000), round(RATE / speed))[0]
    assert torch.fft.rfft(changed, RATE).abs().argmax() == round(1000 * speed)
    assert changed.std().item() == pytest.approx(sine(1000).std().item(), rel=1e-3)


def test_speed_never_changes_under_a_stated_key_or_tempo():
    def speeds(**clip):
        return {Augmentation([0.9, 1.0, 1.1]).speed(Clip("a.wav", **clip), turn) for turn in range(3)}

    assert speeds(text="calm piano") == {0.9, 1.0, 1.1}
    assert speeds(text="piano in D major") == speeds(tags={"bpm": "90"}) == speeds(tags={"key": "A"}) == {1.0}


@pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda t: type(t).__name__)
def test_no_transform_mixes_devices(transform):
    with FakeTensorMode():
        audio = torch.empty(3, RATE, device="cuda:1")
        changed = Augmentation(transforms=[transform])(stretch(audio, 30000), [1, None, 2], RATE)
        assert (changed.device, changed.shape) == (torch.device("cuda:1"), (3, 30000))


def test_fake_tensors_do_catch_a_transform_that_mixes_devices():
    class Careless(Gain):
        def __call__(self, audio, rngs, sample_rate):
            return audio * torch.ones(len(audio), 1, device="cuda:0")

    with FakeTensorMode(), pytest.raises(RuntimeError, match="device"):
        Augmentation(transforms=[Careless()])(torch.empty(2, RATE, device="cuda:1"), [1, 2], RATE)


def test_a_plugged_in_transform_that_changes_the_length_is_refused():
    with pytest.raises(UserError, match=r"augment\.speeds"):
        Augmentation(transforms=[lambda audio, rate: audio[..., ::2]])(sine(100), [1], RATE)


@pytest.mark.slow
@pytest.mark.parametrize("cached", ["true", "false"])
def test_a_plugged_in_transform_changes_training_and_never_validation(train, cached):
    frozen = (f"cache.use={cached}", "optim.lr=1e-12")
    train(*frozen, run="plain")
    train(*frozen, f"augment.transforms.wobble={{_target_:{__name__}.Wobble,depth:1}}", run="wobbled")
    assert metrics("plain", "train/ce") != metrics("wobbled", "train/ce")
    assert metrics("plain", "valid/ce")[0] == pytest.approx(metrics("wobbled", "valid/ce")[0], abs=1e-5)


@pytest.mark.slow
def test_without_a_cache_training_sees_the_tokens_that_the_cache_would_hold(train):
    clean = ("augment.speeds=[1]", "augment.transforms.shift=null", "augment.transforms.gain=null")
    whole = ("dataset.segment_duration=3", "cache.variants=1", *clean)
    train(*whole, run="cached")
    train(*whole, "cache.use=false", "dataset.num_workers=1", run="live")
    torch.testing.assert_close(checkpoint("cached")["state_dict"], checkpoint("live")["state_dict"])
