"""From overrides to checked settings. Hydra composes once, and the result can then be resolved any number of times.

This does not use `@hydra.main`, which would parse paths by Hydra's grammar and give each rank a folder of its own.
"""

import bisect
import contextlib
import copy
import io
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, cast

import yaml
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from audiotrain.config import audiocraft, files, layers, run_folder
from audiotrain.config.checks import DEFAULT_CODEC_CHECKPOINT, Assignment, checked_settings, refuse_groups_as_keys
from audiotrain.config.files import GROUPS, MODEL_SCALE, OVERLAY_GROUPS, Origin
from audiotrain.config.keys import TARGET, ConfigData, flatten, has_target, is_within
from audiotrain.config.layers import Defaults, Layer, LayerLoader
from audiotrain.config.overrides import Override, escaped, is_text_key, text_value
from audiotrain.config.settings import TEXT_ENCODER, Config, starts_from_base_voice, task_of
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError, first_line, without_credentials
from audiotrain.utils.files import StrPath
from audiotrain.utils.hub import AUDIOCRAFT_DACS

USERS_PRIMARY = "your_config"  # Hydra's name for the user's primary config, whose file may also be called config.
JOB_NUMBER = "hydra.job.num"  # Each job of a sweep is given it.
SWEEP_KEYS = ("hydra.sweep.dir", "hydra.sweep.subdir", "hydra.launcher", "hydra/launcher")
SUPPORTED_HYDRA_KEYS = ("hydra.run.dir", "hydra.job.name", "hydra.job.config", JOB_NUMBER, *SWEEP_KEYS)
FILLED_IN_BY_HYDRA = ("hydra.runtime", "hydra.overrides", "hydra.job.override_dirname", "hydra.job.config_name")
# These ask for what happens anyway: the working folder stays the same, and Hydra writes no files.
ALWAYS_SO = {"hydra.job.chdir": False, "hydra.output_subdir": None}
# What choosing from a group demands of the base model in a fine-tune.
SIZE_KEYS = ["transformer_lm.dim", "transformer_lm.num_layers", "transformer_lm.num_heads"]
KEYS_OF_GROUP = {"model": SIZE_KEYS, MODEL_SCALE: SIZE_KEYS, "codec": ["codec._target_"]}
SOLVERS_CODECS = ("encodec_32khz", "spectral", "vocoder")  # compression_model_checkpoint replaces these defaults.
MINUTES_BETWEEN_SIZES = (10, 30, 60, 300)
ASSUMED_MINUTES = 25


def compose_settings(
    overrides: Sequence[str], config_dir: StrPath | None = None, config_name: str | None = None
) -> Config:
    return Composition(overrides, config_dir, config_name).settings


def to_yaml(config: Any) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


