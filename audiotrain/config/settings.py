"""The typed settings of a run: a class for each section of the config, and a field for each key.

A field gives the key's type, and any `Rule` for it. The key's default and its meaning are in conf/.
"""

import copy
import enum
import functools
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from audiotrain.config.keys import (
    INHERITED,
    TARGET,
    ConfigData,
    as_list,
    flatten,
    has_target,
    is_our_target,
    remove_key,
    set_key,
)
from audiotrain.config.values import (
    AtLeast2,
    AtLeast4,
    AutocastDtype,
    BelowOne,
    Betas,
    Channels,
    CheckpointChoice,
    Delays,
    EmaDevice,
    Encoding,
    Flag,
    NonNegative,
    NonNegativeInt,
    Number,
    Positive,
    PositiveInt,
    Probability,
    Scheduler,
    Seed,
    Speeds,
    Text,
    TextList,
    Texts,
    Weights,
    Whole,
    between,
    must_be,
)
from audiotrain.corpus.addresses import public_addresses
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError

TEXT_ENCODER = "conditioners.description.model"
TASK_OF_TEXT_ENCODER = {"transcript": "speech", "phones": "voice"}
BASE_VOICE_SETTINGS = {
    "speech.base": True,
    TEXT_ENCODER: "phones",
    "conditioners.description.phones.dim": 128,
    "conditioners.description.phones.num_layers": 3,
    "transformer_lm.dim": 128,
    "transformer_lm.num_layers": 3,
    "transformer_lm.num_heads": 4,
    "transformer_lm.hidden_scale": 2,
    "transformer_lm.rotary": True,
    "codec._target_": "audiotrain.codec.vocoder.Vocoder",
    "codec.widths": None,
}


class Rule(enum.Flag):
    """How a key is treated, beyond its type. A rule on a section holds for every key within it."""

    FIXED = enum.auto()  # The stored weights or optimizer state depend on it, so it cannot change on resuming.
    FIXED_CLASS = enum.auto()  # The same, but only for the `_target_`s. Their arguments may change.
    FREE = enum.auto()  # An exception within a FIXED section.
    FROM_BASE = enum.auto()  # With init_from the base model decides it. If the user sets it, the two must agree.
    AS_TYPED = enum.auto()  # A path or a prompt, which is taken as typed and not parsed by Hydra's grammar.
    OPEN = enum.auto()  # The keys within are arguments of other classes, and are checked against their signatures.


class Section(BaseModel):
    """Settings that read as attributes, `optim.lr`, or by their keys, `optim["lr"]`."""

    # `config.checks` refuses an extra key unless a class or an interpolation reads it.
    model_config = ConfigDict(strict=True, frozen=True, extra="allow", allow_inf_nan=False, defer_build=True)

    @classmethod
    def reads_extra(cls, node: ConfigData, name: str) -> bool:
        """Whether anything reads the key `name`, which is not a field, in this section's `node`."""
        return False

    @classmethod
    def field_names(cls) -> dict[str, str]:
        """The attribute for each key. They differ only for `_target_`, which pydantic would take as private."""
        return {field.alias or name: name for name, field in cls.model_fields.items()}

    def __getitem__(self, key: str) -> Any:
        names = self.field_names()
        if key in names:
            return getattr(self, names[key])
        return (self.model_extra or {})[key]

    def __contains__(self, key: str) -> bool:
        return key in self.keys()

    def keys(self) -> list[str]:
        return [*self.field_names(), *(self.model_extra or {})]

    def as_dict(self) -> ConfigData:
        return self.model_dump(by_alias=True, exclude_unset=True)


class Replaceable(Section):
    """A section in which `_target_` may name a class. Keys that are not fields are then that class's arguments."""

    target: Text | None = Field(None, alias="_target_")

    @classmethod
    def reads_extra(cls, node: ConfigData, name: str) -> bool:
        return has_target(node)

    def node(self) -> ConfigData:
        """The `_target_` and its arguments, for `targets.build`."""
        return {TARGET: self.target, **(self.model_extra or {})}


