"""From a composed config to settings, or else to one error that names every key at fault."""

import difflib
import fnmatch
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from audiotrain.config.files import GROUPS, Origin
from audiotrain.config.keys import TARGET, ConfigData, flatten, has_target, is_our_target, is_within
from audiotrain.config.settings import (
    TEXT_ENCODER,
    Config,
    Replaceable,
    Rule,
    Section,
    is_built_in_codec,
    known_keys,
    schema,
)
from audiotrain.config.values import REQUIREMENT
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError, listing, suggest

NEAR_MISS = 0.8  # How alike two names are, by difflib's ratio, when one is taken as a misspelling of the other.
NUMBER_OR_FLAG = re.compile(r"[-+]?\.?\d[\d._]*(e[-+]?\d+)?|true|false|yes|no|null", re.IGNORECASE)
INNERMOST_INTERPOLATION = re.compile(r"(?<!\\)\$\{((?:[^{}]|(?<!\$)\{[^{}]*\})*)\}")
# What such an interpolation refers to: a key, or the first argument of a resolver that takes a key.
REFERENCE = re.compile(r"""\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:\s*['"]?)?([^:,'"\s]+)['"]?\s*(?:,|$)""")
OTHER_NAMES = {"precision": "autocast_dtype, or autocast=false for float32"}  # `generate` and Lightning have this name.
DEFAULT_CODEC_CHECKPOINT = "facebook/encodec_32khz"
LOWEST_DADAM_LR = 0.05  # D-Adaptation multiplies the rate that it finds by optim.lr.


class Assignment(NamedTuple):
    """One value as a file or an override wrote it. A later assignment may have replaced it."""

    key: str
    value: Any
    origin: Origin
    level: int  # The position of its file in the merge order. The overrides share the last level.
    file: Path | None = None  # If it is the user's.


def checked_settings(config: ConfigData, assignments: Sequence[Assignment], named: Sequence[str]) -> Config:
    """Refuse keys that nothing reads and values that cannot work, all at once. `Config` explains `named`."""
    last = {assignment.key: assignment for assignment in assignments}
    references = [pattern for item in assignments if item.origin is Origin.USER for pattern in _references(*item[:2])]
    # A built-in solver that is a plug-in has sections of its own, and reads them as a user's solver would.
    for_plug_in = [item for item in assignments if is_within(item.key, "solver", "model")]
    read = [*references, *(pattern for item in for_plug_in for pattern in _references(*item[:2]))]

    def is_read(key: str) -> bool:
        if key in last and last[key].origin is Origin.RUN:  # The interpolations that read it have been resolved.
            return True
        if key.startswith("model.") and config.get("init_from"):  # The base model may have a class that takes it.
            return True
        return any(fnmatch.fnmatchcase(f"{key}.", f"{pattern}.*") for pattern in read)

    faults = [_unknown(key, config, last) for key in _extra_keys(config, Config) if not is_read(key)]
    try:
        settings = Config.from_composed(config, named)
    except ValidationError as error:
        faults += _value_faults(error.errors(), last)
    else:
        if not faults:
            faults += _settings_of_the_unchosen(settings, assignments, references)
            for conflicts_of in (_model, _speech, _starting_point, _optimizer, _spectral_codec, _data, _plug_ins):
                faults += conflicts_of(settings)
    if faults:
        raise UserError(*faults)
    return settings


def refuse_groups_as_keys(assignments: Sequence[Assignment]) -> None:
    """A file's `optim: muon` would replace the whole section, and chooses no option."""
    for key, value, _, _, file in assignments:
        if file and key == "dset":
            advice = "In a file, name your audio as datasource: {train: PATH}."
        elif file and key in GROUPS and isinstance(value, str) and "${" not in value:
            advice = f"In a file, choose it as defaults: [{key}: NAME]."
        else:
            continue
        raise UserError(f"{key} is a group and not a key, and {file} sets it to {value}. {advice}")


# Keys that nothing reads


def _extra_keys(node: ConfigData, section: type[Section], prefix: str = "") -> Iterator[str]:
    """The keys that are neither fields nor the arguments of a class."""
    for name, value in node.items():
        key = f"{prefix}{name}"
        field = schema().get(key)
        if field is None:
            if not section.reads_extra(node, name):
                yield from flatten({name: value}, prefix) or [key]
        elif field.section and isinstance(value, dict) and Rule.OPEN not in field.rules:
            yield from _extra_keys(value, field.section, f"{key}.")


