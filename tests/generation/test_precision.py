import pytest
import torch

import audiotrain
from audiotrain.nn.conditioners.prompts import Prompt
from audiotrain.nn.quantization import Int8Linear


@pytest.mark.parametrize("rows", [2, 40])
def test_int8_weights_stay_within_a_percent(rows):
    torch.manual_seed(0)
    weight = torch.randn(50, 64)
    x = torch.randn(rows, 1, 64)
    expected = x @ weight.T
    assert (Int8Linear(weight)(x) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_smaller_weights_give_nearly_the_same_logits(cli, trained, precision):
    plain = audiotrain.load(trained)
    small = audiotrain.load(trained, precision=precision)
    tokens = plain.generate_tokens(["a flute tune"], seed=0)
    prompts = [Prompt("a flute tune")]
    expected = plain.lm(tokens, plain.context(prompts))
    found = small.lm(tokens, small.context(prompts)).float()
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()
    cli("generate", trained, "--text", "flute", "--precision", precision, "--out", "a.wav")
