import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from audiotrain.nn import kernels
from audiotrain.nn.context import Context
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.transformer import TransformerConfig

SIZE = 24


@pytest.mark.parametrize("speech", [False, True], ids=["music", "speech"])
@pytest.mark.parametrize("frames", [20, 150])
def test_folded_cross_attention_gives_the_same_value_and_gradient_with_less_arithmetic(monkeypatch, frames, speech):
    lm = LanguageModel(TransformerConfig(32, 2, 4, rotary=speech, progress=speech), 4, SIZE, True)
    tokens = torch.randint(SIZE, (3, 4, frames))
    states = torch.randn(2, 3, 32, requires_grad=True)
    mask = torch.tensor([[True, False, False], [True, True, True]])
    context = Context(states, mask, text_per_frame=torch.ones(2))

    def results_and_flops():
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            loss = lm.loss(tokens, context) / frames
        gradients = torch.autograd.grad(loss, [states, *lm.parameters()])
        return [loss, *gradients], counter.get_total_flops()

    fast, fast_flops = results_and_flops()
    monkeypatch.setattr(kernels, "is_cpu_training", lambda x: False)
    plain, plain_flops = results_and_flops()

    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    if speech:  # Its rotations come between the matrices.
        assert fast_flops == plain_flops
    else:
        assert fast_flops < plain_flops


@pytest.mark.parametrize("checkpointing", [False, True])
def test_no_block_may_choose_cudnn_attention_and_the_callers_choice_is_put_back(checkpointing):
    lm = LanguageModel(TransformerConfig(32, 1, 4), 4, SIZE, False)
    lm.transformer.checkpointing = checkpointing
    allowed = []
    layer = lm.transformer.blocks[0].self_attention
    layer.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    lm.loss(torch.randint(SIZE, (2, 4, 9)), None).backward()
    assert allowed == [False] * (1 + checkpointing)
    assert torch.backends.cuda.cudnn_sdp_enabled()