def _references(key: str, value: Any) -> Iterator[str]:
    """The keys that the interpolations in a value refer to. A part that another interpolation fills in is `*`."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _references(f"{key}.{name}", item)
    while isinstance(value, str) and (contents := INNERMOST_INTERPOLATION.findall(value)):
        value = INNERMOST_INTERPOLATION.sub("*", value)
        for reference in filter(None, map(REFERENCE.match, contents)):
            path = reference[1].lstrip(".")
            dots = len(reference[1]) - len(path)
            start = key.split(".")[:-dots] if dots else []
            names = [*start, *re.findall(r"[^.\[\]]+", path)]
            # A list counts as one value, and a table that is indexed by an interpolation counts as wholly read.
            yield re.sub(r"\.(\d+|\*)(\..*)?$", "", ".".join(names))


def _unknown(key: str, config: ConfigData, last: dict[str, Assignment]) -> str:
    file = _file_of(key, last)
    where = f", which {file} sets" if file else ""
    if key in OTHER_NAMES:
        return f"There is no key {key}{where}. Use {OTHER_NAMES[key]}."
    fault = f"There is no key {key}{where}. The nearest is {_nearest(key)}."
    if _is_near_miss(key):
        return fault
    owner = _class_section(key)
    if owner:
        return f"{fault} To pass it to a class as an argument, name that class with {owner}._target_."
    return (
        f"{fault} A key of your own must be read by something. Put it beside the _target_ of the class that takes it "
        f"as an argument, such as solver.NAME or callbacks.mine.NAME, or use it in an interpolation: ${{{key}}}."
    )


def _class_section(key: str) -> str | None:
    """The section in which a `_target_` would make this key an argument."""
    section = key.rpartition(".")[0]
    if section not in schema():
        return section if section.rpartition(".")[0] == "conditioners" else None
    keys = schema()[section].section
    return section if keys and issubclass(keys, Replaceable) else None


def _is_near_miss(key: str) -> bool:
    """Whether a key is probably a real one that is misspelt, or that lacks its section."""
    known_paths = [known.split(".") for known in known_keys()]
    path = key.split(".")
    if any(known[1:] == path for known in known_paths):
        return True
    for depth, name in enumerate(path):
        siblings = {known[depth] for known in known_paths if known[:depth] == path[:depth] and len(known) > depth}
        if name not in siblings:
            return bool(difflib.get_close_matches(name, siblings, n=1, cutoff=NEAR_MISS))
    return False


def _nearest(key: str) -> str:
    section, _, rest = key.partition(".")
    if rest.count(".") == 1 and key.endswith("._target_"):  # Such as loss.NAME._target_.
        for named in difflib.get_close_matches(section, ["losses", "conditioners", "callbacks", "loggers"], n=1):
            return f"{named}.{rest}"
    name = key.rpartition(".")[2]
    namesakes = [known for known in known_keys() if known.rpartition(".")[2] == name or is_within(known, key)]
    candidates = namesakes or [*known_keys(), "trainer.devices"]
    return difflib.get_close_matches(key, candidates, n=1, cutoff=0)[0]


def _file_of(key: str, last: dict[str, Assignment]) -> Path | None:
    """The user's file that gave a key, or a section, its value."""
    within = [assignment for other, assignment in last.items() if is_within(other, key)]
    return max(within, key=lambda assignment: assignment.level).file if within else None


def _settings_of_the_unchosen(
    config: Config, assignments: Sequence[Assignment], references: Sequence[str]
) -> Iterator[str]:
    """The user's settings for an optimizer, schedule or text encoder that is not the chosen one.

    A file may hold such settings if a later file or the command line makes the other choice.
    """
    last = {assignment.key: assignment for assignment in assignments}
    defaults = {item.key: item.value for item in assignments if item.origin is Origin.BUILT_IN}
    for section, choice, reason in _unchosen_sections(config):
        chosen_at = last[choice].level if choice in last else 0
        for key, value, origin, level, file in last.values():
            if origin is not Origin.USER or not is_within(key, section) or level < chosen_at or value is None:
                continue
            repeats_default = file is not None and defaults.get(key) == value
            if not repeats_default and key not in references:
                where = f", which {file} sets," if file else ""
                yield f"{key}{where} would have no effect, because {reason}."


