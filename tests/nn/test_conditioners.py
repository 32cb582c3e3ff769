"""Text encoders and labels."""

import pickle

import pytest
import torch

from audiotrain.nn.conditioners import Conditioner, Prompt
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.text_encoders import BuiltinEncoder, T5Encoder, TextEncoder
from audiotrain.nn.transformer import TransformerConfig
from audiotrain.utils.errors import UserError

TOKENS = torch.arange(20).view(1, 4, 5)


class Bytes(TextEncoder):
    def __init__(self, dim=8):
        super().__init__()
        self.dim = dim
        self.embedding = torch.nn.Embedding(256, dim)

    def forward(self, ids, mask):
        return self.embedding(ids)


@pytest.fixture
def lm():
    return LanguageModel(TransformerConfig(32, 2, 4), 4, 24, conditioned=True)


@pytest.fixture(params=["builtin", "t5", "plug-in"])
def conditioner(request):
    if request.param == "t5":
        text = T5Encoder.for_captions([], str(request.getfixturevalue("t5_folder")))
    elif request.param == "builtin":
        text = BuiltinEncoder.for_captions(["calm piano"], 100, dim=16, num_layers=1, num_heads=2)
    else:
        text = Bytes.for_captions(["calm piano"])
    return Conditioner(32, text, {"artist": ["Ana", "Bo"]}).train()


def logits_for(lm, conditioner, *prompts):
    context = conditioner(conditioner.encode_prompts(prompts))
    return lm(TOKENS.expand(len(prompts), -1, -1), context)


def test_an_empty_prompt_equals_no_cross_attention(lm, conditioner):
    null, prompted = logits_for(lm, conditioner, Prompt(), Prompt("calm piano"))
    torch.testing.assert_close(null, lm(TOKENS, None)[0])
    assert not torch.allclose(null, prompted, atol=1e-3)


@pytest.mark.parametrize("prompt", [Prompt("calm"), Prompt("", {"artist": "Bo"}), Prompt("piano", {"artist": "Ana"})])
def test_a_prompt_means_the_same_beside_a_longer_one(lm, conditioner, prompt):
    beside = logits_for(lm, conditioner, prompt, Prompt("calm piano " * 9, {"artist": "Ana"}))
    torch.testing.assert_close(beside[:1], logits_for(lm, conditioner, prompt), atol=1e-5, rtol=0)


def test_each_label_value_has_its_own_embedding(lm, conditioner):
    ana, bo = logits_for(lm, conditioner, Prompt("", {"artist": "Ana"}), Prompt("", {"artist": "Bo"}))
    assert not torch.allclose(ana, bo, atol=1e-3)


def test_every_trainable_weight_has_a_gradient_even_when_all_prompts_are_dropped(lm, conditioner):
    logits_for(lm, conditioner, Prompt()).sum().backward()
    trainable = [weight for weight in (*lm.parameters(), *conditioner.parameters()) if weight.requires_grad]
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in trainable)
    assert sum(weight.numel() for weight in trainable) < 100_000  # T5 is not among them.


def test_a_minimal_encoder_has_settings_a_tokenizer_and_a_fixed_vocabulary():
    conditioner = Conditioner(32, Bytes.for_captions(["calm"], dim=4), {})
    assert conditioner.text.settings() == {"dim": 4}
    assert conditioner.grow_vocabulary(["loud"]) == []
    in_a_worker = pickle.loads(pickle.dumps(conditioner.encode_prompts))
    assert in_a_worker([Prompt("é")]).text.tolist() == [[195, 169]]


def test_a_subclass_of_a_trained_encoder_keeps_its_own_arguments_as_it_grows():
    class Scaled(BuiltinEncoder):
        def __init__(self, vocabulary, scale=1, **transformer):
            super().__init__(vocabulary, **transformer)

    encoder = Scaled.for_captions(["calm"], 100, scale=2, dim=8, num_layers=1, num_heads=2)
    assert encoder.grow(["calm piano"]) == ["piano"]
    assert encoder.settings()["scale"] == 2
    assert encoder.settings()["vocabulary"] == ["calm", "piano"]


def test_an_encoder_without_a_width_or_with_an_unknown_place_is_named():
    encoder = Bytes()
    encoder.place = "suffix"
    with pytest.raises(UserError, match=r"Bytes names the place 'suffix'.*cross, prefix, sum"):
        Conditioner(32, encoder, {})
    del encoder.dim
    with pytest.raises(UserError, match="Bytes has no dim"):
        Conditioner(32, encoder, {})


@pytest.fixture
def t5(t5_folder):
    encoder = T5Encoder.for_captions([], str(t5_folder))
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


def test_a_captions_states_do_not_depend_on_what_it_was_first_met_with(t5, t5_folder):
    together = states_of(t5, [8, 1], range(1, 40))[0, :2]
    assert torch.equal(states_of(T5Encoder.for_captions([], str(t5_folder)), [8, 1])[0], together)


def test_the_caption_that_was_used_longest_ago_makes_room(t5, monkeypatch):
    monkeypatch.setattr("audiotrain.nn.text_encoders.MAX_CACHED_NUMBERS", 4 * t5.dim)
    for word in (5, 6, 5, 7, 5):
        states_of(t5, [word, 1])
    assert len(t5.passes) == 3
    states_of(t5, [6, 1])
    assert len(t5.passes) == 4
