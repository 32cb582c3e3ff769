import numpy as np
import pytest

from audiotrain import audio
from audiotrain.audio import reading

STARTS = (0, 1.5, 9.99, 10, 47.3, 47.3, 5, 58)


@pytest.mark.parametrize(("name", "openings"), [("long.mp3", 2), ("long.flac", len(STARTS))])
def test_reading_forward_gives_the_same_samples_and_decodes_an_mp3_again_only_to_go_back(name, openings, monkeypatch):
    audio.write(name, np.random.default_rng(0).uniform(-0.5, 0.5, 60 * 22050).astype(np.float32), 22050)
    one_by_one = [audio.read(name, 16000, start, 40_000) for start in STARTS]

    opened = []
    monkeypatch.setattr(reading, "decode", lambda path: opened.append(path) or audio.decode(path))
    with audio.reading_forward():
        for start, expected in zip(STARTS, one_by_one, strict=True):
            np.testing.assert_array_equal(audio.read(name, 16000, start, 40_000), expected)
    assert len(opened) == openings
