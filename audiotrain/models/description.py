"""A model's description: everything but its weights, in plain types. Building from it imports and runs nothing stored.

A description names each replaceable part by a kind, and the registry says which class that is.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from audiotrain import migrate
from audiotrain.codec.base import Codec
from audiotrain.models.aligned_tts import AlignedTTSModel
from audiotrain.models.base import LOSSES_PREFIX, AudioLM
from audiotrain.models.music import MusicModel
from audiotrain.models.pace import SpeechProfile
from audiotrain.models.parler import ParlerTTS
from audiotrain.models.tts import TTSModel
from audiotrain.nn.conditioners import Source
from audiotrain.nn.decoding import MAX_GUIDANCE, Sampling
from audiotrain.nn.lora import add_lora
from audiotrain.nn.patterns import MAX_DELAY
from audiotrain.nn.transformer import TransformerConfig
from audiotrain.text.lexicon import read_lexicon
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError, first_line, listing
from audiotrain.utils.rebuildable import Rebuildable, Spec, is_built_in, load_weights
from audiotrain.utils.schemas import Probability, Schema, from_dict, schema_of

FORMAT = 3  # `migrate.upgrade_description` reads the earlier ones.
FAMILIES: dict[str, type[AudioLM]] = {cls.family: cls for cls in (MusicModel, TTSModel, AlignedTTSModel, ParlerTTS)}
# The built-in parts whose stored arguments are checked against their constructors' annotations.
ANNOTATED_KINDS = {
    ("codec", "mini"),
    ("codec", "spectral"),
    ("codec", "vocoder"),
    ("text_encoder", "phones"),
    ("text_encoder", "subwords"),
    ("conditioner", "melody"),
}

MAX_WINDOW = 2**31  # Frames.
RANGE_FACTORIES: set[Any] = {torch.arange, torch.hann_window, torch.linspace}
TENSOR_FACTORIES: set[Any] = {*RANGE_FACTORIES, torch.empty, torch.full, torch.ones, torch.zeros}
# How much more than its weights a model may allocate, since modules also make tensors that they do not store.
TIMES_THE_STORED = 4
SPARE_TENSORS = 1000
SPARE_NUMBERS = 2**26

StoredTransformer = Annotated[TransformerConfig, from_dict(TransformerConfig)]


class UnusablePart(UserError):
    """A description names a class that is not available, or that no longer fits what was stored."""


class Part(Schema):
    """A replaceable part: its kind, and beside that its constructor's arguments."""

    model_config = ConfigDict(extra="allow")

    kind: str

    def spec(self, group: str) -> Spec:
        try:
            return Spec(registry.lookup(group, self.kind), self.model_extra or {})
        except UserError as error:
            raise UnusablePart(*error.args) from error


class NamedConditioner(Schema):
    reads: Source
    encoder: Part

    @property
    def group(self) -> str:
        return "conditioner" if self.reads == "audio" else "text_encoder"


class _SamplingDefaults(Schema):
    temperature: NonNegativeFloat
    top_k: NonNegativeInt
    top_p: Probability
    guidance: float = Field(ge=0, le=MAX_GUIDANCE)


class _LanguageModelOptions(Schema):
    """Each variant of the language model has some of these."""

    model_config = ConfigDict(extra="forbid")

    end_token: bool = False
    ctc_symbols: NonNegativeInt = 0
    vocabulary: PositiveInt = 1
    code_width: PositiveInt = 1
    input_noise: NonNegativeFloat = 0.0
    delay_pattern: list[Annotated[int, Field(ge=0, le=MAX_DELAY)]] = Field(default_factory=list)


class Adapter(Schema):
    rank: PositiveInt
    alpha: PositiveFloat
    source: str
    frozen: list[str]  # The names of the tensors that come from the base.
    fingerprint: str  # Of those tensors.


class Description(Schema):
    """What `to_config` writes. Sizes that the weights also show are checked against those, by `from_config`."""

    family: Literal["music", "speech", "voice", "parler"]
    transformer: StoredTransformer
    channels: Literal[1, 2]
    window: int = Field(gt=0, lt=MAX_WINDOW)
    sampling: _SamplingDefaults
    lm: _LanguageModelOptions
    classes: dict[Literal["model", "block", "attention"], Part]  # Only the custom ones.
    codec: Part
    text_encoder: Part | None
    projected: bool
    labels: dict[str, list[str]]
    conditioners: dict[str, NamedConditioner]
    default_caption: str
    sources: dict[str, str]
    adapter: Adapter | None
    # Of some families.
    speaking: Annotated[SpeechProfile, from_dict(SpeechProfile)] | None = None
    descriptions: dict[str, str] | None = None

    def parts(self) -> dict[str, tuple[str, Part]]:
        """Each replaceable part with its registry group, by its key in the description."""
        parts = {"codec": ("codec", self.codec)}
        if self.text_encoder:
            parts["text_encoder"] = ("text_encoder", self.text_encoder)
        parts |= {f"classes.{group}": (group, part) for group, part in self.classes.items()}
        return parts | {f"conditioners.{name}": (one.group, one.encoder) for name, one in self.conditioners.items()}


