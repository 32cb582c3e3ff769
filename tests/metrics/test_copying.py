import numpy as np
import pytest

from audiotrain.metrics.music import copied_shares


def test_copying_is_found_despite_slips_and_never_in_silence_or_new_music():
    rng = np.random.default_rng(0)
    song, new = rng.integers(2048, size=(2, 900))
    song[:200] = 7
    slipped = np.where(np.arange(200) % 9, song[400:600], 0)
    samples = [song[700:900], slipped, np.concatenate([new[:100], song[300:400]]), new[:200], song[:200], song[300:310]]
    assert copied_shares(samples, [new[500:503], song], 50) == pytest.approx([1, 1, 0.55, 0, 0, 0], abs=0.02)
