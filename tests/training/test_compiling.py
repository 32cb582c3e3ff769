import pytest
import torch
import torch._inductor.config
from helpers import assert_same_weights, metrics


@pytest.mark.slow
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


@pytest.mark.slow
def test_bucketed_speech_is_compiled_whole_a_few_times_and_trains_as_plain_blocks_do(train_voice, monkeypatch):
    settings = ("optim.optimizer=adamw", "optim.lr=1e-3", "optim.steps=25", "transformer_lm.num_layers=2")
    # Micro-batches of two rows and of one, of which any may have the null condition.
    settings += ("dataset.batch_size=5", "dataset.micro_batch_size=2", "classifier_free_guidance.training_dropout=0.3")
    train_voice(*settings, run="plain")
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compile_module = torch.nn.Module.compile
    monkeypatch.setattr(torch.nn.Module, "compile", lambda block: compile_module(block, backend=count, fullgraph=True))
    try:
        train_voice(*settings, "compile=true")
    finally:
        torch.compiler.reset()
    assert 1 < len(graphs) < 8
    assert dict(metrics("run", "train/ce")) == pytest.approx(dict(metrics("plain", "train/ce")), abs=1e-3)