class Composition:
    """The config that a command asks for, with its interpolations not yet resolved. It needs no torch.

    `settings` resolves and checks it. `with_values` and `with_defaults` return changed copies, in which the defaults
    that are computed from other keys follow the change. Every mistake is raised as a UserError.
    """

    def __init__(
        self,
        overrides: Sequence[str],
        config_dir: StrPath | None = None,
        config_name: str | None = None,
        allow_sweep_keys: bool = False,
    ) -> None:
        """`overrides` are "KEY=VALUE". `config_dir` holds the user's files, and `config_name` names a primary one."""
        self.overrides = [Override.parse(override) for override in overrides]
        self._folders = files.config_folders(config_dir)
        self._choices: dict[str, str] = {}  # The options that the overrides choose from our groups.
        self._for_hydra: list[str] = []  # Choices from any group, and Hydra's own keys.
        self._edits: list[HydraOverride] = []  # Other keys, parsed by Hydra's grammar.
        self._texts: ConfigData = {}  # Paths and prompts, as typed.
        self._values: ConfigData = {}  # What `with_values` has set.
        for_sweeps = [override for override in self.overrides if is_within(override.key, *SWEEP_KEYS)]
        if for_sweeps and not allow_sweep_keys and all(override.key != JOB_NUMBER for override in self.overrides):
            raise UserError(f"{for_sweeps[0]} is for sweeps. Add --multirun, or take it out.")

        with _explaining_errors():
            translation = audiocraft.translate(config_dir, config_name, self.overrides)
            self._primary = translation.primary if translation else files.read_primary(config_name, self._folders)
            removed = [Override("~", key, "") for key in self._primary.removed] if self._primary else []
            for override in removed + self.overrides:
                if not (translation and override in translation.taken):
                    self._sort(override)
            self._layers, self._hydra = self._compose()
            if translation:
                self._hydra["runtime"]["choices"].update(translation.choices)
            refuse_groups_as_keys(self._assignments())
            self._config = self._merge()
            self._follow_codec_keys()

    # The results

    @cached_property
    def settings(self) -> Config:
        run_dir = self.run_dir
        self._config.run_dir = escaped(run_dir)
        self._config.hydra.runtime.output_dir = escaped(os.path.abspath(os.path.expanduser(str(run_dir))))
        config = {str(key): self.resolved(str(key)) for key in self._config if key != "hydra"}
        for section, built_in_choice in (("optim", "optimizer"), ("schedule", "lr_scheduler")):
            if has_target(config.get(section)):  # So that the stored config names only what was used.
                config[section][built_in_choice] = None
        return checked_settings(config, self._assignments(), self._named_keys())

    def check(self) -> None:
        """Raise now what `settings` would raise."""
        _ = self.settings

    @cached_property
    def run_dir(self) -> Any:
        """run_dir, hydra.run.dir, or else a folder named for the solver and the data."""
        ours, hydras = self.resolved("run_dir"), self.resolved("hydra.run.dir")
        if ours and hydras and not run_folder.same_folder(ours, hydras):
            raise UserError(f"run_dir={ours} and hydra.run.dir={hydras} name different folders. Set only one of them.")
        if ours or hydras:
            return ours or hydras
        choices = self._hydra["runtime"]["choices"]
        dset = str(choices.get("dset")).removeprefix("audio/")
        if dset != "default" and "datasource.train" not in self._texts:
            return run_folder.folder_for(choices.get("solver"), dset)
        return run_folder.folder_for_sources(choices.get("solver"), self.resolved("datasource.train"))

    @property
    def defaults(self) -> Defaults:
        """The values of the built-in files, which a checkpoint stores for `with_defaults`."""
        return layers.defaults_of(self._layers)

    def resolved(self, key: str) -> Any:
        """The plain value of any key or section, unchecked. A key that is absent gives None."""
        hydra_config = HydraConfig.instance()  # `${hydra:...}` looks there.
        callers_config, hydra_config.cfg = hydra_config.cfg, cast(Any, self._config)
        try:
            with _explaining_errors():
                value: Any = self._config
                for name in key.split("."):  # `OmegaConf.select` would take the text ??? for a missing value.
                    value = value[name] if isinstance(value, DictConfig) and name in list(value) else None
                if OmegaConf.is_config(value):
                    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
                return value
        finally:
            hydra_config.cfg = callers_config

    def hydra_node(self) -> ConfigData:
        """Hydra's own settings as they are written, with the run's folder."""
        return self._hydra | layers.plain(self._config.hydra) | {"run": {"dir": self.settings.run_dir}}

    def hydra_info(self, topic: str) -> str:
        """What Hydra's `--info` prints. It does so through a handler that it leaves on the root logger."""
        root = logging.getLogger()
        handlers, level = root.handlers, root.level
        root.handlers = []
        try:
            with self._private_hydra() as hydra, contextlib.redirect_stdout(io.StringIO()) as printed:
                hydra.show_info(topic, USERS_PRIMARY if self._primary else files.ROOT, self._for_hydra)
        finally:
            root.handlers = handlers
            root.setLevel(level)
        return printed.getvalue()

    # Changed copies

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with these dotted keys set last. The run's folder stays the same, unless run_dir is among them."""
        changed = self._copy()
        changed._values = self._values | {key: _as_plain(value) for key, value in values.items()}
        changed._config = copy.deepcopy(self._config)
        changed._set_values(changed._config)
        changed.run_dir = changed._values.get("run_dir", self.run_dir)
        return changed

    def for_audio(self, seconds: float) -> Self:
        """A copy whose defaults, such as the model's size and the steps, suit this much training audio."""
        return self.with_values({"datasource.minutes": max(round(seconds / 60, 1), 0.1)})

    def with_defaults(self, stored: Defaults) -> Self:
        """A copy in which a run's stored `defaults` replace today's. The user's files and overrides still win."""
        restored = layers.with_stored_defaults(self._layers, stored)
        if restored == self._layers:
            return self
        changed = self._copy()
        changed._layers = restored
        with _explaining_errors():
            changed._config = changed._merge()
        changed.share_time_with(self)
        changed.run_dir = self.run_dir
        return changed

    def share_time_with(self, other: "Composition") -> None:
        """Have `${now:...}` give the time that it gave in `other`."""
        OmegaConf.copy_cache(other._config, self._config)

    def _copy(self) -> Self:
        changed = copy.copy(self)
        vars(changed).pop("settings", None)
        return changed

    # Sorting the overrides

    def _sort(self, override: Override) -> None:
        key, value = override.key, override.value
        is_group = files.is_group(key, self._folders) and not value.startswith("{")  # optim={lr:1} sets keys.
        if key.startswith(("hydra.", "hydra/")):
            self._for_hydra.append(str(override))
        elif override.prefix == "~":
            if key in OVERLAY_GROUPS:
                raise UserError(f"{override} cannot work. Choose another option with {key}=NAME.")
            if is_group:
                self._for_hydra.append(str(override))
            else:
                self._edits.append(layers.parsed(override))
        elif key == "dset" and value not in files.options_of("dset", self._folders):
            self._texts["datasource.train"] = self._dset_paths(value)
            self._for_hydra.append("dset=audio/default")
        elif is_text_key(key):
            self._texts[key] = text_value(value)
        elif is_group and key in (*GROUPS, MODEL_SCALE):
            self._choose(key, value)
        elif is_group:
            self._for_hydra.append(str(override))
        elif re.fullmatch(r"losses\.\w+=[-+.\d][-+.\de]*", f"{key}={value}"):  # AudioCraft's way to give a weight.
            self._edits.append(layers.parsed(replace(override, key=f"{key}.weight")))
        else:  # A key that nothing reads is refused later, along with any from the files.
            self._edits.append(layers.parsed(override))

    def _choose(self, group: str, option: str) -> None:
        if (group, option) == ("logger", "null"):
            self._for_hydra.append("~logger")
            return
        files.check_option(group, option, self._folders)
        if self._primary and self._primary.origin is Origin.RUN and group not in ("logger", *OVERLAY_GROUPS):
            raise UserError(
                f"{self._primary.path} is a run's config and sets every key, so {group}={option} would change nothing. "
                "Set the keys themselves, such as transformer_lm.dim or datasource.train."
            )
        self._choices[group] = option.removesuffix(".yaml")
        # Only solvers written for AudioCraft have that group, so it is added as an entry of its own.
        self._for_hydra.append(f"+{group}@_global_={option}" if group == MODEL_SCALE else f"{group}={option}")

    def _dset_paths(self, value: str) -> list[str] | str:
        paths = text_value(value) or ""
        if isinstance(paths, str):
            files.check_dset_path(paths, self._folders)
            return paths
        for path in paths:
            files.check_dset_path(str(path), self._folders)
        return ["//demo" if path == "demo" else path for path in paths]

    # Composing and merging

    @contextlib.contextmanager
    def _private_hydra(self) -> Iterator[Hydra]:
        users = self._folders[1] if len(self._folders) > 1 else None
        with layers.private_hydra(self._folders[0], users, LayerLoader) as hydra:
            if self._primary:
                ConfigStore.instance().store(USERS_PRIMARY, self._primary.content, provider=str(self._primary.path))
            # A registered codec is an option of the group, even with no config file.
            for kind in set(registry.plug_in_kinds("codec")) - set(files.options_of("codec", self._folders)):
                ConfigStore.instance().store(kind, {"kind": kind}, group="codec")
            yield hydra

    def _compose(self) -> tuple[list[Layer], ConfigData]:
        """The one call to Hydra. Returns the layers and Hydra's own settings."""
        with self._private_hydra() as hydra:
            composed = hydra.compose_config(
                USERS_PRIMARY if self._primary else files.ROOT, self._for_hydra, RunMode.RUN
            )
            loader = cast(LayerLoader, hydra.config_loader)
        hydra_node = layers.plain(composed.hydra)
        _refuse_unsupported(flatten(hydra_node, "hydra."), loader.hydra_defaults)
        del hydra_node["help"], hydra_node["hydra_help"]

        # Hydra saw only some of the overrides, so what it says of them is replaced.
        typed = [item for item in self.overrides if not item.key.startswith(("hydra.", "hydra/"))]
        style = hydra_node["job"]["config"]["override_dirname"]
        parts = sorted(without_credentials(str(item)) for item in typed if item.key not in style["exclude_keys"])
        hydra_node["job"]["override_dirname"] = escaped(style["item_sep"].join(parts).replace("=", style["kv_sep"]))
        hydra_node["overrides"]["task"] = escaped([without_credentials(str(item)) for item in typed])

        ordered = layers.in_merge_order(loader, self._folders, list(self._choices))
        if MODEL_SCALE in self._choices:
            ordered = layers.with_model_scale(ordered, self._choices[MODEL_SCALE])
        for index, layer in enumerate(ordered):
            if self._primary and layer.name == USERS_PRIMARY:
                ordered[index] = replace(layer, origin=self._primary.origin, path=self._primary.path)
        return ordered, hydra_node

    def _merge(self) -> DictConfig:
        contents = [{key: value for key, value in layer.content.items() if key != "hydra"} for layer in self._layers]
        hydra = {name: value for name, value in self._hydra.items() if not name.endswith("_logging")}
        config = cast(DictConfig, OmegaConf.unsafe_merge(*contents, {"hydra": hydra}))
        layers.apply_overrides(config, self._edits)
        for key, text in self._texts.items():
            OmegaConf.update(config, key, escaped(text), merge=False)
        self._set_values(config)
        return config

    def _set_values(self, config: DictConfig) -> None:
        for key, value in self._values.items():
            OmegaConf.update(config, key, escaped(value), merge=False)

    def _follow_codec_keys(self) -> None:
        """Two keys choose a codec without naming an option of the group. The codec's layer is then replaced."""
        chosen = self._hydra["runtime"]["choices"].get("codec")
        kind = self.resolved("codec.kind")
        checkpoint = str(self.resolved("compression_model_checkpoint")).removeprefix("//pretrained/")
        if kind is not None and self.resolved(f"codec.{TARGET}"):
            if self._choices.get("codec", kind) != kind:
                raise UserError(f"codec={chosen} and codec.kind={kind} name different codecs. Set only one of them.")
            files.check_option("codec", str(kind), self._folders)
            self._replace_codec(str(kind))
        elif checkpoint in AUDIOCRAFT_DACS and chosen == "encodec_32khz":  # AudioCraft chooses DAC by this name.
            codebooks = self.resolved("codec.codebooks") or AUDIOCRAFT_DACS[checkpoint][1]
            self._edits.append(layers.parsed(Override("", "codec.codebooks", str(codebooks))))
            self._replace_codec("dac_44khz")
        elif checkpoint != DEFAULT_CODEC_CHECKPOINT and chosen in SOLVERS_CODECS and "codec" not in self._choices:
            self._replace_codec("pretrained")

    def _replace_codec(self, option: str) -> None:
        has_file = option in files.options_of("codec", self._folders)
        new = [layers.option_layer(f"codec/{option}", self._folders)] if has_file else []
        if new and has_target(new[0].content.get("codec")) and self.resolved("codec.kind"):
            self._edits.append(layers.parsed(Override("~", "codec.kind", "")))  # The file names the class.
        others = [layer for layer in self._layers if not layer.name.startswith("codec/")]
        after_root = [layer.name for layer in others].index(files.ROOT) + 1
        self._layers = [*others[:after_root], *new, *others[after_root:]]
        self._hydra["runtime"]["choices"]["codec"] = option
        self._config = self._merge()

    # Who set each key

    def _assignments(self) -> list[Assignment]:
        assignments = []
        for level, layer in enumerate(self._layers):
            file = layer.path if layer.origin in (Origin.USER, Origin.RUN) else None
            assignments += [Assignment(*item, layer.origin, level, file) for item in flatten(layer.content).items()]
        return assignments + [Assignment(*item, Origin.USER, len(self._layers)) for item in self._typed_values()]

    def _typed_values(self) -> list[tuple[str, Any]]:
        values = [(item.key, item.value) for item in self.overrides if item.key.startswith("hydra.")]
        for edit in self._edits:
            if not edit.is_delete():
                values += flatten({edit.key_or_group: edit.value()}).items()
        return values + list(escaped(self._texts).items())

    def _named_keys(self) -> list[str]:
        """The keys that the overrides set, directly or by choosing from a group."""
        named = [key for key, _ in self._typed_values()]
        named += [key for group in self._choices for key in KEYS_OF_GROUP.get(group, [])]
        chosen = f"conditioner/{self._choices.get('conditioner')}"
        if any(layer.name == chosen and TEXT_ENCODER in flatten(layer.content) for layer in self._layers):
            named.append(TEXT_ENCODER)
        return named + list(self._primary.demanded if self._primary else ())


