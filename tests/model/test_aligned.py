import pytest
import torch
from torch.nn import functional as F

from audiotrain.nn.code_lm import CodeLanguageModel
from audiotrain.nn.conditioners.aligned import AlignedConditioner
from audiotrain.nn.conditioners.phones import PhoneEncoder
from audiotrain.nn.conditioners.prompts import Prompt, Prosody
from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.kernels.code_entropy import code_cross_entropy
from audiotrain.nn.kernels.cross_entropy import UNSCORED


@pytest.fixture
def conditioner():
    torch.manual_seed(0)
    return AlignedConditioner(16, PhoneEncoder(list("abc"), ["ʃ", "ʒ", "m"], 16, 3, 0.1), {}).eval()


def bias(conditioner, texts, durations, frames, start=0):
    prosody = Prosody(durations.cumsum(1) - durations - start, durations, torch.zeros_like(durations))
    context, _ = conditioner(conditioner.encode_prompts([Prompt(text) for text in texts]), prosody, frames)
    return context.bias[:, :frames]


def test_the_fast_loss_equals_the_plain_one_with_its_gradient():
    torch.manual_seed(0)
    queries, keys = (30 * torch.randn(3, 20, 4)).requires_grad_(), torch.randn(3, 50, 4)
    targets = torch.randint(50, (3, 20)).index_fill(1, torch.tensor([2, 7]), UNSCORED)
    fast = code_cross_entropy(queries, keys, targets)
    plain = F.cross_entropy((queries @ keys.mT).flatten(0, 1), targets.flatten(), reduction="sum")
    torch.testing.assert_close(fast, plain)
    gradients = [torch.autograd.grad(2 * loss, queries)[0] for loss in (fast, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_the_likeliest_token_is_the_code_nearest_to_what_a_head_predicts():
    torch.manual_seed(0)
    lm = CodeLanguageModel(TransformerConfig(16, 1, 2), 2, 30, False, code_width=3)
    lm.start_from_codes(torch.randn(2, 30, 3))
    outputs = F.pad(lm.codes[[0, 1], [5, 17]], (0, 1), value=2.0).flatten()[None]
    assert lm.scores(outputs).argmax(-1).tolist() == [[5, 17]]


def test_a_crop_has_the_states_of_the_same_frames_of_the_whole_sentence(conditioner):
    durations = 1 + 4 * torch.rand(1, 14)
    whole = bias(conditioner, ["abc cab bca abc"], durations, 30)
    torch.testing.assert_close(bias(conditioner, ["abc cab bca abc"], durations, 10, start=12), whole[:, 12:22])


def test_a_row_is_the_same_beside_a_longer_one(conditioner):
    durations = torch.tensor([[2.0, 3, 2.5, 2, 0, 0, 0], [3] * 7])
    together = bias(conditioner, ["ab", "abcab"], durations, 21)
    torch.testing.assert_close(together[:1, :10], bias(conditioner, ["ab"], durations[:1, :4], 10))


def test_a_phone_shorter_than_a_frame_is_not_lost(conditioner):
    conditioner.text.convolutions.blocks = torch.nn.ModuleList()  # So that no neighbour can speak for it.
    durations = torch.tensor([[2, 2.1, 0.3, 2, 2]])
    assert not torch.allclose(*bias(conditioner, ["aba", "aca"], durations.expand(2, -1), 9), atol=1e-2)


def test_a_sound_that_was_never_heard_is_encoded_like_one_that_is_made_alike(conditioner):
    encoder = conditioner.text
    ids = conditioner.encode_prompts([Prompt(symbol) for symbol in "ʒʃm"]).text
    voiced, voiceless, nasal = encoder(ids, ids >= 0)[:, 1]
    assert torch.dist(voiced, voiceless) < torch.dist(voiced, nasal)
    assert encoder.tokenizer.unseen("aʒ") == ["ʒ"]
