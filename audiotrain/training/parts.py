"""From the config's nodes to the replaceable parts of a model: built-in classes, or the user's own."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from audiotrain.checkpoints.codecs import with_codebooks
from audiotrain.checkpoints.loading import is_run_or_export, load_codec
from audiotrain.codec.base import Codec, check_codec, check_sizes
from audiotrain.config import targets
from audiotrain.config.keys import ConfigData, as_list, flatten, is_our_target, targets_in
from audiotrain.config.settings import Config, is_built_in_codec
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import disk_cached
from audiotrain.data.beats import beat_report
from audiotrain.models.base import AudioLM
from audiotrain.models.beat_grid import BEAT, BeatGrid
from audiotrain.models.losses import Loss
from audiotrain.nn import Attention, Block, LanguageModel
from audiotrain.nn.conditioners import FrameConditioner, Source
from audiotrain.nn.patterns import DelayPattern
from audiotrain.nn.text_encoders import TextEncoder
from audiotrain.utils import registry
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError, first_line, listing, suggest
from audiotrain.utils.rebuildable import Spec

DEFAULT_FEATURE_DROPOUT = 0.2
# The keys of the built-in conditioners. audiotrain reads them, so a class that takes their place is not given them.
BUILT_IN_KEYS = {"melody": ["use", "place", "dropout"], "beat": ["use", "dropout"]}
LM_KEYS = {"model": "model", "block": "model.block", "attention": "model.attention"}  # By registry group.
LM_BASES: dict[str, type] = {"model": LanguageModel, "block": Block, "attention": Attention}

NamedConditioners = dict[str, tuple[FrameConditioner | TextEncoder, Source]]


def plugins_of(config: Config) -> list[Any]:
    """The plug-ins and custom classes that a config names, for opening a checkpoint or the model of `init_from`."""
    named = targets_in({"model": config.model, "conditioners": config.conditioners.as_dict()})
    classes = [targets.class_named_by(key, path) for key, path in named if not is_our_target(path)]
    return [*as_list(config.plugins), *(cls for cls in classes if isinstance(cls, type))]


# The codec


def make_codec(config: Config) -> Codec:
    """The codec that `codec.kind` or `codec._target_` names, not yet fitted."""
    options = dict(config.codec)
    if is_built_in_codec(options) and is_run_or_export(str(options.get("checkpoint", ""))):
        codec = _stored_codec(config)
    elif "kind" in options:
        cls = registry.lookup("codec", options.pop("kind"))
        codec = _create("codec", cls, "create", Codec, options)
    else:
        codec = targets.build("codec", options)
    if not isinstance(codec, Codec):
        raise UserError(f"codec._target_ makes a {type(codec).__name__}, which is no audiotrain.Codec.")
    registry.kind_of("codec", type(codec))  # Refuses a codec that is not registered.
    check_sizes(codec)
    if not codec.needs_fitting:
        check_if_plug_in(codec)
    return codec


def _stored_codec(config: Config) -> Codec:
    """A codec of audiotrain's own making. It must be of the kind that `codec=` has chosen, if that has chosen one."""
    checkpoint = config.codec["checkpoint"]
    codec = load_codec(checkpoint, plugins=plugins_of(config))
    kind = targets.kind_named_by("codec", config.codec)
    if kind not in (None, codec.kind):
        raise UserError(f"{checkpoint} holds a {codec.kind} codec, and codec= has chosen {kind}. Leave codec= out.")
    return with_codebooks(codec, config.codec.get("codebooks"))


def check_if_plug_in(codec: Codec) -> None:
    """Built-in codecs are held to the contract by tests, so they need not be tried at every start."""
    if codec.kind not in registry.BUILT_IN["codec"]:
        check_codec(codec)


# Conditioners


def custom_text_encoder_node(config: Config) -> ConfigData | None:
    """`conditioners.description._target_` and its arguments, without the sections of the other text encoders."""
    node = config.conditioners.description.as_dict()
    if not node.get("_target_"):
        return None
    sections = {"model", "word_dropout", *registry.kinds("text_encoder")}
    return {name: value for name, value in node.items() if name not in sections}