def _as_plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _refuse_unsupported(hydra_keys: ConfigData, defaults: ConfigData) -> None:
    """Wherever it was set, a `hydra.*` key that differs from Hydra's default must be one that has an effect here."""
    for key, value in hydra_keys.items():
        if value == defaults.get(key) or (key, value) in ALWAYS_SO.items():
            continue
        if not is_within(key, *SUPPORTED_HYDRA_KEYS, *FILLED_IN_BY_HYDRA):
            raise UserError(
                f"{key} would have no effect in audiotrain, so take it out. These work: hydra.run.dir, "
                "hydra.job.name and hydra.job.config, and with --multirun hydra.sweep.dir, hydra.sweep.subdir and "
                "hydra/launcher. For more config files use --config-dir."
            )


# Hydra's and OmegaConf's errors


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UserError(_explain(error)) from error


def _explain(error: Exception) -> str:
    gist = first_line(error).replace("++", "")
    if isinstance(error, MissingConfigException):
        options = f" Options: {', '.join(error.options)}." if error.options else ""
        if str(error.missing_cfg_file).startswith("hydra/launcher/"):
            return f"{gist}.{options} For joblib or submitit: pip install hydra-joblib-launcher hydra-submitit-launcher"
        return f"{gist}.{options} Add that file under --config-dir, or take it out of the defaults list."
    if "Ambiguous value" in str(error):
        return f"{gist}. Add --multirun to try each value."
    if "No match in the defaults list" in str(error):
        return f"{gist}. To add a group that the defaults list lacks, write +GROUP=OPTION."
    key = getattr(error, "full_key", None)
    where = f" at {key}" if key else ""
    cause = error.__cause__ or error.__context__
    detail = f" ({first_line(cause)})" if cause and isinstance(error, HydraException) else ""
    return f"The config cannot be composed{where}: {gist}{detail}."