@dataclass(frozen=True)
class CheckedAs:
    """Annotates a section that stays a plain dict, in the order given, and whose keys `section` describes.

    A default in `section` only makes its key optional. It is not added to the dict.
    """

    section: type[Section]
    only_if: Callable[[ConfigData], bool] | None = None

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return AfterValidator(self._check).__get_pydantic_core_schema__(source, handler)

    def _check(self, node: ConfigData) -> ConfigData:
        if self.only_if and not self.only_if(node):
            return node
        checked = self.section.model_validate(node).as_dict()
        return {name: checked[name] for name in node}


OptionalPath = Annotated[Text | None, Rule.AS_TYPED]
OptionalPaths = Annotated[Texts | None, Rule.AS_TYPED]
Node = Annotated[ConfigData, must_be("a section with a _target_, or null to leave it out", has_target)]
Nodes = Annotated[dict[str, Node | None], Rule.OPEN]


# The data


class Guess(Section):
    files: Flag
    tables: Flag
    splits: Flag
    speakers: Flag | None
    language: Flag


class Labelling(Section):
    use: Flag
    asr: OptionalPath
    script: OptionalPath


class Datasource(Section):
    train: OptionalPaths
    valid: OptionalPaths
    evaluate: OptionalPaths
    generate: OptionalPaths
    weights: Weights | None
    valid_fraction: BelowOne
    layout: Text | None
    columns: Annotated[TextList | None, Rule.AS_TYPED]
    text_column: Annotated[Text | None, Rule.AS_TYPED]
    encoding: Encoding | None
    default_caption: Annotated[Text | None, Rule.AS_TYPED, Rule.FIXED]
    guess: Guess
    label: Labelling
    trim_silence: Flag
    clean: Annotated[bool | Literal["auto"], must_be("one of auto, true, false"), Rule.FIXED]
    min_duration: NonNegative
    max_duration: Positive | None
    max_dropped: Probability
    min_total_duration: NonNegative
    allow_change: Flag
    minutes: Positive | None
    max_sample_rate: PositiveInt | None
    max_channels: PositiveInt | None

    def paths(self, split: str) -> list[str]:
        """The sources of train, valid, evaluate or generate, as a list however they were given."""
        return as_list(self[split])

    def all_paths(self) -> list[str]:
        return [path for split in ("train", "valid", "evaluate", "generate") for path in self.paths(split)]


class TrainingCaptions(Section):
    merge_text_p: Probability
    drop_desc_p: Probability
    drop_other_p: Probability
    other_p_keeps: Flag


class ValidationSet(Section):
    num_samples: PositiveInt | None


class SampleSet(Section):
    num_samples: NonNegativeInt


class Dataset(Section):
    batch_size: PositiveInt
    micro_batch_size: Annotated[PositiveInt | Literal["auto"], must_be("a whole number from 1 up, or auto")]
    segment_duration: Positive
    num_workers: NonNegativeInt | None
    sample_on_duration: Flag
    sample_on_weight: Flag
    train: TrainingCaptions
    valid: ValidationSet
    generate: SampleSet


class Cache(Section):
    use: Flag
    path: OptionalPath
    variants: Annotated[Whole, between(1, 10_000)]


class Augment(Section):
    speeds: Speeds
    transforms: Nodes


# The model


class Codec(Replaceable):
    """The keys of the built-in codecs. The upper bounds only stop a mistyped number from filling the memory."""

    checkpoint: Annotated[Text, Rule.AS_TYPED] = ""
    sample_rate: Annotated[Whole, between(1000, 768_000)] = 0
    hop: AtLeast2 = 0
    window: Annotated[Whole, between(16, 262_144)] = 0
    mels: Annotated[Whole, between(1, 16_384)] = 0
    dimensions: PositiveInt = 0
    codebooks: Annotated[Whole, between(1, 1024)] = 0
    codebook_size: Annotated[Whole, between(2, 65_535)] = 0
    bandwidth: Positive = 0
    formant_emphasis: NonNegative = 0

    @classmethod
    def reads_extra(cls, node: ConfigData, name: str) -> bool:
        return not is_built_in_codec(node)


def is_built_in_codec(codec: ConfigData) -> bool:
    """Any other codec has keys of its own, which only its class can check."""
    return "kind" not in codec and is_our_target(codec.get(TARGET))


