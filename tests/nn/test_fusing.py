"""Each way of fusing a condition, in training and in decoding."""

import pytest
import torch

from audiotrain.nn.conditioners import Conditioner, Prompt
from audiotrain.nn.context import Condition, fuse
from audiotrain.nn.decoding import Sampling, Stepper, continue_tokens
from audiotrain.nn.fast_decoding import GraphStep
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.text_encoders import TextEncoder
from audiotrain.nn.transformer import TransformerConfig

SIZE = 24
PROMPTS = [Prompt("abcde", {"artist": "Ana"}, 9), Prompt("x", {}, 9), Prompt("", {"artist": "Bo"}, 9)]


class Cross(TextEncoder):
    def __init__(self):
        super().__init__()
        self.dim = 16
        self.embedding = torch.nn.Embedding(256, self.dim)

    def forward(self, ids, mask):
        return self.embedding(ids)


class Prefix(Cross):
    place = "prefix"


class SumForEachFrame(Cross):
    place = "sum"


class SumForEachRow(SumForEachFrame):
    def forward(self, ids, mask):
        return (self.embedding(ids) * mask[..., None]).sum(1)


class PrefixWithCrossLabels(Prefix):
    label_place = "cross"


class PrefixWithSummedLabels(Prefix):
    label_place = "sum"


@pytest.fixture(params=[Cross, Prefix, SumForEachFrame, SumForEachRow, PrefixWithCrossLabels, PrefixWithSummedLabels])
def conditioner(request):
    return Conditioner(32, request.param(), {"artist": ["Ana", "Bo"]})


@pytest.fixture(params=[False, True], ids=["sinusoids", "rotary"])
def lm(request, conditioner):
    return model_for(conditioner, rotary=request.param, progress=request.param)


def model_for(conditioner, **switches):
    return LanguageModel(TransformerConfig(32, 2, 4, **switches), 4, SIZE, conditioner.needs_cross_attention())


def context_for(conditioner, prompts):
    return conditioner(conditioner.encode_prompts(prompts))


def decode(lm, context, frames, guidance):
    nothing = torch.zeros(context.rows, 4, 0, dtype=torch.long)
    sampling = Sampling(temperature=0, guidance=guidance)
    lm.fast = True
    return continue_tokens(lm, nothing, frames, context, sampling, torch.Generator())


def test_only_a_model_with_something_in_cross_has_cross_attention(conditioner):
    names = model_for(conditioner).state_dict()
    has_layers = any("cross_attention" in name for name in names)
    assert conditioner.active
    assert has_layers == (type(conditioner.text) in (Cross, PrefixWithCrossLabels))


def test_a_row_gives_the_same_logits_alone_as_beside_longer_conditions(lm, conditioner):
    tokens = torch.randint(SIZE, (3, 4, 9))
    together = lm(tokens, context_for(conditioner, PROMPTS))
    for row, prompt in enumerate(PROMPTS):
        alone = lm(tokens[row, None], context_for(conditioner, [prompt]))
        torch.testing.assert_close(together[row, None], alone, atol=1e-5, rtol=0)


def test_a_null_prompt_and_a_row_past_the_context_both_equal_no_condition(lm, conditioner):
    tokens = torch.randint(SIZE, (3, 4, 9))
    logits = lm(tokens, context_for(conditioner, [PROMPTS[0], Prompt()]))
    unconditioned = lm(tokens, None)
    torch.testing.assert_close(logits[1:], unconditioned[1:], atol=1e-5, rtol=0)
    assert not torch.allclose(logits[0], unconditioned[0], atol=1e-3)


def test_no_condition_is_scored_and_every_weight_has_a_gradient_when_all_are_dropped(lm, conditioner):
    tokens = torch.randint(SIZE, (2, 4, 9))
    lm.transformer.checkpointing = True
    loss = lm.loss(tokens, context_for(conditioner, [Prompt()]))
    loss.backward()
    torch.testing.assert_close(loss, lm.loss(tokens, None))
    assert all(weight.grad.isfinite().all() for weight in (*lm.parameters(), *conditioner.parameters()))


