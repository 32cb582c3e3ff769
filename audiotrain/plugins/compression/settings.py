"""The sections that the compression recipes add to the config, under AudioCraft's names, and the codecs they build.

Each key's default and meaning are in conf/solver/compression.yaml.
"""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import nn

from audiotrain import UserError
from audiotrain.codec.mini import Mini
from audiotrain.codec.pretrained import Encodec
from audiotrain.config.values import (
    BelowOne,
    Flag,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Whole,
    between,
    must_be,
)
from audiotrain.utils.errors import suggest

Sizes = Annotated[list[PositiveInt], Field(min_length=1), must_be("a list [a,b] with each a whole number from 1 up")]
# The upper bounds only stop a mistyped number from filling the memory.
Width = Annotated[Whole, between(2, 4096)]
Codebooks = Annotated[Whole, between(1, 64)]
CodebookSize = Annotated[
    Whole, must_be("a power of 2 from 2 to 32768", lambda size: 2 <= size <= 2**15 and size.bit_count() == 1)
]


class Section(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def read(cls, key: str, node: Any) -> Self:
        """Check the config's section `key`. Keys that it lacks take their defaults."""
        try:
            return cls.model_validate(node or {})
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(next(iter(fault["loc"]), ""))
            if fault["type"] == "extra_forbidden":
                nearest = suggest(name, cls.model_fields).replace("mean ", f"mean {key}.")
                raise UserError(f"There is no key {key}.{name}.{nearest}") from None
            if not name:
                raise UserError(f"{key}={node} cannot work: it must be a section of keys.") from None
            raise UserError(f"{key}.{name}={fault['input']} cannot work: it must be {fault['msg']}.") from None


class Rvq(Section):
    n_q: Codebooks | None = None
    bins: CodebookSize = 2048
    decay: BelowOne = 0.99
    kmeans_iters: NonNegativeInt = 50
    dead_code_share: Annotated[NonNegative, must_be("a number from 0 to 0.4", lambda share: share <= 0.4)] = 0.1
    commitment_weight: NonNegative = 1.0


class Balancing(Section):
    balance_grads: Flag = True
    ema_decay: BelowOne = 0.999
    total_norm: Positive = 1.0


class Adversarial(Section):
    every: PositiveInt = 1
    warmup: NonNegativeInt = 0


class Discriminator(Section):
    filters: Width = 32
    n_ffts: Sizes = [1024, 2048, 512, 256, 128]
    hop_lengths: Sizes = [256, 512, 128, 64, 32]
    negative_slope: NonNegative = 0.3


class Seanet(Section):
    dimension: Width = 128
    n_filters: Annotated[Whole, between(2, 512)] = 64
    n_residual_layers: Annotated[Whole, between(0, 8)] = 1
    ratios: Annotated[Sizes, must_be("a list of up to 6 whole numbers", lambda sizes: len(sizes) <= 6)] = [8, 5, 4, 4]
    kernel_size: PositiveInt = 7
    residual_kernel_size: PositiveInt = 3
    last_kernel_size: PositiveInt = 7
    dilation_base: PositiveInt = 2
    compress: Annotated[Whole, between(1, 2)] = 2
    lstm: Annotated[Whole, between(1, 8)] = 2
    true_skip: Flag = True
    causal: Flag = False
    pad_mode: Annotated[Literal["constant", "reflect"], must_be("constant or reflect")] = "constant"


def encodec(sample_rate: PositiveInt, seanet: Any, codebooks: Codebooks, codebook_size: CodebookSize) -> Encodec:
    """An untrained EnCodec, in transformers' architecture."""
    size = Seanet.read("seanet", seanet)
    # transformers finds the number of codebooks by rounding down from the bandwidth, which is in kbit/s.
    bits = codebooks * math.ceil(sample_rate / math.prod(size.ratios)) * int(math.log2(codebook_size))
    bandwidth = bits / 1000 if bits / 1000 * 1000 >= bits else math.nextafter(bits / 1000, math.inf)
    codec = Encodec(
        target_bandwidths=[bandwidth],
        sampling_rate=sample_rate,
        hidden_size=size.dimension,
        num_filters=size.n_filters,
        num_residual_layers=size.n_residual_layers,
        upsampling_ratios=size.ratios,
        norm_type="weight_norm",
        kernel_size=size.kernel_size,
        last_kernel_size=size.last_kernel_size,
        residual_kernel_size=size.residual_kernel_size,
        dilation_growth_rate=size.dilation_base,
        use_causal_conv=size.causal,
        pad_mode=size.pad_mode,
        compress=size.compress,
        num_lstm_layers=size.lstm,
        trim_right_ratio=1.0,
        codebook_size=codebook_size,
        codebook_dim=size.dimension,
        use_conv_shortcut=not size.true_skip,
    )
    for layer in codec.modules():  # transformers starts these in its own way, and AudioCraft as torch does.
        if isinstance(layer, nn.LSTM | nn.ConvTranspose1d):
            layer.reset_parameters()
    return codec


def mini(codebooks: Codebooks, codebook_size: CodebookSize, dimensions: Width, width: Width) -> Mini:
    """An untrained `Mini`."""
    return Mini(codebooks, codebook_size, dimensions, width)