class Lora(Section):
    rank: Annotated[NonNegativeInt, Rule.FIXED]
    alpha: Annotated[Positive | None, Rule.FIXED]
    base_dtype: Annotated[Literal["auto", "float32", "bfloat16"], must_be("one of auto, float32, bfloat16")]

    def has_narrow_base(self, is_bfloat16_autocast: bool) -> bool:
        """Whether the frozen matrices are held in bfloat16."""
        return bool(self.rank) and (is_bfloat16_autocast if self.base_dtype == "auto" else self.base_dtype != "float32")


class Model(Replaceable):
    block: Replaceable
    attention: Replaceable


class Loss(Section):
    weight: Annotated[Number, must_be("a number")] = 1.0


def _is_loss(node: ConfigData) -> bool:
    return has_target(node) or node.keys() <= {"weight", TARGET}


LossNode = Annotated[
    ConfigData,
    must_be("a section with a _target_ and its arguments, or with only the weight of a built-in loss", _is_loss),
    CheckedAs(Loss),
]


class Delay(Section):
    delays: Delays | None


class CodebooksPattern(Section):
    modeling: Annotated[Literal["delay", "parallel"], must_be("delay or parallel")] | None
    delay: Delay


class TransformerSize(Section):
    dim: Annotated[AtLeast4, Rule.FROM_BASE]
    num_layers: Annotated[PositiveInt, Rule.FROM_BASE]
    num_heads: Annotated[PositiveInt, Rule.FROM_BASE]


class TransformerLM(TransformerSize):
    hidden_scale: Annotated[PositiveInt, Rule.FROM_BASE]
    dropout: BelowOne
    checkpointing: Annotated[
        bool | Literal["none", "torch"], must_be("true or false, or one of none, torch"), Rule.FREE
    ]
    rotary: Annotated[Flag, Rule.FROM_BASE]
    progress: Annotated[Flag, Rule.FROM_BASE]


class T5(Replaceable):
    name: Annotated[Text, Rule.AS_TYPED, Rule.FROM_BASE]
    word_dropout: Annotated[BelowOne, Rule.FREE]


class TranscriptEncoder(TransformerSize, Replaceable):
    pass


class BuiltinEncoder(TransformerSize, Replaceable):
    max_words: NonNegativeInt
    word_dropout: Annotated[BelowOne, Rule.FREE]


class PhoneEncoder(Replaceable):
    dim: Annotated[AtLeast4, Rule.FROM_BASE]
    num_layers: Annotated[PositiveInt, Rule.FROM_BASE]
    dropout: BelowOne


class Description(Replaceable):
    model: Annotated[Text | None, Rule.FROM_BASE]
    t5: T5
    builtin: BuiltinEncoder
    transcript: TranscriptEncoder
    phones: PhoneEncoder

    @classmethod
    def reads_extra(cls, node: ConfigData, name: str) -> bool:
        """A plug-in's options are in a section named for its kind."""
        is_encoder = name == node.get("model") or name in registry.plug_in_kinds("text_encoder")
        return has_target(node) or (is_encoder and isinstance(node[name], dict))

    def unchosen_encoders(self) -> list[str]:
        """The kinds that have a section here, and are not the chosen one."""
        built_in = registry.BUILT_IN["text_encoder"]
        others = [name for name, value in self.as_dict().items() if isinstance(value, dict) and name != self.model]
        return [name for name in others if name in built_in or name in registry.plug_in_kinds("text_encoder")]


class Labels(Section):
    names: Annotated[Texts | None, Rule.AS_TYPED]
    dropout: Annotated[BelowOne, Rule.FREE]


class Melody(Replaceable):
    use: Annotated[Flag, Rule.FROM_BASE]
    place: Annotated[Literal["auto", "prefix", "sum"], must_be("one of auto, prefix, sum"), Rule.FROM_BASE]
    dropout: Annotated[BelowOne, Rule.FREE]


class Beat(Replaceable):
    use: Annotated[Flag, Rule.FIXED]
    dropout: Annotated[BelowOne, Rule.FREE]


