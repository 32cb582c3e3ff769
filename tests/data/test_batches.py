from collections import Counter

import pytest

from audiotrain.corpus.clip import Clip
from audiotrain.data.sampler import Sampler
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
