"""`doctor` compares a model's fast paths with their plain versions."""

import pytest
import torch

import audiotrain
from audiotrain.commands.doctor.fast_paths import fast_paths
from audiotrain.nn import cpu_step, fast_decoding, kernels
from audiotrain.nn.conditioners import Prompt


def failures(model, dtype=torch.float32):
    paths = fast_paths(audiotrain.load(model), Prompt("a"), dtype, is_compiled=False)
    return [path.name for path in paths if not path.relative_error() <= path.tolerance]


def test_a_correct_model_passes_every_check_in_mixed_precision(trained):
    assert failures(trained, torch.bfloat16) == []


@pytest.mark.parametrize(
    ("owner", "function", "factor", "name"),
    [
        (kernels, "folded_cross_attention", 1.01, "training kernels"),
        (cpu_step.CpuStep, "__call__", 1.01, "decoding step"),
        (fast_decoding.Int8Linear, "forward", 3, "int8 decoding"),
    ],
)
def test_a_fast_path_that_is_wrong_is_found(trained, monkeypatch, owner, function, factor, name):
    right = getattr(owner, function)
    monkeypatch.setattr(owner, function, lambda *arguments: factor * right(*arguments))
    assert failures(trained) == [name]