@torch.no_grad()
def test_plain_fast_and_fixed_shape_steps_all_equal_a_whole_pass(lm, conditioner):
    tokens = torch.randint(SIZE, (4, 4, 9))
    context = context_for(conditioner, PROMPTS)
    first, *rest = tokens.tensor_split(list(range(2, 9)), 2)
    expected = lm.states(tokens, context, None)[:, 2:]

    plain = Stepper(lm, context, 9)
    lm.fast = True
    fast = Stepper(lm, context, 9)
    cache = lm.transformer.new_cache(context.prefix_length + 12)
    plain(first)
    fast(first)
    lm(first, context, cache)

    for step in (plain, fast, GraphStep(lm, context, cache, rest[0])):
        states = torch.stack([step(column) for column in rest], 1)
        torch.testing.assert_close(states, expected, atol=1e-5, rtol=0)


@torch.no_grad()
def test_guidance_pushes_away_from_the_null_condition(lm, conditioner):
    context = context_for(conditioner, PROMPTS)
    tokens = decode(lm, context, 9, guidance=3)
    prompted = lm.teacher_forced_logits(tokens, context)
    null = lm.teacher_forced_logits(tokens, None)
    assert torch.equal((null + 3 * (prompted - null)).argmax(-1), tokens)
    assert not torch.equal(prompted.argmax(-1), tokens)


def test_a_tiny_model_learns_which_clip_each_prompt_asks_for(conditioner, overfit):
    lm = model_for(conditioner)
    clips = torch.randint(SIZE, (3, 4, 6))
    overfit(lambda: lm.loss(clips, context_for(conditioner, PROMPTS)), lm, conditioner, steps=60)
    assert torch.equal(decode(lm, context_for(conditioner, PROMPTS), 6, guidance=1), clips)


def test_a_model_learns_to_follow_a_new_text_frame_by_frame(overfit):
    conditioner = Conditioner(32, SumForEachFrame(), {})
    lm = LanguageModel(TransformerConfig(32, 1, 4), 4, SIZE, False, delay_pattern=(0, 0, 0, 0))

    def random_digits():
        digits = torch.randint(10, (8, 12))
        prompts = [Prompt("".join(map(str, row))) for row in digits.tolist()]
        return digits[:, None].expand(-1, 4, -1), context_for(conditioner, prompts)

    overfit(lambda: lm.loss(*random_digits()), lm, conditioner, steps=60)
    tokens, context = random_digits()
    assert torch.equal(decode(lm, context, 12, guidance=1), tokens)


def test_a_vector_for_each_row_outlasts_one_for_each_frame():
    for_each_frame = Condition(torch.tensor([[[1.0], [2.0], [3.0]]]), torch.tensor([[True, True, False]]), "sum")
    for_each_row = Condition(torch.tensor([[10.0]]), torch.tensor([True]), "sum")
    context = fuse([for_each_frame, for_each_row], torch.ones(1))
    assert context.bias.flatten().tolist() == [11, 12, 10, 10]


@torch.no_grad()
def test_a_bidirectional_pass_sees_later_steps_but_no_masked_step_or_padded_condition(lm, conditioner):
    tokens = torch.randint(SIZE, (3, 4, 9))
    context = context_for(conditioner, PROMPTS)
    states = lm.bidirectional_states(tokens, context, (torch.arange(9) < 6).expand(3, -1))
    alone = lm.bidirectional_states(tokens[1:2, :, :6], context_for(conditioner, PROMPTS[1:2]))
    torch.testing.assert_close(states[1:2, :6], alone, atol=1e-5, rtol=0)
    assert not torch.allclose(states[:, 0], lm.bidirectional_states(tokens, context)[:, 0], atol=1e-3)