# The defaults that are computed from other keys. conf/config.yaml describes each.
# They run before the values are checked. Given a faulty value they return anything, and the check then names it.


def _if_speech(speech: Any, music: Any, *, _root_: Any) -> Any:
    return music if task_of(_root_) == "music" else speech


def _if_base(with_base: Any, without: Any, *, _root_: Any) -> Any:
    return with_base if _root_["speech"]["base"] is True and not _root_["init_from"] else without


def _if_frozen(frozen: Any, otherwise: Any, *, _root_: Any) -> Any:
    return frozen if _root_["freeze"] else otherwise


def _if_cpu(on_cpu: Any, otherwise: Any, *, _root_: Any) -> Any:
    return on_cpu if _root_["cpu_defaults"] else otherwise


def _by_start(scratch: Any, finetune: Any, lora: Any = None, *, _root_: Any) -> Any:
    if not _root_["init_from"]:
        return finetune if starts_from_base_voice(_root_) else scratch
    if lora is not None and _root_["lora"]["rank"]:
        return lora
    return finetune


def _by_minutes(*values: Any, _root_: Any) -> Any:
    minutes = _root_["datasource"]["minutes"]
    if not _are_positive(minutes):  # The audio is not yet measured.
        minutes = ASSUMED_MINUTES
    return values[min(bisect.bisect(MINUTES_BETWEEN_SIZES, minutes), len(values) - 1)]


