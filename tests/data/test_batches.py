from collections import Counter

import numpy as np
import pytest

from audiotrain.corpus.clip import Clip
from audiotrain.data.batches import BatchSource, ConditionDropout
from audiotrain.data.sampler import BucketSampler, Sampler
from audiotrain.data.windows import Framing, Segment, Variant
from audiotrain.nn.conditioners import Conditioner, Prompt
from audiotrain.utils.errors import UserError

CLIPS = [Clip("a", duration=1), Clip("b", duration=3), Clip("c", duration=1, weight=4, source=1)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"on_duration": False, "on_weight": False}, [1 / 3, 1 / 3, 1 / 3]),
        ({"on_weight": False}, [0.2, 0.6, 0.2]),
        ({"on_duration": False}, [1 / 6, 1 / 6, 4 / 6]),
        ({}, [1 / 8, 3 / 8, 4 / 8]),
        ({"source_weights": [4, 1]}, [0.2, 0.6, 0.2]),
        ({"source_weights": [1, 0]}, [0.25, 0.75, 0]),
    ],
)
def test_clips_are_drawn_by_duration_weight_and_source(options, expected):
    sampler = Sampler(CLIPS, 100, 0, **options)
    counts = Counter(clip for step in range(200) for clip in sampler(step))
    assert [counts[n] / 20_000 for n in range(3)] == pytest.approx(expected, abs=0.012)


def test_a_batch_depends_on_seed_and_step_alone():
    used = Sampler(CLIPS, 32, 1)
    batches = [used(step) for step in range(5)]
    assert Sampler(CLIPS, 32, 1)(4) == batches[4] != batches[3]
    assert Sampler(CLIPS, 32, 2)(4) != batches[4]


def test_weights_that_leave_nothing_to_draw_are_refused():
    with pytest.raises(UserError, match="weight 0"):
        Sampler([Clip("a", duration=1, weight=0)], 4, 0)
    with pytest.raises(UserError, match="Source 2"):
        Sampler(CLIPS[:2], 4, 0, source_weights=[1, 1])


def test_buckets_pad_by_under_a_tenth_and_draw_each_clip_fairly():
    durations = np.random.default_rng(0).lognormal(1, 0.7, 400)
    clips = [Clip(str(number), duration=duration) for number, duration in enumerate(durations)]
    frames = np.ceil(50 * durations[:, None] / [0.9, 1, 1.1])
    sampler = BucketSampler(Sampler(clips, 32, 0, on_duration=False), frames)
    batches = np.array([[frames[variant] for variant in sampler(step)] for step in range(2000)])
    assert 1 - batches.mean() / batches.max(1).mean() < 0.1
    assert batches.mean() == pytest.approx(frames.mean(), rel=0.06)
    assert sampler(7) == BucketSampler(Sampler(clips, 32, 0, on_duration=False), frames)(7)


def test_conditions_are_dropped_for_each_row_and_a_label_or_a_caption_also_stands_alone():
    clip = Clip("a.wav", "calm", tags={"artist": "Ana"})
    encoder = Conditioner(8, None, {"artist": ["Ana"]}).encode_prompts
    source = BatchSource([clip], None, Framing(8000, 160, 0), 1, 8, 0, encoder)
    segment, rng = Segment(0, 0, Variant(clip), 0, 1), np.random.default_rng(0)
    drawn = [source.training_prompt(segment, ConditionDropout(0.3, 0.25), rng) for _ in range(2000)]
    assert drawn.count(Prompt()) / 2000 == pytest.approx(0.3, abs=0.03)
    assert all(p in drawn for p in (Prompt("calm"), Prompt("", {"artist": "Ana"}), Prompt("calm", {"artist": "Ana"})))
