import pytest
import torch

from audiotrain.nn import fast_decoding
from audiotrain.nn.code_lm import CodeLanguageModel
from audiotrain.nn.conditioners.fuser import Condition, fuse
from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.context import Context
from audiotrain.nn.decoding import Stepper
from audiotrain.nn.fast_decoding import CpuStep, GraphStep
from audiotrain.nn.lm import LanguageModel

SIZE = 24
STEP_SIZES = [4, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("speech", [False, True], ids=["music", "speech"])
@torch.no_grad()
def test_decoding_with_fixed_shapes_as_a_cuda_graph_needs_equals_a_whole_pass(speech):
    torch.manual_seed(0)
    lm = LanguageModel(TransformerConfig(32, 2, 4, rotary=speech, progress=speech), 4, SIZE, True)
    tokens = torch.randint(SIZE, (2, 4, 9))
    context = Context(torch.randn(1, 5, 32), torch.ones(1, 5, dtype=torch.bool), torch.randn(1, 32), torch.ones(1))
    cache = lm.transformer.new_cache(12)
    first, *rest = tokens.split(STEP_SIZES, 2)
    lm(first, context, cache)

    step = GraphStep(lm, context, cache, rest[0])
    states = torch.stack([step(column) for column in rest], 1)

    torch.testing.assert_close(lm.logits(states), lm(tokens, context)[:, 4:], atol=1e-5, rtol=0)


@pytest.mark.survives_errors
def test_a_step_that_cannot_be_captured_runs_plainly_with_a_note(monkeypatch, capfd):
    def refuse(device):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "device", refuse)
    run = fast_decoding._graphed_if_possible(lambda: torch.ones(1), torch.device("cuda"))
    assert run() == 1
    assert "cannot run as a CUDA graph here: operation not permitted" in capfd.readouterr().err


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize(("rows", "conditioned"), [(1, 0), (3, 2), (3, 3), (9, 1)])
@torch.no_grad()
def test_the_cpu_step_equals_a_whole_pass_with_padded_prompts(rows, conditioned, rotary):
    torch.manual_seed(0)
    lm = LanguageModel(TransformerConfig(32, 2, 4, rotary=rotary), 4, SIZE, True, end_token=rotary)
    for weight in lm.parameters():
        weight += 0.1 * torch.randn_like(weight)
    tokens = torch.randint(SIZE, (rows, 4, 9))
    mask = torch.arange(5) <= 2 * torch.arange(conditioned)[:, None]
    context = Context(torch.randn(conditioned, 5, 32), mask) if conditioned else None

    stepper = Stepper(lm, context, 12, fast=True)
    logits = torch.stack([stepper.logits(stepper(part)) for part in tokens.split(STEP_SIZES, 2)], 1)

    assert isinstance(stepper._step, CpuStep)
    torch.testing.assert_close(logits, lm(tokens, context)[:, 3:], atol=1e-5, rtol=0)


@pytest.mark.parametrize("bias_shape", [(2, 32), (2, 7, 32)])
@pytest.mark.parametrize("by_codes", [False, True])
@torch.no_grad()
def test_the_cpu_step_equals_a_whole_pass_with_a_bias_and_with_code_vectors(bias_shape, by_codes):
    torch.manual_seed(0)
    size = TransformerConfig(32, 2, 4, rotary=by_codes)
    lm = CodeLanguageModel(size, 4, SIZE, False, code_width=3) if by_codes else LanguageModel(size, 4, SIZE, False)
    for weight in [*lm.parameters(), *lm.buffers()]:
        weight += 0.1 * torch.randn_like(weight)
    tokens = torch.randint(SIZE, (3, 4, 9))
    bias = torch.randn(bias_shape)
    context = fuse([Condition(bias, torch.ones(bias_shape[:-1], dtype=torch.bool), "sum")], torch.ones(2))

    stepper = Stepper(lm, context, 12, fast=True)
    logits = torch.stack([stepper.logits(stepper(part)) for part in tokens.split(STEP_SIZES, 2)], 1)

    assert isinstance(stepper._step, CpuStep)
    torch.testing.assert_close(logits, lm(tokens, context)[:, 3:], atol=1e-5, rtol=0)