class CodecDescription(Schema):
    """What `to_config` writes for a codec that was trained by itself."""

    family: Literal["codec"]
    codec: Part
    sources: dict[str, str]

    def parts(self) -> dict[str, tuple[str, Part]]:
        return {"codec": ("codec", self.codec)}


def describes_codec(config: Mapping[str, Any]) -> bool:
    return config.get("family") == "codec"


def parts_of(config: dict[str, Any]) -> dict[str, tuple[str, Part]]:
    """Check a description of either kind, and return its replaceable parts."""
    return (CodecDescription if describes_codec(config) else Description).check(config).parts()


class DataSizes(Schema):
    train: str
    valid: str
    labels: dict[str, int] | None = None  # How many clips each model labelled.


class Origin(Schema):
    """Where an export's weights came from."""

    model_config = ConfigDict(allow_inf_nan=True)  # A loss may be infinite.

    step: NonNegativeInt = 0
    weights: str = ""
    metrics: dict[str, float] = Field(default_factory=dict)
    data: DataSizes | None = None


class _Versioned(Schema):
    audiotrain_format: PositiveInt


class _TrainedEncoder(Schema):
    """Its arguments are a vocabulary or symbols, and the fields of a `TransformerConfig`."""

    size: StoredTransformer
    vocabulary: list[str] = Field(default_factory=list)
    symbols: list[str] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _nest_the_size(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments | {"size": arguments}


def to_config(model: AudioLM | Codec) -> dict[str, Any]:
    """A model's `Description` or a codec's `CodecDescription`, as plain types."""

    def part(group: str, spec: Spec) -> dict[str, Any]:
        return {"kind": registry.kind_of(group, spec.cls), **spec.settings}

    if isinstance(model, Codec):
        codec = part("codec", model.spec())
        return {"audiotrain_format": FORMAT, "family": "codec", "codec": codec, "sources": model.sources}
    conditioner = model.conditioner

    def named(reads: Source, encoder: Rebuildable) -> dict[str, Any]:
        return {"reads": reads, "encoder": part("conditioner" if reads == "audio" else "text_encoder", encoder.spec())}

    return {
        "audiotrain_format": FORMAT,
        "family": model.family,
        "transformer": asdict(model.lm.config),
        "channels": model.channels,
        "window": model.window,
        "sampling": {name: getattr(model.sampling, name) for name in _SamplingDefaults.model_fields},
        "lm": model.lm.options(),
        "classes": {group: part(group, spec) for group, spec in model.lm.custom_classes().items()},
        "codec": part("codec", model.codec.spec()),
        "text_encoder": None if conditioner.text is None else part("text_encoder", conditioner.text.spec()),
        "projected": conditioner.projected,
        "labels": model.labels,
        "conditioners": {name: named(conditioner.sources[name], one) for name, one in conditioner.named.items()},
        "default_caption": model.default_caption,
        "sources": model.sources,
        "adapter": model.adapter,
        **model.to_config(),
    }


def current_description(stored: Any, path: Path) -> dict[str, Any]:
    """A stored description of any format, in today's format and checked. Call it within `opening`."""
    stored_format = _Versioned.check(stored).audiotrain_format
    if stored_format > FORMAT:
        raise UserError(
            f"{path} has format {stored_format}, and this audiotrain reads up to {FORMAT}. Upgrade audiotrain."
        )
    config = migrate.upgrade_description(stored)
    for key, (group, part) in parts_of(config).items():
        # transformers checks the arguments of the parts that it builds, and a plug-in checks its own.
        if (group, part.kind) in ANNOTATED_KINDS:
            schema_of(registry.lookup(group, part.kind)).check(part.model_extra, within=key)
        elif group == "text_encoder" and part.kind in ("builtin", "transcript"):
            _TrainedEncoder.check(part.model_extra, within=key)
    return config


def specs_of(config: dict[str, Any]) -> dict[str, Spec]:
    """The class and arguments of each of a description's `parts`. Raises `UnusablePart` if a class is not available."""
    return {key: part.spec(group) for key, (group, part) in parts_of(config).items()}


def from_config(config: dict[str, Any], weights: Mapping[str, Tensor]) -> AudioLM | Codec:
    """The inverse of `to_config`. The model takes over the tensors of its state dict, apart from those of losses."""
    specs = specs_of(config)
    weights = {name: tensor for name, tensor in weights.items() if not name.startswith(LOSSES_PREFIX)}
    try:
        with _WithinWeights(weights):
            model = specs["codec"]() if describes_codec(config) else _build(Description.check(config), specs)
        model.sources = dict(config["sources"])
        _load(model, weights)
    except Exception as error:
        custom = [spec.cls.__name__ for spec in specs.values() if not is_built_in(spec.cls)]
        if not custom:
            raise
        raise UnusablePart(
            f"Its stored arguments or weights do not fit {listing(custom)} as the code is now ({first_line(error)}). "
            "Use the code that the model was trained with."
        ) from error
    return model


def _build(description: Description, specs: dict[str, Spec]) -> AudioLM:
    family = FAMILIES[description.family]
    codec = specs["codec"]()
    # The meta device skips drawing random weights that the stored ones would replace.
    encoders = {}
    for key, spec in specs.items():
        if key.startswith(("text_", "conditioners.")):
            with torch.device("meta" if getattr(spec.cls, "builds_on_meta", False) else "cpu"):
                encoders[key] = spec()
    with torch.device("meta"):
        conditioner = family.conditioner_class(
            description.transformer.dim, encoders.get("text_encoder"), description.labels, description.projected
        )
        for name, named in description.conditioners.items():
            conditioner.add(name, encoders[f"conditioners.{name}"], named.reads)

    # A custom class may have tensors that are not in its state dict, which would be lost there.
    with torch.device("cpu" if description.classes else "meta"):
        lm = family.lm_class.build(
            {group: specs[f"classes.{group}"] for group in description.classes},
            config=description.transformer,
            codebooks=codec.codebooks * description.channels,
            codebook_size=codec.codebook_size,
            conditioned=conditioner.needs_cross_attention(),
            **description.lm.model_dump(exclude_unset=True),
        )

    of_family: dict[str, Any] = {}
    if description.speaking:
        of_family["speaking"] = replace(description.speaking, lexicon=read_lexicon(description.speaking.lexicon))
    if description.descriptions is not None:
        of_family["descriptions"] = description.descriptions
    model = family(codec, conditioner, lm, description.window, Sampling(**dict(description.sampling)), **of_family)
    model.default_caption = description.default_caption
    if description.adapter:
        model.adapter = dict(description.adapter)
        add_lora(model, set(description.adapter.frozen), description.adapter.rank, description.adapter.alpha)
    return model


def _load(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give the model the weights, in its own precision."""
    own = model.state_dict(keep_vars=True)
    taken = {}
    for name, tensor in weights.items():
        wanted = own.get(name, tensor)
        if tensor.is_floating_point() != wanted.is_floating_point():
            raise ValueError(f"{name} holds {tensor.dtype}, where the model has {wanted.dtype}")
        taken[name] = tensor.to(wanted.dtype)

    # A parameter with several names must stay one parameter. Averaged weights are stored under its first name.
    shared: dict[int, Tensor] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in taken:
            taken[name] = shared.setdefault(id(parameter), nn.Parameter(taken[name], parameter.requires_grad))
    load_weights(model, taken, assign=True)


def copy_mapped_weights(model: nn.Module, up_to_bytes: float = math.inf) -> None:
    """Read into memory the tensors that are mapped from a file, so that the model outlives that file."""

    def is_to_copy(tensor: Tensor) -> bool:
        return not tensor.untyped_storage().resizable() and tensor.nbytes <= up_to_bytes

    for parameter in filter(is_to_copy, model.parameters()):
        parameter.data = parameter.data.clone()
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if is_to_copy(buffer):  # Replaced whole, since a view would keep the entire file mapped through its base.
                setattr(module, name, buffer.clone())


def check_finite(module: nn.Module) -> None:
    """Raise if a tensor holds NaN, or a parameter holds infinity. A buffer may hold infinity, as a mask does."""
    parameters = dict(module.named_parameters())
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        extremes = torch.stack(tensor.aminmax())  # NaN shows in both, and no copy is made.
        if extremes.isnan().any() or (name in parameters and extremes.isinf().any()):
            raise ValueError(f"{name} holds NaN or infinity")


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Turn a failure to read or rebuild the model at `path` into an error that names the path."""
    try:
        yield
    except UnusablePart as error:
        raise UserError(f"Cannot load {path}. {error}") from error
    except UserError:
        raise
    except Exception as error:  # Each library that builds a part refuses in its own way.
        advice = (
            "Restore it, or move it away to use the one before" if path.suffix == ".ckpt" else "Copy or export it again"
        )
        raise UserError(f"{path} is damaged or incomplete ({first_line(error)}). {advice}.") from error


class _WithinWeights(TorchFunctionMode):
    """Stops the building of a model that is far larger than its weights, before it takes minutes and gigabytes."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.tensors_left = SPARE_TENSORS + TIMES_THE_STORED * len(weights)
        self.numbers_left = SPARE_NUMBERS + TIMES_THE_STORED * sum(tensor.numel() for tensor in weights.values())

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]  # There is nothing to draw, and torch would import its compiler to draw it.
        if func in TENSOR_FACTORIES:
            self.tensors_left -= 1
            if func in RANGE_FACTORIES:
                # On the meta device these would import half of torch. Their largest argument is about their length.
                self.numbers_left -= max((abs(value) for value in args if isinstance(value, int)), default=0)
            else:
                self.numbers_left -= func(*args, **kwargs | {"device": "meta"}).numel()
        if self.tensors_left < 0:
            raise ValueError("it describes far more layers than its weights have: see num_layers")
        if self.numbers_left < 0:
            raise ValueError("it describes a far larger model than its weights hold: see its widths and sizes")
        return func(*args, **kwargs)
