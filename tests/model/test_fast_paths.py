import numpy as np
import pytest
import torch
from audiotrain.model.conditioner import Prompt
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import audiotrain
from audiotrain.codec import spectral
from audiotrain.corpus import demo
from audiotrain.generation.cpu_step import LeanStep
from audiotrain.generation.precision import Int8Linear
from audiotrain.generation.stepper import FixedStep, Stepper
from audiotrain.model.flops import forward_flops
from audiotrain.model.kernels import attention as cpu_attention
from audiotrain.model.kernels.cross_entropy import UNSCORED, cross_entropy
from audiotrain.model.lm import LanguageModel
from audiotrain.model.transformer import Context, TransformerConfig

SIZE = 24


@pytest.fixture(params=[False, True], ids=["music", "speech"])
def lm(request):
    torch.manual_seed(0)
    return LanguageModel(TransformerConfig(32, 2, 4, rotary=request.param, progress=request.param), 4, SIZE, True)


def context_for(rows):
    return Context(
        torch.randn(rows, 5, 32), torch.ones(rows, 5, dtype=torch.bool), torch.randn(rows, 32), torch.ones(rows)
    )


@pytest.mark.parametrize("spread", [1, 100])
def test_the_piecewise_loss_equals_plain_cross_entropy_in_value_and_gradient(spread):
    torch.manual_seed(0)
    states, heads = (spread * torch.randn(700, 8)).requires_grad_(), torch.randn(2 * 4096, 8, requires_grad=True)
    targets = torch.randint(4096, (700, 2)).masked_fill(torch.rand(700, 2) < 0.2, UNSCORED)
    fast = cross_entropy(states, heads, targets) / 1000
    plain = F.cross_entropy((states @ heads.T).view(1400, -1), targets.flatten(), reduction="sum") / 1000
    torch.testing.assert_close(fast, plain)
    for ours, theirs in zip(*(torch.autograd.grad(loss, (states, heads)) for loss in (fast, plain)), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("frames", [20, 61, 62, 150])
def test_cpu_attention_equals_the_fused_kernels_in_value_and_gradient_with_less_arithmetic(lm, monkeypatch, frames):
    tokens, states = torch.randint(SIZE, (3, 4, frames)), torch.randn(2, 3, 32, requires_grad=True)
    context = Context(states, torch.tensor([[True, False, False], [True] * 3]), None, torch.ones(2))

    def loss_and_gradients():
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            loss = lm.loss(tokens, context) / frames
        return (loss, torch.autograd.grad(loss, [states, *lm.parameters()])), counter.get_total_flops()

    fast, fewer = loss_and_gradients()
    monkeypatch.setattr(cpu_attention, "suits", lambda x: False)
    plain, flops = loss_and_gradients()
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    one_block = frames + 3 <= cpu_attention.BLOCK
    assert fewer == flops if lm.config.progress and one_block else fewer < flops


def test_skipping_cross_attention_equals_attending_to_the_null_condition(lm):
    tokens, told = torch.randint(SIZE, (3, 4, 7)), context_for(1)
    whole = Context(
        F.pad(told.states, (0, 0, 0, 0, 0, 2)), told.mask.expand(3, -1), F.pad(told.bias, (0, 0, 0, 2)), torch.ones(3)
    )
    skipped, plain = (torch.autograd.grad(lm.loss(tokens, context), list(lm.parameters())) for context in (told, whole))
    torch.testing.assert_close(skipped, plain, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_decoding_with_fixed_shapes_as_a_cuda_graph_needs_equals_a_whole_pass(lm):
    tokens, context = torch.randint(SIZE, (2, 4, 9)), context_for(1)
    cache, (first, *rest) = lm.transformer.new_cache(12), tokens.split([4, 1, 1, 1, 1, 1], 2)
    lm(first, context, cache)
    steps = torch.stack(list(map(FixedStep(lm, context, cache, rest[0]), rest)), 1)
    torch.testing.assert_close(lm.logits(steps), lm(tokens, context)[:, 4:], atol=1e-5, rtol=0)


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize(("rows", "told"), [(1, 0), (3, 2), (3, 3), (9, 1)])
@torch.no_grad()
def test_the_lean_step_equals_a_whole_pass_with_padded_prompts(rows, told, rotary):
    lm = LanguageModel(TransformerConfig(32, 2, 4, rotary=rotary), 4, SIZE, True, end_token=rotary)
    for weight in lm.parameters():
        weight += 0.1 * torch.randn_like(weight)
    tokens = torch.randint(SIZE, (rows, 4, 9))
    context = Context(torch.randn(told, 5, 32), torch.arange(5) <= 2 * torch.arange(told)[:, None]) if told else None
    stepper = Stepper(lm, context, 12, fast=True)
    steps = torch.stack([stepper.logits(stepper(part)) for part in tokens.split([4, 1, 1, 1, 1, 1], 2)], 1)
    assert isinstance(stepper._quick, LeanStep)
    torch.testing.assert_close(steps, lm(tokens, context)[:, 3:], atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [{}, {"sample_rate": 8000, "hop": 160, "window": 256, "mels": 96}])
def test_spectral_decoding_equals_dense_products_and_inverts_the_transform(monkeypatch, shape):
    codec = spectral.Spectral(codebook_size=32, **shape)
    tune = torch.from_numpy(demo.tune("piano", "D", 120, np.random.default_rng(0)))[: 80 * codec.hop]
    codec.fit([tune])
    tokens = codec.encode(tune.view(2, -1))
    fast = codec.decode(tokens)
    monkeypatch.setattr(spectral, "_sparse_product", lambda matrix: matrix.matmul)
    assert (fast - codec.decode(tokens)).norm() < 1e-3 * fast.norm()

    monkeypatch.setattr(spectral, "GRIFFIN_LIM_ROUNDS", 0)
    monkeypatch.setattr(torch, "polar", lambda *_: codec._stft(fast).mT)  # With its true phase, audio comes back whole.
    torch.testing.assert_close(codec.decode(tokens), fast)


@pytest.mark.parametrize("rows", [2, 40])
def test_int8_weights_stay_within_a_percent(rows):
    weight, x = torch.randn(50, 64, generator=torch.manual_seed(0)), torch.randn(rows, 1, 64)
    assert (Int8Linear(weight)(x) - x @ weight.T).norm() < 0.01 * (x @ weight.T).norm()


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_smaller_weights_give_nearly_the_same_logits(cli, trained, precision):
    plain, small = audiotrain.load(trained), audiotrain.load(trained, precision=precision)
    tokens = plain.generate_tokens(["a flute tune"], seed=0)
    expected, found = (model.lm(tokens, model.context([Prompt("a flute tune")])).float() for model in (plain, small))
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()
    cli("generate", trained, "--text", "flute", "--precision", precision, "--out", "a.wav")


def test_the_flop_count_equals_torchs_own_apart_from_attention():
    lm = LanguageModel(TransformerConfig(32, 2, 4), 4, SIZE, True)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        lm.loss(torch.randint(SIZE, (3, 4, 17)), context_for(2))
    products = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    attention = 2 * (3 * 4 * 20 * 20 * 32 / 2 + 2 * 4 * 20 * 5 * 32)
    assert forward_flops(lm, 3, 17, 2, 5) == products + attention