class Conditioners(Section):
    description: Description
    labels: Labels
    beat: Beat
    melody: Melody

    @classmethod
    def reads_extra(cls, node: ConfigData, name: str) -> bool:
        return has_target(node[name])


class Speech(Section):
    language: Annotated[Text | None, Rule.FIXED]
    phonemes: Annotated[Flag, Rule.FIXED, Rule.FROM_BASE]
    base: Annotated[bool | Literal["aligner"], must_be("one of true, false, aligner"), Rule.FIXED]
    lexicon: OptionalPath
    end_token: Annotated[Flag, Rule.FIXED, Rule.FROM_BASE]
    length_jitter: Probability
    ctc_weight: Annotated[NonNegative, Rule.FIXED]
    input_noise: Annotated[NonNegative, Rule.FIXED]


class Guidance(Section):
    training_dropout: BelowOne
    inference_coef: NonNegative


# Training


class Adam(Section):
    betas: Betas
    eps: Positive
    weight_decay: NonNegative


class Ema(Section):
    use: Flag
    decay: BelowOne | None
    updates: PositiveInt
    device: EmaDevice


OptimizerName = Annotated[
    Literal["adamw", "dadam", "muon"], must_be("one of adamw, dadam, muon (for any other, set optim._target_)")
]


class Optim(Replaceable):
    optimizer: Annotated[OptimizerName | None, Rule.FIXED]  # Null beside a `_target_`.
    lr: Positive
    steps: PositiveInt | None
    epochs: PositiveInt
    updates_per_epoch: PositiveInt
    patience: PositiveInt | None
    max_norm: NonNegative | None
    max_skipped: PositiveInt
    adam: Adam
    ema: Ema


class Cosine(Section):
    warmup: NonNegativeInt | None
    lr_min_ratio: Probability
    cycle_length: Positive
    start: NonNegativeInt


class Schedule(Replaceable):
    lr_scheduler: Scheduler | None  # Null beside a `_target_`.
    cosine: Cosine


class Periodic(Section):
    every_steps: NonNegativeInt


class Checkpoint(Periodic):
    every_minutes: NonNegative
    keep_last: PositiveInt | None
    check_disk: Flag


class Logging(Periodic):
    log_tensorboard: Flag


class Evaluate(Periodic):
    num_samples: AtLeast2
    metrics: TextList | None
    scorer: Annotated[Text, Rule.AS_TYPED]
    asr: Annotated[Text, Rule.AS_TYPED]


class Sampling(Section):
    use_sampling: Flag
    temp: NonNegative
    top_k: NonNegativeInt
    top_p: Probability
    gen_duration: Positive | None


class Generate(Periodic):
    prompts: Annotated[Texts | None, Rule.AS_TYPED]
    lm: Sampling


class Deadlock(Section):
    use: Flag
    timeout: Positive


class Fsdp(Section):
    use: Flag


class Trainer(Section):
    max_steps: PositiveInt | None = None


