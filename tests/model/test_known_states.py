import pytest
import torch

from audiotrain.nn.conditioners import known_states
from audiotrain.nn.conditioners.t5 import T5Encoder


@pytest.fixture
def t5():
    encoder = T5Encoder.for_captions([], "google-t5/t5-small")
    encoder.passes = []
    encoder.encoder.register_forward_hook(lambda *_: encoder.passes.append(1))
    return encoder


def states_of(encoder, *captions):
    longest = max(map(len, captions))
    ids = torch.tensor([[*caption, *[0] * (longest - len(caption))] for caption in captions])
    return encoder(ids, ids > 0) * (ids > 0)[..., None]


def test_in_training_a_caption_is_encoded_once_and_to_the_same_states(t5):
    first = states_of(t5, [5, 6, 7, 1], [8, 1], [5, 6, 7, 1])
    assert torch.equal(states_of(t5, [8, 1])[0], first[1, :2])
    assert len(t5.passes) == 2
    with torch.no_grad():
        torch.testing.assert_close(first, states_of(t5, [5, 6, 7, 1], [8, 1], [5, 6, 7, 1]), atol=1e-5, rtol=0)


def test_a_captions_states_do_not_depend_on_what_it_was_first_met_with(t5):
    together = states_of(t5, [8, 1], range(1, 40))[0, :2]
    assert torch.equal(states_of(T5Encoder.for_captions([], "google-t5/t5-small"), [8, 1])[0], together)


def test_the_caption_that_was_used_longest_ago_makes_room(t5, monkeypatch):
    monkeypatch.setattr(known_states, "MAX_NUMBERS", 4 * t5.dim)
    for word in (5, 6, 5, 7, 5):
        states_of(t5, [word, 1])
    assert len(t5.passes) == 3
    states_of(t5, [6, 1])
    assert len(t5.passes) == 4
