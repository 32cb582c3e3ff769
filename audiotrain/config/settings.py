"""The typed settings of a run."""

import copy
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import PrivateAttr, ValidationError, WrapValidator

from audiotrain.config import inherited, keys, sections
from audiotrain.config.keys import Config, flatten, remove_key, set_key
from audiotrain.config.sections import Section
from audiotrain.config.values import AutocastDtype, Channels, CheckpointChoice, Flag, PositiveInt, Seed, Text, Texts
from audiotrain.corpus.addresses import public_addresses
from audiotrain.utils.errors import UserError


def is_built_in_codec(codec: Config) -> bool:
    """Any other codec takes keys of its own, which only its class can judge."""
    return "kind" not in codec and str(codec.get("_target_")).startswith("audiotrain.")


def _check_only_built_in(codec: Any, check: Any) -> Any:
    if isinstance(codec, dict) and not is_built_in_codec(codec):
        return codec
    return check(codec)


CodecArguments = Annotated[
    Config, sections.checked_arguments(sections.CODEC_ARGUMENTS), WrapValidator(_check_only_built_in)
]


class Settings(Section):
    """Every key of conf/config.yaml under its own name: `settings.optim.lr`, or `settings["optim"]["lr"]`.

    The sections that hold the arguments of other classes are plain dicts, in the order that they were given.
    With `init_from`, the attributes for the model's shape hold what was composed, though the base model decides it.
    """

    run_dir: Text
    resume_from: Text | None
    from_checkpoint: CheckpointChoice | None
    seed: Seed
    init_from: Text | None
    continue_from: Text | None
    lora: sections.Lora
    freeze: Texts | None
    start_from_codes: Flag
    compression_model_checkpoint: Text
    sample_rate: PositiveInt | None
    channels: Channels
    autocast: Flag
    autocast_dtype: AutocastDtype
    compile: Flag
    profile: Flag
    datasource: sections.Datasource
    dataset: sections.Dataset
    cache: sections.Cache
    augment: sections.Augment
    model: dict[str, Any]
    plugins: Texts | None
    losses: dict[str, sections.Node | None]
    codebooks_pattern: sections.CodebooksPattern
    transformer_lm: sections.TransformerLM
    conditioners: sections.Conditioners
    speech: sections.Speech
    classifier_free_guidance: sections.Guidance
    optim: sections.Optim
    schedule: sections.Schedule
    valid: sections.Periodic
    checkpoint: sections.Checkpoint
    logging: sections.Logging
    loggers: dict[str, sections.Node | None]
    evaluate: sections.Evaluate
    generate: sections.Generate
    deadlock: sections.Deadlock
    fsdp: sections.Fsdp
    trainer: sections.TrainerArguments
    callbacks: dict[str, sections.Node | None]
    codec: CodecArguments

    _composed: Config = PrivateAttr(default_factory=dict)  # For the order of its keys.
    _named: list[str] = PrivateAttr(default_factory=list)
    _inherited: list[str] = PrivateAttr(default_factory=list)

    @classmethod
    def from_composed(cls, config: Config, named: Iterable[str] = ()) -> "Settings":
        """Raises pydantic's ValidationError. `named` are the keys and groups that the user's overrides name."""
        settings = cls.model_validate(config)
        settings._composed = config
        settings._named = list(named)
        settings._inherited = inherited.inherited_keys(config, settings._named)
        return settings

    @classmethod
    def from_stored(cls, stored: Config) -> "Settings":
        """The settings in a checkpoint of this version or an earlier one. Nothing that they name is imported.

        Keys that it lacks, or that read "inherited", take today's defaults.
        """
        from audiotrain.config.compose import compose_settings  # That module imports this one.

        config = copy.deepcopy(stored)
        inherited_keys = [key for key, value in flatten(stored).items() if value == inherited.INHERITED]
        for key in inherited_keys:
            remove_key(config, key)
        defaults = compose_settings([])
        _fill_in(config, defaults)
        if not config["codec"].keys() & {"_target_", "kind"}:
            config["codec"] = defaults.codec | config["codec"]
        try:
            settings = cls.model_validate(config)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"The stored config has a value of {key} that this version cannot use.") from error
        settings._composed = stored
        settings._inherited = inherited_keys
        return settings

    def as_dict(self) -> Config:
        """The plain config that `--cfg job` prints and checkpoints store.

        What init_from decides is "inherited", and no address has its credentials.
        """
        config = public_addresses(super().as_dict())
        for key in self._inherited:
            set_key(config, key, inherited.INHERITED)
        if self._composed.get("codec", {}).get("_target_") == inherited.INHERITED:
            config["codec"] = dict(self._composed["codec"])  # The default codec's keys were never this run's.
        return _ordered_like(config, self._composed)

    def demanded(self) -> Config:
        """The flat keys that the user named, and that the model of `init_from` must therefore have."""
        channels = {"channels": self.channels} if "channels" in self._named else {}
        return inherited.demanded(self.as_dict()) | channels

    @property
    def task(self) -> str:
        return keys.task_of(self)

    @property
    def total_steps(self) -> int:
        return keys.total_steps(self)

    def text_encoder_options(self) -> Config:
        """The section of the chosen text encoder. It is empty for none, and for a plug-in that was given no keys."""
        description = self.conditioners.description
        if description.model is None:
            return {}
        return description.as_dict().get(description.model) or {}


def _fill_in(config: Config, defaults: Section) -> None:
    """Add the keys that `config` lacks. A dict of another class's arguments is one value."""
    for key in defaults.field_names():
        default = defaults[key]
        if not isinstance(default, Section):
            config.setdefault(key, default)
        elif isinstance(config.setdefault(key, {}), dict):
            _fill_in(config[key], default)


def _ordered_like(config: Any, example: Any) -> Any:
    if not (isinstance(config, dict) and isinstance(example, dict)):
        return config
    shared = {name: _ordered_like(config[name], example[name]) for name in example if name in config}
    added = {name: value for name, value in config.items() if name not in example}
    return shared | added
