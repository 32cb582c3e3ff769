"""Fake tensors on cuda:1, which hold no data and need no GPU, but raise when they meet a tensor from elsewhere."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from audiotrain.codec.spectral import Spectral
from audiotrain.models.losses import CrossEntropy, PhoneDuration, PhonePitch
from audiotrain.models.melody import Melody
from audiotrain.nn.conditioners import Conditioner, Conditions
from audiotrain.nn.context import Condition, fuse
from audiotrain.nn.decoding import Sampling, Stepper, next_frames
from audiotrain.nn.fast_decoding import set_precision
from audiotrain.nn.lm import CodeLanguageModel, LanguageModel
from audiotrain.nn.lora import add_lora
from audiotrain.nn.phones import AlignedConditioner, PhoneEncoder, Prosody
from audiotrain.nn.text_encoders import BuiltinEncoder, TranscriptEncoder
from audiotrain.nn.transformer import TransformerConfig
from audiotrain.utils.errors import UserError

GPU = torch.device("cuda:1")


class WithoutDeviceGuards(TorchFunctionMode):
    """These methods select the real device first, which a CPU build of torch cannot do. None of them minds devices."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = ("__getitem__", "__setitem__", "__invert__", "copy_", "contiguous")
        if getattr(function, "__name__", "") not in names or args[0].device != GPU:
            return function(*args, **kwargs or {})
        moved = [leaf for leaf in tree_leaves(args) if isinstance(leaf, FakeTensor) and leaf.device == GPU]
        for tensor in moved:
            tensor.fake_device = torch.device("cpu")
        result = function(*args, **kwargs or {})
        if result is not None:
            moved.append(result)
        for tensor in moved:
            tensor.fake_device = GPU
        return result


@contextmanager
def on_fake_gpu(*modules):
    with FakeTensorMode(), WithoutDeviceGuards(), torch.no_grad():
        for module in torch.nn.ModuleList(modules).modules():
            replace_by_fakes(module._parameters)
            replace_by_fakes(module._buffers)
        yield


def replace_by_fakes(tensors):
    for name, tensor in tensors.items():
        if tensor is not None:
            tensors[name] = empty(*tensor.shape, dtype=tensor.dtype)


def empty(*shape, dtype=torch.long):
    return torch.empty(shape, dtype=dtype, device=GPU)


def conditions_for(rows):
    features, masks = {"melody": empty(rows, 3, 12, dtype=torch.float32)}, {"melody": empty(rows, 3, dtype=torch.bool)}
    return Conditions(empty(rows, 5), empty(rows, 1), empty(rows), empty(rows, dtype=torch.bool), features, masks)


@pytest.mark.parametrize("speech", [False, True])
def test_the_loss_and_decoding_keep_every_tensor_on_the_models_device(speech):
    size = {"dim": 16, "num_layers": 1, "num_heads": 2}
    conditioner = Conditioner(
        32,
        TranscriptEncoder(["a"], rotary=True, **size) if speech else BuiltinEncoder(["a"], **size),
        {"artist": ["Ana"]},
    )
    lm = LanguageModel(TransformerConfig(32, 1, 4, rotary=speech, progress=speech), 2, 24, True, speech)
    model = torch.nn.ModuleDict({"lm": lm})
    add_lora(model, model.state_dict(), 2, 4)
    if not speech:
        conditioner.add("melody", Melody("sum", 4, 0.5), "audio")
    with on_fake_gpu(conditioner, lm):
        context = conditioner(conditions_for(1))
        assert lm.loss(empty(2, 2, 6), context).device == GPU
        lm.end_token = False  # Ending reads a value, which a fake tensor lacks.
        assert next(next_frames(lm, empty(1, 2, 3), 2, context, Sampling(top_p=0.5), None)).device == GPU
        stepper = Stepper(lm, context, 4)
        stepper(empty(1, 2, 1))
        stepper._cache[0].position = empty(1)  # As under a CUDA graph.
        assert stepper(empty(1, 2, 1)).device == GPU
        with pytest.raises(UserError, match="use bfloat16"):
            set_precision(lm, "int8")


def test_a_prefix_and_a_bias_for_each_frame_stay_on_the_models_device():
    lm = LanguageModel(TransformerConfig(32, 1, 4, rotary=True), 2, 24, False)
    with on_fake_gpu(lm):
        states = empty(1, 3, 32, dtype=torch.float32)
        mask = empty(1, 3, dtype=torch.bool)
        context = fuse([Condition(states, mask, "prefix"), Condition(states, mask, "sum")], empty(1))
        assert lm.loss(empty(2, 2, 6), context).device == GPU
        assert next(next_frames(lm, empty(1, 2, 3), 2, context, Sampling(), None)).device == GPU


def test_the_spectral_codec_encodes_on_its_device():
    codec = Spectral()
    with on_fake_gpu(codec):
        assert codec.encode(empty(2, 6400, dtype=torch.float32)).device == GPU


def test_a_tensor_left_on_the_cpu_is_caught():
    lm = LanguageModel(TransformerConfig(32, 1, 4), 2, 24, False)
    with on_fake_gpu(lm), pytest.raises(RuntimeError, match=r"[Dd]evice"):
        lm(torch.empty(1, 2, 3, dtype=torch.long), None)


def test_an_aligned_voices_losses_stay_on_the_gpu():
    conditioner = AlignedConditioner(16, PhoneEncoder(["a"], [], 16, 1, 0.1), {"speaker": ["ana"]})
    lm = CodeLanguageModel(TransformerConfig(16, 1, 2), 2, 30, False, code_width=3, input_noise=0.5)
    with on_fake_gpu(conditioner, lm):
        prosody = Prosody(*torch.ones(3, 2, 5, device=GPU))
        context, predicted = conditioner(conditions_for(2), prosody, 4)
        tokens = torch.zeros(2, 2, 4, dtype=torch.long, device=GPU)
        output = lm.compute_predictions(tokens, context)
        output.model, output.extras["prosody"] = SimpleNamespace(lm=lm), predicted
        batch = SimpleNamespace(tokens=tokens, prosody=prosody)
        losses = [loss(output, batch) for loss in (CrossEntropy(), PhoneDuration(), PhonePitch())]
    assert {loss.device for loss in losses} == {GPU}