def _unchosen_sections(config: Config) -> Iterator[tuple[str, str, str]]:
    """Each section that is not read, the key that decided so, and the reason in words."""
    if config.optim.target:
        reason = f"the optimizer is {config.optim.target}"
        advice = "Its arguments go beside optim._target_, as in optim.weight_decay=0.1"
        yield "optim.adam", "optim._target_", f"{reason}. {advice}"
        yield "optim.optimizer", "optim._target_", f"{reason}. Choose a built-in one with optim=adamw or optim=muon"
    if config.schedule.target:
        reason = f"the schedule is {config.schedule.target}"
        yield "schedule.cosine", "schedule._target_", f"{reason}. Its arguments go beside schedule._target_"
        yield "schedule.lr_scheduler", "schedule._target_", f"{reason}. Choose the cosine with schedule=cosine"
    elif not config.schedule.lr_scheduler:
        yield "schedule.cosine", "schedule.lr_scheduler", "the learning rate is constant. Add schedule=cosine"
    description = config.conditioners.description
    if not config.init_from:  # A fine-tune has the text encoder of its base model, which is not known yet.
        for kind in description.unchosen_encoders():
            reason = f"the text encoder is {description.model or 'none'}. Choose {kind} with {TEXT_ENCODER}={kind}"
            yield f"conditioners.description.{kind}", TEXT_ENCODER, reason


# Values of the wrong type


def _value_faults(errors: list[ErrorDetails], last: dict[str, Assignment]) -> list[str]:
    faults = [_wrong_value(error, last) for error in errors if error["type"] != "missing"]
    if faults:
        return faults
    # Keys go missing together and for one cause, so the first stands for all.
    key = ".".join(map(str, errors[0]["loc"]))
    return [f"{key} is not set. Start your solver's defaults list from a built-in one, and keep ~ off this key."]


def _wrong_value(error: ErrorDetails, last: dict[str, Assignment]) -> str:
    key = ".".join(map(str, error["loc"]))
    value = "null" if error["input"] is None else error["input"]
    file = _file_of(key, last)
    where = f" It is set in {file}." if file else ""
    if error["type"] != REQUIREMENT:
        return f"{key}={value} cannot work: it must be a section of keys, such as {_nearest(key)}.{where}"
    may_be_null = key in schema() and type(None) in typing.get_args(schema()[key].annotation)
    or_null = ", or null" if may_be_null else ""
    return f"{key}={value} cannot work: it must be {error['msg']}{or_null}.{_quoting_advice(error)}{where}"


def _quoting_advice(error: ErrorDetails) -> str:
    """YAML and Hydra take a value's type from how it looks, so quotes may be all that is wrong."""
    value = error["input"]
    if error["msg"].startswith("text") and isinstance(value, bool):
        return " A bare no, yes, off or on is read as false or true: put quotes round it."
    if error["msg"].startswith("text") and isinstance(value, int | float):
        return " Put quotes round it, or it is read as a number."
    if isinstance(value, str) and NUMBER_OR_FLAG.fullmatch(value):
        return " Its quotes make it text: take them off."
    return ""


# Values that cannot work together, or with what is installed


def _model(config: Config) -> Iterator[str]:
    if config.init_from:  # The base model decides the sizes, and is checked against those that the user set.
        return
    description = config.conditioners.description
    sizes = {
        "conditioners.description.builtin": description.builtin,
        "conditioners.description.transcript": description.transcript,
        "transformer_lm": config.transformer_lm,
    }
    for key, size in sizes.items():
        if size.dim % (2 * size.num_heads):
            yield f"{key}.dim={size.dim} must be a multiple of twice {key}.num_heads={size.num_heads}."


def _speech(config: Config) -> Iterator[str]:
    learns_alignment = config.transformer_lm.progress or config.speech.ctc_weight
    if config.task == "music":
        if learns_alignment or config.speech.phonemes:
            yield "transformer_lm.progress, speech.phonemes and speech.ctc_weight need transcripts. Use solver=tts."
        if config.speech.lexicon:
            yield "speech.lexicon is for transcripts. Use solver=tts."
        return
    if config.channels != 1:
        yield "channels=2 is for music. A voice is mono, and stereo recordings are mixed down for it: leave that out."
    if config.conditioners.melody.use:
        yield "conditioners.melody.use is for music. Use solver=musicgen/melody, or leave it out."
    if config.conditioners.beat.use:
        yield "conditioners.beat.use is for music. Leave it out."
    if config.datasource.default_caption and not config.init_from:
        yield "datasource.default_caption is for music, or for fine-tuning a Parler-TTS. Leave it out."
    if config.speech.base and config.task != "voice":
        yield "speech.base is for solver=tts/voice. To start another solver from a trained model, use init_from."
    if learns_alignment and config.task == "voice":
        yield "transformer_lm.progress and speech.ctc_weight help to find an alignment, and tts/voice is given one."