def make_text_encoder(config: Config, texts: Sequence[str]) -> TextEncoder:
    """The main text encoder of a new model, for these training texts."""
    key = "conditioners.description"
    kind = config.conditioners.description.model
    section = {name: value for name, value in config.text_encoder_options().items() if name != "word_dropout"}
    custom = custom_text_encoder_node(config)
    if custom:
        cls, options = targets.class_and_arguments(key, custom, TextEncoder)
        if kind and issubclass(cls, registry.lookup("text_encoder", kind)):  # It keeps its base's configured sizes.
            options = {name: value for name, value in section.items() if name != "_target_"} | options
        return _create(key, cls, "for_captions", TextEncoder, options, texts)
    assert kind is not None
    if "_target_" in section:
        return targets.build(f"{key}.{kind}", section, captions=texts)
    return _create(f"{key}.{kind}", registry.lookup("text_encoder", kind), "for_captions", TextEncoder, section, texts)


def conditioner_specs(config: Config) -> dict[str, Spec]:
    """The class and arguments of each `conditioners.NAME._target_`, apart from the main text encoder's."""
    specs = {}
    for name, node in config.conditioners.as_dict().items():
        if name == "description" or not isinstance(node, dict) or not node.get("_target_"):
            continue
        if name == "labels":
            raise UserError("conditioners.labels holds the learned labels. Give your conditioner another name.")
        cls, arguments = targets.class_and_arguments(f"conditioners.{name}", node, FrameConditioner, TextEncoder)
        ours = BUILT_IN_KEYS.get(name, ["dropout"] if issubclass(cls, FrameConditioner) else [])
        specs[name] = Spec(cls, {key: value for key, value in arguments.items() if key not in ours})
    return specs


def make_conditioners(specs: Mapping[str, Spec], clips: Sequence[Clip], texts: Sequence[str]) -> NamedConditioners:
    """A text encoder reads the clips' column of its own name. If they have no such column, it reads their `texts`."""
    made: NamedConditioners = {}
    with torch.random.fork_rng(devices=[]):  # So that a seed gives the rest of the model the same weights.
        for name, (cls, arguments) in specs.items():
            key = f"conditioners.{name}"
            if issubclass(cls, FrameConditioner):
                made[name] = (cls(**_checked_arguments(key, cls, arguments)), "audio")
            else:
                column = label_values(name, clips)
                encoder = _create(key, cls, "for_captions", TextEncoder, arguments, column or texts)
                made[name] = (encoder, "column" if column else "text")
            made[name][0].spec()  # Refuses arguments that a stored model could not keep.
    return made


def new_beat_grid(config: Config, clips: Sequence[Clip]) -> NamedConditioners:
    """The beat grid, unless it is turned off or replaced. Music with no beat would leave it untrained."""
    if not config.conditioners.beat.use or BEAT in conditioner_specs(config):
        return {}
    if not beat_report(clips, cache_folder(config.cache.path))["share"]:
        return {}
    with torch.random.fork_rng(devices=[]):
        return {BEAT: (BeatGrid(), "audio")}


def feature_dropout(config: Config, name: str) -> float:
    """How often training leaves out a frame conditioner's features."""
    dropout = (config.conditioners.as_dict().get(name) or {}).get("dropout", DEFAULT_FEATURE_DROPOUT)
    if type(dropout) not in (int, float) or not 0 <= dropout < 1:
        raise UserError(f"conditioners.{name}.dropout={dropout} cannot work: it must be a number from 0 to below 1.")
    return dropout


@disk_cached
def label_values(name: str, clips: Sequence[Clip]) -> list[str]:
    """The values that the clips have in a column."""
    return sorted({clip.label(name) for clip in clips} - {""})


# The language model


def lm_classes(config: Config, inherited: Mapping[str, Spec]) -> dict[str, Spec]:
    """The custom classes for `LanguageModel.build`: the `inherited` ones, as the `model.*` keys change them."""
    model_node = dict(config.model)
    nodes = {group: dict(model_node.pop(group, None) or {}) for group in ("block", "attention")} | {"model": model_node}
    classes = dict(inherited)
    for group, key in LM_KEYS.items():
        node = {name: value for name, value in nodes[group].items() if name != "_target_" or value}
        if not node:
            continue
        old = inherited.get(group)
        if "_target_" in node:
            cls, arguments = targets.class_and_arguments(key, node, LM_BASES[group])
        elif old:
            cls, arguments = old.cls, node
        else:
            raise UserError(
                f"There is no key {key}.{next(iter(node))}. The keys under {key} are the arguments of your own class, "
                f"which {key}._target_ names. The size is set under transformer_lm."
            )
        kept = old.settings if old and old.cls is cls else {}
        classes[group] = Spec(cls, _checked_arguments(key, cls, kept | arguments))
    return classes