class Config(Section):
    """Every key of the config under its own name: `config.optim.lr`, or `config["optim"]["lr"]`.

    The sections that hold the arguments of other classes are plain dicts, in the order that they were given.
    With `init_from`, the attributes for the model's shape hold what was composed, though the base model decides it.
    """

    run_dir: Annotated[Text, Rule.AS_TYPED]
    resume_from: OptionalPath
    from_checkpoint: CheckpointChoice | None
    seed: Seed
    solver: Annotated[ConfigData, CheckedAs(Replaceable), Rule.FIXED_CLASS]

    datasource: Datasource
    dataset: Dataset
    cache: Cache
    augment: Augment

    init_from: Annotated[OptionalPath, Rule.FIXED]
    continue_from: OptionalPath
    cpu_defaults: Flag | None
    plugins: Texts | None
    lora: Lora
    freeze: Annotated[Texts | None, Rule.AS_TYPED, Rule.FIXED]
    start_from_codes: Flag
    compression_model_checkpoint: Annotated[Text, Rule.AS_TYPED, Rule.FROM_BASE]
    codec: Annotated[ConfigData, CheckedAs(Codec, only_if=is_built_in_codec), Rule.FIXED, Rule.FROM_BASE]
    sample_rate: PositiveInt | None
    channels: Annotated[Channels, Rule.FIXED]
    model: Annotated[ConfigData, CheckedAs(Model), Rule.FIXED]
    losses: Annotated[dict[str, LossNode | None], Rule.OPEN, Rule.FIXED_CLASS]
    codebooks_pattern: Annotated[CodebooksPattern, Rule.FIXED]
    transformer_lm: Annotated[TransformerLM, Rule.FIXED]
    conditioners: Annotated[Conditioners, Rule.FIXED]
    speech: Speech
    classifier_free_guidance: Guidance

    optim: Annotated[Optim, Rule.FIXED_CLASS]
    schedule: Schedule
    autocast: Flag
    autocast_dtype: AutocastDtype
    compile: Flag
    profile: Flag
    valid: Periodic
    checkpoint: Checkpoint
    logging: Logging
    loggers: Nodes
    evaluate: Evaluate
    generate: Generate
    deadlock: Deadlock
    fsdp: Fsdp
    trainer: Annotated[ConfigData, CheckedAs(Trainer), Rule.OPEN]
    callbacks: Nodes

    _named: list[str] = PrivateAttr(default_factory=list)
    _inherited: list[str] = PrivateAttr(default_factory=list)

    @classmethod
    def from_composed(cls, config: ConfigData, named: Iterable[str] = ()) -> "Config":
        """Raises pydantic's ValidationError. `named` are the keys that the user chose, and no solver file did."""
        settings = cls.model_validate(config)
        settings._named = list(named)
        if settings.init_from:
            kept = {*settings._named, *settings._keys_that_no_solver_sets()}
            settings._inherited = [key for key in keys_from_base(config) if key not in kept]
        return settings

    @classmethod
    def from_stored(cls, stored: ConfigData) -> "Config":
        """The settings in a checkpoint of this version or an earlier one. Nothing that they name is imported.

        Keys that the checkpoint lacks, or that read "inherited", take today's defaults.
        """
        from audiotrain.config.compose import compose_settings  # That module imports this one.

        config = copy.deepcopy(stored)
        inherited = [key for key, value in flatten(stored).items() if value == INHERITED]
        for key in inherited:
            remove_key(config, key)
        _fill_in(config, compose_settings([]).as_dict(), cls)
        try:
            settings = cls.model_validate(config)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"The stored config has a value of {key} that this version cannot use.") from error
        settings._inherited = inherited
        return settings

    def as_dict(self) -> ConfigData:
        """The plain config that `--cfg job` prints and checkpoints store.

        What init_from decides reads "inherited", and URLs are stripped of their credentials.
        """
        config = public_addresses(super().as_dict())
        for key in self._inherited:
            set_key(config, key, INHERITED)
        return config

    @property
    def named_keys(self) -> list[str]:
        """The keys that the user chose, and no solver file did."""
        return self._named

    def demanded(self) -> ConfigData:
        """The flat keys that the user set, and that the model of `init_from` must therefore agree with."""
        config = self.as_dict()
        pattern = flatten(config["codebooks_pattern"], "codebooks_pattern.")
        demanded = keys_from_base(config) | {key: value for key, value in pattern.items() if value is not None}
        if "channels" in self._named:
            demanded["channels"] = self.channels
        return demanded

    def _keys_that_no_solver_sets(self) -> Iterator[str]:
        """Keys whose values show that the user chose them, even if that was in a file."""
        if "kind" in self.codec:
            yield from flatten(self.codec, "codec.")
        encoder = self.conditioners.description.model
        if encoder is not None and encoder not in registry.BUILT_IN["text_encoder"]:
            yield TEXT_ENCODER
            yield from flatten(self.text_encoder_options(), f"conditioners.description.{encoder}.")
        if self.task != "music":
            yield TEXT_ENCODER  # It is what makes this a speech run.
        if self.conditioners.melody.use:  # A fine-tune can add a melody.
            yield "conditioners.melody.use"
        if self.conditioners.melody.place != "auto":
            yield "conditioners.melody.place"

    @property
    def task(self) -> str:
        return task_of(self)

    @property
    def total_steps(self) -> int:
        return total_steps(self)

    def text_encoder_options(self) -> ConfigData:
        """The section of the chosen text encoder. It is empty for none, and for a plug-in that was given no keys."""
        description = self.conditioners.description
        if description.model is None:
            return {}
        return description.as_dict().get(description.model) or {}