def _by_passes(passes: float, fewest: int, most: int, *, _root_: Any) -> int:
    minutes = _root_["datasource"]["minutes"]
    batch_size, segment_seconds = _root_["dataset"]["batch_size"], _root_["dataset"]["segment_duration"]
    if not _are_positive(minutes, batch_size, segment_seconds):  # The audio is not yet measured.
        return most
    steps = passes * 60 * minutes / (batch_size * segment_seconds)
    return min(max(10 * round(steps / 10), fewest), most)


def _total_steps(*, _root_: Any) -> int:
    optim = _root_["optim"]
    counts = [optim["steps"]] if optim["steps"] else [optim["epochs"], optim["updates_per_epoch"]]
    return int(math.prod(counts)) if _are_positive(*counts) else 1


def _within_run(steps: int, *, _root_: Any) -> int:
    return min(steps, _total_steps(_root_=_root_) // 4)


def _are_positive(*values: Any) -> bool:
    return all(isinstance(value, int | float) and 0 < value < math.inf for value in values)


CHOOSING_RESOLVERS = (_if_speech, _if_base, _if_frozen, _if_cpu, _by_start, _by_minutes)
for resolver in (*CHOOSING_RESOLVERS, _by_passes, _total_steps, _within_run):
    OmegaConf.register_new_resolver(resolver.__name__.lstrip("_"), resolver, replace=True)