def _starting_point(config: Config) -> Iterator[str]:
    if config.lora.rank and not config.init_from:
        yield "lora.rank adapts a trained model. Name one with init_from, such as init_from=facebook/musicgen-small."
    if config.from_checkpoint is not None and not (config.resume_from or config.init_from):
        yield (
            f"from_checkpoint={config.from_checkpoint} (--checkpoint) picks a checkpoint of a run, and no run is "
            "named. Add resume_from=RUN to continue from there, or init_from=RUN to fine-tune it."
        )


def _optimizer(config: Config) -> Iterator[str]:
    optim = config.optim
    if not optim.optimizer and not optim.target:
        yield "optim.optimizer and optim._target_ are both null. Choose an optimizer, such as optim=adamw."
    if optim.optimizer == "dadam":
        if config.fsdp.use:
            yield "dadam needs every weight on every device, so it cannot work with fsdp.use=true. Use adamw or muon."
        if optim.lr < LOWEST_DADAM_LR:
            yield f"dadam finds its own rate, and optim.lr={optim.lr} would scale that to nothing. Set optim.lr=1."
    elif optim.optimizer and optim.lr >= 1:
        yield f"optim.lr={optim.lr} suits only dadam. For {optim.optimizer} try optim.lr=3e-4, or the default."
    if optim.patience and not config.valid.every_steps:
        yield "optim.patience counts validations, and valid.every_steps=0 makes none. Set valid.every_steps above 0."
    callback = config.callbacks.get("schedule")
    if config.schedule.target and not (callback and is_our_target(callback[TARGET])):
        yield "schedule._target_ is run by callbacks.schedule, which is replaced or taken out. Set only one of them."


def _spectral_codec(config: Config) -> Iterator[str]:
    codec = config.codec
    if config.init_from or not is_built_in_codec(codec) or not codec[TARGET].endswith(".Spectral"):
        return
    if config.compression_model_checkpoint.removeprefix("//pretrained/") != DEFAULT_CODEC_CHECKPOINT:
        yield "compression_model_checkpoint is set, but codec=spectral loads nothing. Leave codec= out."
    if not codec.keys() >= {"hop", "window", "dimensions", "mels"}:
        yield "The spectral codec needs codec.hop, window, dimensions and mels. Choose it with codec=spectral."
    elif codec["hop"] % 2 or codec["window"] < codec["hop"] or codec["dimensions"] > 2 * codec["mels"]:
        yield "codec.hop must be even and at most codec.window, and codec.dimensions at most twice codec.mels."


def _data(config: Config) -> Iterator[str]:
    source = config.datasource
    sources = len(source.train) if isinstance(source.train, list) else 1
    if source.weights is not None and (len(source.weights) != sources or not any(source.weights)):
        yield f"datasource.weights needs one weight for each of the {sources} sources, and one above 0."
    if source.max_duration and source.max_duration < source.min_duration:
        yield "datasource.max_duration is below datasource.min_duration, which leaves no clip."
    if source.clean and config.task == "music":
        yield "datasource.clean keeps only speech, so it would ruin music. Leave it out, or add solver=tts/voice."
    if not config.augment.speeds:
        yield "augment.speeds needs at least one speed. For no change, set augment.speeds=[1]."


def _plug_ins(config: Config) -> Iterator[str]:
    if not has_target(config.codec) and "kind" not in config.codec:
        yield "The codec has neither a kind nor a _target_. Choose one, such as codec=spectral."
    chosen = [
        ("codec.kind", "codec", config.codec.get("kind")),
        (TEXT_ENCODER, "text_encoder", config.conditioners.description.model),
        *(("evaluate.metrics", "metric", kind) for kind in config.evaluate.metrics or []),
    ]
    for key, group, kind in chosen:
        # Built-in kinds are tried first, because listing the others reads every installed package's metadata.
        if kind is None or str(kind) in registry.BUILT_IN[group] or kind in registry.plug_in_kinds(group):
            continue
        installed = registry.kinds(group)
        hint = suggest(str(kind), installed)
        yield (
            f"{key} names {kind}. The {group.replace('_', ' ')} {kind} is not installed.{hint} "
            "Install the package that provides it, or import the code that registers it. "
            f"Installed: {listing(installed) or 'none'}."
        )
