"""The compiled decoding step equals the modules' own forward pass."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from audiotrain.nn import cpu_step
from audiotrain.nn.context import Condition, Context, fuse
from audiotrain.nn.cpu_step import CpuStep, Matrix
from audiotrain.nn.decoding import Stepper
from audiotrain.nn.fast_decoding import set_precision
from audiotrain.nn.lm import CodeLanguageModel, LanguageModel
from audiotrain.nn.transformer import TransformerConfig

SIZE = 24
STEP_SIZES = [4, 1, 1, 1, 1, 1]


@torch.no_grad()
def perturbed(lm):
    """With biases and gains that matter."""
    for weight in [*lm.parameters(), *lm.buffers()]:
        weight += 0.1 * torch.randn_like(weight)
    return lm


@torch.no_grad()
def error_of_stepping(lm, rows, context):
    """The largest difference between the logits of the CPU's step and those of a whole pass."""
    tokens = torch.randint(SIZE, (rows, 4, 9), generator=torch.Generator().manual_seed(0))
    lm.fast = True
    stepper = Stepper(lm, context, 12)
    logits = torch.stack([stepper.guided_logits(part, 1) for part in tokens.split(STEP_SIZES, 2)], 1)
    assert isinstance(stepper._fast_step, CpuStep)
    return float((logits - lm(tokens, context)[:, 3:]).abs().max())


@pytest.mark.parametrize(("rotary", "progress"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(("rows", "conditioned"), [(1, 0), (3, 2), (3, 3), (9, 1)])
def test_the_step_equals_a_whole_pass_with_padded_prompts(rows, conditioned, rotary, progress):
    torch.manual_seed(0)
    size = TransformerConfig(32, 2, 4, rotary=rotary, progress=progress)
    lm = perturbed(LanguageModel(size, 4, SIZE, True, end_token=rotary))
    mask = torch.arange(5) <= 2 * torch.arange(conditioned)[:, None]
    context = Context(torch.randn(conditioned, 5, 32), mask, text_per_frame=torch.rand(conditioned))
    assert error_of_stepping(lm, rows, context if conditioned else None) < 1e-5


@pytest.mark.parametrize("bias_shape", [(2, 32), (2, 7, 32)])
@pytest.mark.parametrize("by_codes", [False, True])
def test_the_step_equals_a_whole_pass_with_a_bias_and_with_code_vectors(bias_shape, by_codes):
    torch.manual_seed(0)
    size = TransformerConfig(32, 2, 4, rotary=by_codes)
    lm = CodeLanguageModel(size, 4, SIZE, False, code_width=3) if by_codes else LanguageModel(size, 4, SIZE, False)
    bias = Condition(torch.randn(bias_shape), torch.ones(bias_shape[:-1], dtype=torch.bool), "sum")
    assert error_of_stepping(perturbed(lm), 3, fuse([bias], torch.ones(2))) < 3e-5


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("has_null_prefix", [False, True])
def test_the_step_equals_a_whole_pass_after_a_padded_prefix(rotary, has_null_prefix):
    torch.manual_seed(0)
    lm = perturbed(LanguageModel(TransformerConfig(32, 2, 4, rotary=rotary), 4, SIZE, False))
    prefix = Condition(torch.randn(2, 3, 32), torch.tensor([[True, False, False], [True, True, True]]), "prefix")
    bias = Condition(torch.randn(2, 7, 32), torch.ones(2, 7, dtype=torch.bool), "sum")
    context = fuse([prefix, bias], torch.ones(2))
    if has_null_prefix:
        context = context._replace(null_prefix=torch.randn(2, 3, 32))
    assert error_of_stepping(lm, 4, context) < 1e-5


@torch.no_grad()
def test_a_layer_that_was_given_a_bias_keeps_it_in_decoding():
    lm = LanguageModel(TransformerConfig(32, 1, 4), 4, SIZE, False)
    lm.transformer.blocks[0].up = torch.nn.Linear(32, 128)
    lm.fast = True
    tokens = torch.randint(SIZE, (1, 4, 3))
    stepper = Stepper(lm, None, 3)
    logits = torch.stack([stepper.guided_logits(step, 1) for step in tokens.split(1, 2)], 1)
    torch.testing.assert_close(logits, lm(tokens, None))


def test_only_a_large_model_is_rounded_and_only_if_its_precision_is_auto(monkeypatch):
    torch.manual_seed(0)
    lm = perturbed(LanguageModel(TransformerConfig(32, 2, 4), 4, SIZE, False))
    weights = {name: weight.clone() for name, weight in lm.state_dict().items()}
    unrounded = error_of_stepping(lm, 2, None)

    monkeypatch.setattr(cpu_step, "MIN_INT16_WEIGHTS", 1000)
    assert 3 * unrounded < error_of_stepping(lm, 2, None) < 5e-4
    torch.testing.assert_close(lm.state_dict(), weights, atol=0, rtol=0)
    with monkeypatch.context() as small_machine:
        small_machine.setattr(cpu_step, "usable_memory", lambda: 1000)
        assert error_of_stepping(lm, 2, None) == unrounded
    set_precision(lm, "float32")
    assert error_of_stepping(lm, 2, None) == unrounded


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.int16, 5e-5), (np.int8, 1e-2)])
@pytest.mark.parametrize(("rows", "outputs", "width"), [(1, 1, 70), (2, 5, 33), (3, 7, 64), (8, 50, 129)])
def test_a_product_of_any_shape_is_as_exact_as_its_weights(dtype, tolerance, rows, outputs, width):
    torch.manual_seed(0)
    weight = torch.randn(outputs + 1, width) * torch.logspace(-3, 3, outputs + 1)[:, None]
    weight[0] = 0
    x = torch.randn(rows, width)
    errors = (Matrix.of(weight, dtype).multiply(x) - x @ weight.T).abs()
    assert (errors <= 3 * tolerance * weight.norm(dim=1)).all()


def test_a_rows_product_depends_neither_on_its_batch_nor_on_threads_nor_on_other_callers():
    multiply = Matrix.of(torch.randn(90, 600)).multiply
    x = torch.randn(5, 600)
    with ThreadPoolExecutor(3) as pool:
        alone = torch.stack(list(pool.map(multiply, x)))
    threads = torch.get_num_threads()
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            assert torch.equal(multiply(x), alone)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "threads"), [("default", 1), ("workqueue", 2)])
def test_the_kernels_keep_torchs_thread_count_and_serve_several_callers_and_a_fork(layer, threads):
    code = f"""
import os, numpy as np, torch
from concurrent.futures import ThreadPoolExecutor
from audiotrain.nn.cpu_step import Matrix
torch.set_num_threads({threads})
multiply = Matrix.of(torch.ones(512, 512)).multiply
assert multiply(torch.ones(512))[0] == 512 and torch.get_num_threads() == {threads}
assert all(y[0] == 512 for y in ThreadPoolExecutor(4).map(multiply, torch.ones(500, 512)))
if not os.fork():
    torch.set_num_threads(1)
    os._exit(round(float(Matrix.of(torch.ones(512, 512), np.int16).multiply(torch.ones(512))[0])) != 512)
assert os.wait()[1] == 0
"""
    variables = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": "3"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True)
