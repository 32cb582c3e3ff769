import copy
import inspect
import json
import math
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

from audiotrain.codec.base import Codec, check_codec
from audiotrain.codec.spectral import Spectral
from audiotrain.utils.errors import UserError


class Pcm(Codec):
    sample_rate = 8000
    hop = 4
    codebooks = 4

    def __init__(self, levels=256, gain=1.0, **notes):
        super().__init__()
        self.codebook_size = levels
        self.gain = gain
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.dropout = torch.nn.Dropout()

    def encode(self, audio):
        levels = (self.dropout(audio * self.gain).clamp(-1, 1) + 1) / 2 * (self.codebook_size - 1)
        return levels.round().long().unflatten(1, (-1, self.hop)).mT

    def decode(self, tokens):
        return self.scale * (tokens.mT.flatten(1) / (self.codebook_size - 1) * 2 - 1)


def changed(**members):
    return type("Mine", (Pcm,), members)


def test_a_minimal_codec_passes_its_check_and_has_the_defaults():
    codec = Pcm.create(levels=16)
    random_state = torch.get_rng_state()
    check_codec(codec)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert codec.context == 0
    assert codec.code_vectors() is None
    assert not codec.needs_fitting


def test_the_example_in_the_contract_passes_the_check():
    example = Codec.__doc__.split('"pcm")\n')[1].split("A stored model")[0]
    names = {"Codec": Codec}
    exec(textwrap.dedent(example).replace("audiotrain.Codec", "Codec"), names)
    check_codec(names["Pcm"]())


def test_a_codec_with_a_fit_needs_fitting():
    codec = Spectral(codebook_size=8)
    assert codec.needs_fitting
    codec.fit([0.1 * torch.randn(32000)])
    check_codec(codec)


def test_a_codec_is_frozen_once_built_and_again_after_fitting_by_gradients():
    codec = Pcm()
    assert not codec.scale.requires_grad
    assert not codec.dropout.training
    check_codec(codec.requires_grad_())
    assert not codec.scale.requires_grad


def test_settings_are_the_constructors_arguments_with_their_defaults():
    sizes = [1, 2]
    codec = Pcm(16, sizes=sizes, strides=(3, 4))
    sizes.clear()
    expected = {"levels": 16, "gain": 1.0, "sizes": [1, 2], "strides": [3, 4]}
    assert codec.settings() == expected
    assert json.loads(json.dumps(codec.settings())) == expected
    assert copy.deepcopy(codec).settings() == expected
    assert list(inspect.signature(Pcm).parameters) == ["levels", "gain", "notes"]


def test_a_subclass_of_a_built_in_codec_keeps_its_own_arguments():
    class Narrow(Spectral):
        def __init__(self, bands=40):
            super().__init__(mels=bands)

    assert Narrow(bands=20).settings() == {"bands": 20}


@pytest.mark.parametrize("value", [Path("a"), np.float64(1), math.inf, {1: 2}, [{"a": torch.ones(1)}]], ids=repr)
def test_an_argument_that_is_not_plain_json_is_named(value):
    with pytest.raises(UserError, match=r"Pcm's setting extra holds .* cannot keep"):
        Pcm(extra=value).settings()


def test_an_argument_named_kind_is_refused():
    with pytest.raises(UserError, match="setting named kind"):
        Pcm(kind="linear").settings()


def test_a_missing_size_is_named():
    codec = Pcm()
    del codec.codebook_size
    with pytest.raises(UserError, match=r"Pcm has no codebook_size. Set self.codebook_size"):
        check_codec(codec)


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        (Pcm(65_536), "at most 65535"),
        (changed(hop=4.0)(), r"hop=4.0. It must be an int"),
        (changed(encode=lambda self, x: x.missing)(), r"Mine.encode fails on audio of shape \[2, 100\]"),
        (changed(encode=lambda self, x: Pcm.encode(self, x).numpy())(), "type ndarray. It must return a tensor"),
        (changed(encode=lambda self, x: Pcm.encode(self, x).mT)(), r"shape \[2, 25, 4\].*here \[2, 4, 25\]"),
        (changed(encode=lambda self, x: Pcm.encode(self, x).float())(), "must return torch.int64"),
        (changed(encode=lambda self, x: Pcm.encode(self, x) + 256)(), "must be from 0 to 255"),
        (changed(decode=lambda self, x: Pcm.decode(self, x)[:, None])(), r"Mine.decode returns the shape"),
        (changed(decode=lambda self, x: Pcm.decode(self, x).double())(), "must return torch.float32"),
        (changed(decode=lambda self, x: Pcm.decode(self, x) * math.nan)(), "NaN"),
        (changed(code_vectors=lambda self: torch.ones(4, 3, 2))(), r"Mine.code_vectors returns the shape"),
        (changed(settings=lambda self: {})(16), "does not rebuild the codec: its codebook_size differs"),
        (changed(settings=lambda self: {})(gain=2.0), "does not rebuild the codec: it gives other tokens"),
        (changed(settings=lambda self: {"levels": np.int64(256)})(), "setting levels holds"),
    ],
)
def test_a_mistake_in_a_codec_is_named(codec, message):
    with pytest.raises(UserError, match=message):
        check_codec(codec)
