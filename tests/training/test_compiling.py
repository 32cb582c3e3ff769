import pytest
import torch
import torch._inductor.config
from helpers import assert_same_weights, metrics


def test_compiled_blocks_train_as_plain_ones_do(train):
    settings = ("optim.optimizer=adamw", "optim.lr=1e-3", "optim.steps=1", "generate.every_steps=1")
    train(*settings, run="plain")
    try:
        # Or it would start Python and import torch once for each instruction set, to see if that works.
        with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):
            train(*settings, "compile=true")
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    finally:
        torch.compiler.reset()
    assert metrics("run", "grad_norm")[0][1] == pytest.approx(metrics("plain", "grad_norm")[0][1], rel=1e-4)
    assert_same_weights("plain", "run", tolerance=1e-4)