def task_of(config: Any) -> str:
    """music, speech or voice. The text encoder decides. `config` is anything that reads by key."""
    return TASK_OF_TEXT_ENCODER.get(config["conditioners"]["description"]["model"], "music")


def starts_from_base_voice(config: Any) -> bool:
    """Whether a new model takes the base voice's weights, which fit only a model of the same size and codec."""

    def value_of(key: str) -> Any:
        node = config
        for name in key.split("."):
            node = node[name] if hasattr(node, "keys") and name in node else None
        return node

    return not config["init_from"] and all(value_of(key) == value for key, value in BASE_VOICE_SETTINGS.items())


def total_steps(config: Any) -> int:
    optim = config["optim"]
    return optim["steps"] or optim["epochs"] * optim["updates_per_epoch"]


def _fill_in(config: ConfigData, defaults: ConfigData, section: type[Section]) -> None:
    """Add the keys that `config` lacks. A plain dict of another class's arguments counts as one value."""
    for key, default in defaults.items():
        annotation = section.model_fields[section.field_names()[key]].annotation
        if _is_section(annotation) and isinstance(config.setdefault(key, {}), dict):
            _fill_in(config[key], default, annotation)
        else:
            config.setdefault(key, default)


# The fields by their dotted keys


class Key(NamedTuple):
    annotation: Any
    rules: Rule  # With those of the sections that it lies in.
    section: type[Section] | None  # The class that describes the keys within it, if any does.


@functools.cache
def schema() -> dict[str, Key]:
    """Every field at any depth, sections included."""
    return dict(_fields(Config, "", Rule(0)))


def _fields(section: type[Section], prefix: str, outer_rules: Rule) -> Iterator[tuple[str, Key]]:
    for key, name in section.field_names().items():
        field = section.model_fields[name]
        rules = outer_rules
        inner = field.annotation if _is_section(field.annotation) else None
        for marker in field.metadata:
            if isinstance(marker, Rule):
                rules |= marker
            elif isinstance(marker, CheckedAs):
                inner = marker.section
        yield prefix + key, Key(field.annotation, rules, inner)
        if inner:
            yield from _fields(inner, f"{prefix}{key}.", rules)


def _is_section(annotation: Any) -> typing.TypeGuard[type[Section]]:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def known_keys() -> list[str]:
    """The dotted keys that hold values, as opposed to sections."""
    return [name for name, key in schema().items() if not key.section and typing.get_origin(key.annotation) is not dict]


def rules_of(key: str) -> Rule:
    """The rules of a field, or for any other key, of the innermost section that it lies in."""
    if key in schema():
        return schema()[key].rules
    section, _, name = key.rpartition(".")
    rules = rules_of(section) if section else Rule(0)
    # Batches apply these two, so they are no part of a user's conditioner or a plug-in's text encoder.
    if key.startswith("conditioners.") and (name == "word_dropout" or (name == "dropout" and key.count(".") == 2)):
        return rules | Rule.FREE
    return rules


def is_fixed(key: str) -> bool:
    """Whether a resumed run must keep this key's value."""
    rules = rules_of(key)
    return (Rule.FIXED in rules and Rule.FREE not in rules) or (Rule.FIXED_CLASS in rules and key.endswith(TARGET))


def keys_from_base(config: ConfigData) -> ConfigData:
    """The flat keys that a base model decides, with their values, apart from those that read "inherited"."""
    description = config["conditioners"]["description"]
    plug_ins = [] if has_target(description) else description.keys() - Description.field_names().keys()
    sections = tuple(f"conditioners.description.{kind}." for kind in plug_ins)
    decided = {}
    for key, value in flatten(config).items():
        rules = rules_of(key)
        if (Rule.FROM_BASE in rules or key.startswith(sections)) and Rule.FREE not in rules and value != INHERITED:
            decided[key] = value
    return decided