def configured_delays(config: Config, codebooks: int, channels: int) -> list[int] | None:
    """The delay of each stream that `codebooks_pattern` asks for, or None if it leaves that to the model."""
    modeling, delays = config.codebooks_pattern.modeling, config.codebooks_pattern.delay.delays
    streams = codebooks * channels
    if modeling == "parallel":
        if delays and any(delays):
            raise UserError(
                "codebooks_pattern.modeling=parallel has no delays. Set codebooks_pattern.delay.delays=null, or "
                "codebooks_pattern.modeling=delay."
            )
        return [0] * streams
    if delays is None:
        return list(DelayPattern.staggered(streams, channels).delays) if modeling else None
    if len(delays) == codebooks:
        return [delay for delay in delays for _ in range(channels)]
    if len(delays) != streams:
        in_stereo = f", or for each of the {streams} streams with left and right in turn" if channels > 1 else ""
        raise UserError(
            f"codebooks_pattern.delay.delays has {len(delays)} delays. Give one for each of the codec's {codebooks} "
            f"codebooks{in_stereo}."
        )
    return list(delays)


# Losses


def attach_losses(config: Config, model: AudioLM, stored: Mapping[str, Tensor] | None = None) -> None:
    """Give a model its family's losses and the config's. `stored` is a checkpoint's state of those, for resuming."""
    torch.manual_seed(config.seed)  # Every rank needs the same parameters.
    losses = model.default_losses(config)
    own_names = list(losses)
    for name, node in config.losses.items():
        key = f"losses.{name}"
        node = {"weight": 0} if node is None and name in losses else dict(node or {})
        if not node:
            continue
        weight = node.pop("weight", 1)
        if type(weight) not in (int, float) or not math.isfinite(weight):
            raise UserError(f"{key}.weight={weight} cannot work: it must be a number.")
        loss, own_weight = losses.get(name, (None, 1.0))
        if node.get("_target_"):
            loss = _make_loss(key, node, model)
        elif loss is None:
            advice = "Set speech.ctc_weight with solver=tts." if name == "ctc" else f"Add yours with {key}._target_."
            raise UserError(
                f"This model has no loss {name}.{suggest(name, own_names)} Its losses: {listing(own_names)}. {advice}"
            )
        elif unknown := node.keys() - {"_target_"}:
            raise UserError(f"There is no key {key}.{min(unknown)}. A built-in loss has only {key}.weight.")
        if hasattr(torch.nn.ModuleDict(), name):
            raise UserError(f"{key}: torch reserves the name {name}. Give the loss another name.")
        losses[name] = (loss, own_weight * weight)

    model.losses = torch.nn.ModuleDict({name: loss for name, (loss, _) in losses.items()})
    model.loss_weights = {name: weight for name, (_, weight) in losses.items()}
    if stored is not None:
        try:
            model.losses.load_state_dict(stored)
        except RuntimeError as error:
            details = " ".join(str(error).split("\n")[1:]).strip()
            raise UserError(
                f"The parameters of the losses are not those that this run has trained so far ({details}). Put the "
                "losses.* keys and their code back, or start a new run from this one with init_from."
            ) from error


def _make_loss(key: str, node: ConfigData, model: AudioLM) -> Loss:
    cls, arguments = targets.class_and_arguments(key, node, Loss)
    targets.check_names(key, cls, arguments, also=["weight"])
    loss = targets.build(key, node)
    loss.setup(model)
    if not set(loss.modules()).isdisjoint(model.modules()):
        raise UserError(
            f"{key}: {cls.__name__} keeps a part of the model as an attribute. Use output.model in forward."
        )
    return loss


# The arguments of stored classes


def _checked_arguments(key: str, cls: type, arguments: ConfigData) -> ConfigData:
    """The arguments of a class that is stored with the model, so they must be plain values."""
    targets.check_names(key, cls, arguments)
    for name in flatten(arguments):
        if name.endswith("._target_"):
            raise UserError(
                f"{key}.{name} cannot work: a stored model keeps only plain values as arguments. Take a name or a "
                f"number, and build the object in the constructor of {cls.__name__}."
            )
    return arguments


def _create(key: str, cls: type, method: str, base: type, options: ConfigData, *arguments: Any) -> Any:
    """Call a part's class method. Unless that overrides the method of `base`, the options are the constructor's."""
    factory = partial(getattr(cls, method), *arguments)
    if getattr(cls, method).__func__ is getattr(base, method).__func__:
        return factory(**_checked_arguments(key, cls, options))
    targets.check_arguments(key, cls.__name__, factory, options)
    try:
        return factory(**options)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):  # Where its `**options` end up is known only now.
            raise
        raise UserError(f"{key} has a key that {cls.__name__} does not take: {first_line(error)}.") from error
