import numpy as np
import pytest

from audiotrain.corpus import demo
from audiotrain.metrics import musical


@pytest.mark.parametrize(
    ("caption", "scale", "tempo"),
    [
        ("flute, D major, 120 bpm", 2, 120),
        ("in F# minor at 92.5 BPM", 9, 92.5),
        ("B flat major", 10, None),
        ("Am, slow", 0, None),
        ("a hit in A major", 9, None),
        ("A major hit", None, None),
        ("a calm tune", None, None),
    ],
)
def test_key_and_tempo_are_read_from_captions(caption, scale, tempo):
    assert (musical.scale_in_caption(caption), musical.tempo_in_caption(caption)) == (scale, tempo)


def test_key_and_tempo_match_true_captions_and_not_false_ones():
    asked = [("flute", "C", 90), ("piano", "E", 120), ("organ", "A", 150), ("piano", "F", 90)]
    sounds = [np.concatenate([demo.tune(*tune, np.random.default_rng(n)) for n in (1, 2)]) for tune in asked]
    captions = [f"{key} major, {bpm} bpm" for _, key, bpm in asked]
    assert musical.matches(captions, sounds, 32000) == {"key": 1, "tempo": 1}
    assert musical.matches(["Ab major, 100 bpm"] * 4, sounds, 32000) == {"key": 0, "tempo": 0}
