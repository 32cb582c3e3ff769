"""From overrides to checked settings, through Hydra's composition.

Not `@hydra.main`: that would put paths through Hydra's grammar, and give each rank a folder of its own.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from audiotrain.config import files, hydra_keys
from audiotrain.config.audiocraft_folder import Translation, translate
from audiotrain.config.audiocraft_keys import CONDITIONERS
from audiotrain.config.checks import checked_settings, is_near_miss
from audiotrain.config.defaults import Defaults, conf_folder
from audiotrain.config.files import GROUPS, MODEL_SCALE
from audiotrain.config.keys import Config, flatten, is_within
from audiotrain.config.loader import private_hydra
from audiotrain.config.overrides import TEXT_KEYS, Override, escaped, text_value
from audiotrain.config.primary import BUILT_IN, read_primary
from audiotrain.config.settings import Settings
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError, first_line, suggest, without_credentials
from audiotrain.utils.files import StrPath
from audiotrain.utils.hub import AUDIOCRAFT_DACS

USER_PRIMARY = "your_config"  # Its name in Hydra. Its own may be `config`, like the built-in one's.
CONDITIONER = "conditioner"
# Only solvers written for AudioCraft have these groups. With any other solver, each is written so.
OTHERWISE = {MODEL_SCALE: "model", CONDITIONER: f"+{CONDITIONER}"}


def compose_settings(
    overrides: Sequence[str],
    config_dir: StrPath | None = None,
    config_name: str | None = None,
    defaults: Defaults | None = None,
) -> Settings:
    """The settings that these "KEY=VALUE" overrides give. Raises UserError for any that cannot work.

    `config_dir` holds the user's config files, and `config_name` names a primary one among them.
    `defaults` are those that a run stored, to use in place of today's.
    """
    with composing(overrides, config_dir, config_name, defaults) as composition:
        composition.refuse_sweep_keys()
        return composition.settings()


def to_yaml(config: Any) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


@contextmanager
def composing(
    overrides: Sequence[str],
    config_dir: StrPath | None = None,
    config_name: str | None = None,
    defaults: Defaults | None = None,
) -> Iterator["Composition"]:
    """Yield the composed config. Only within the block do its interpolations resolve, and fail as UserError."""
    folders = files.config_folders(config_dir)
    audiocraft = files.audiocraft_folder(config_dir)
    if audiocraft and config_name not in (None, BUILT_IN):
        raise UserError(f"{config_dir} is AudioCraft's config folder, which has one primary. Leave out --config-name.")
    try:
        translation = translate(audiocraft, [Override.parse(item) for item in overrides]) if audiocraft else None
        with conf_folder(defaults) as built_in, private_hydra([built_in, *folders[1:]]) as hydra:
            yield Composition(hydra, overrides, folders, config_name, translation)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UserError(_explain(error)) from error


class Composition:
    """The config that Hydra composes from the user's overrides, with its `hydra` node, and not yet checked."""

    def __init__(
        self,
        hydra: Hydra,
        overrides: Sequence[str],
        folders: list[Path],
        config_name: str | None,
        translation: Translation | None = None,
    ) -> None:
        self.hydra = hydra
        self.folders = folders
        self.overrides = [Override.parse(override) for override in overrides]
        self.primary = translation.primary if translation else read_primary(config_name, folders)
        self.config_name = USER_PRIMARY if self.primary else BUILT_IN
        if self.primary:
            ConfigStore.instance().store(USER_PRIMARY, self.primary.content, provider=str(self.primary.path))
        self._offer_plug_in_codecs()
        for name in CONDITIONERS.keys() - files.options_of(CONDITIONER, folders):
            ConfigStore.instance().store(name, CONDITIONERS[name], group=CONDITIONER, package="_global_")

        # Paths and prompts go round Hydra's grammar, and into the config afterwards.
        self.texts: Config = {}
        self.hydra_overrides: list[str] = []
        for override in self.overrides:
            if not (translation and override in translation.taken):
                self._take(override)
        self.config = self._compose()
        self._follow_codec_kind()
        self._follow_audiocraft_dac()
        if translation:
            self.config.hydra.runtime.choices.update(translation.choices)
        self._complete()

    def settings(self) -> Settings:
        config = {str(key): self.resolved(str(key)) for key in self.config if key != "hydra"}
        named = [key for override in self.overrides for key in override.named_keys()]
        if self.primary:
            named += self.primary.demanded_keys
        return checked_settings(config, named, self._added_keys(config), self._file_with)

    def resolved(self, key: str) -> Any:
        value: Any = self.config
        for name in key.split("."):  # `OmegaConf.select` would take text that reads ??? for no value.
            value = value[name]
        if OmegaConf.is_config(value):
            return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        return value

    def hydra_node(self) -> Config:
        """Hydra's own settings as they are written, with the run's folder and without its help texts."""
        node: Any = OmegaConf.to_container(self.config.hydra, enum_to_str=True)
        node["run"]["dir"] = self.config.run_dir
        node["overrides"]["task"] = list(map(without_credentials, node["overrides"]["task"]))
        return {name: value for name, value in node.items() if name not in ("help", "hydra_help")}

    def move_to(self, run_dir: Any) -> None:
        self.config.run_dir = escaped(run_dir)
        self.config.hydra.runtime.output_dir = escaped(os.path.abspath(os.path.expanduser(str(run_dir))))

    def refuse_sweep_keys(self) -> None:
        for override in self.overrides:
            if hydra_keys.is_sweep_key(override.key):
                raise UserError(f"{override} is for sweeps. Add --multirun, or take it out.")

    def _offer_plug_in_codecs(self) -> None:
        """Make each registered codec that has no config file an option of the group."""
        with_files = files.options_of("codec", self.folders)
        for kind in registry.plug_in_kinds("codec"):
            if kind not in with_files:
                ConfigStore.instance().store(kind, {"kind": kind}, group="codec")

    def _take(self, override: Override) -> None:
        key = override.key
        if override.prefix == "~" or hydra_keys.is_hydra_key(key):
            self.hydra_overrides.append(str(override))
        elif key == "dset" and override.value not in files.options_of("dset", self.folders):
            self.texts["datasource.train"] = self._dset_paths(override.value)
            self.hydra_overrides.append("dset=audio/default")
        elif key in TEXT_KEYS:
            self.texts[key] = text_value(override.value)
        elif key in (*GROUPS, MODEL_SCALE):
            self._choose(key, override.value)
        elif key == CONDITIONER:
            self._choose_conditioner(override)
        elif files.is_group(key, self.folders):
            self.hydra_overrides.append(str(override))
        else:
            # Unknown keys are refused later, along with those from files.
            self.hydra_overrides.append(f"++{key}={override.value}")

    def _choose(self, group: str, option: str) -> None:
        if (group, option) == ("logger", "null"):
            self.hydra_overrides.append("~logger")
            return
        files.check_option(group, option, self.folders)
        if self.primary and self.primary.is_from_run and group != "logger":
            raise UserError(
                f"{self.primary.path} is a run's config and sets every key, so {group}={option} would change nothing. "
                "Set the keys themselves, such as transformer_lm.dim or datasource.train."
            )
        self.hydra_overrides.append(f"{group}={option}")

    def _choose_conditioner(self, override: Override) -> None:
        options = [*files.options_of(CONDITIONER, self.folders), *CONDITIONERS]
        if override.value.removesuffix(".yaml") not in options:
            hint = suggest(override.value, options)
            raise UserError(f"There is no conditioner {override.value}.{hint} Options: {', '.join(options)}.")
        self.hydra_overrides.append(str(override))

    def _dset_paths(self, value: str) -> list[str] | str:
        paths = text_value(value) or ""
        if isinstance(paths, str):
            files.check_dset_path(paths, self.folders)
            return paths
        for path in paths:
            files.check_dset_path(str(path), self.folders)
        return ["//demo" if path == "demo" else path for path in paths]

    def _compose(self) -> DictConfig:
        try:
            return self.hydra.compose_config(self.config_name, self.hydra_overrides, RunMode.RUN)
        except HydraException as error:
            group = next((name for name in OTHERWISE if f"Could not override '{name}'" in str(error)), None)
            if group is None or not any(override.startswith(f"{group}=") for override in self.hydra_overrides):
                raise
        self.hydra_overrides = [re.sub(f"^{group}=", f"{OTHERWISE[group]}=", item) for item in self.hydra_overrides]
        return self._compose()

    def _follow_audiocraft_dac(self) -> None:
        """AudioCraft chooses DAC by its checkpoint's name alone."""
        key = "compression_model_checkpoint"
        name = str(self.texts.get(key, self.config.get(key))).removeprefix("//pretrained/")
        if name in AUDIOCRAFT_DACS and self.config.hydra.runtime.choices.get("codec") == "encodec_32khz":
            codebooks = self.config.codec.get("codebooks") or AUDIOCRAFT_DACS[name][1]
            self.hydra_overrides += ["codec=dac_44khz", f"++codec.codebooks={codebooks}"]
            self.config = self._compose()

    def _follow_codec_kind(self) -> None:
        """A `codec.kind` set over a built-in codec's file means that codec in its place, with none of its keys."""
        kind = OmegaConf.select(self.config, "codec.kind")
        if kind is None or "_target_" not in self.config.codec:
            return
        chosen = self.config.hydra.runtime.choices.get("codec")
        if chosen != kind and f"codec={chosen}" in self.hydra_overrides:
            raise UserError(f"codec={chosen} and codec.kind={kind} name different codecs. Set only one of them.")
        files.check_option("codec", str(kind), self.folders)
        self.hydra_overrides += [f"codec={kind}"]
        self.config = self._compose()
        if "_target_" in self.config.codec:  # The kind is a built-in one, which its file says all about.
            self.hydra_overrides += ["~codec.kind"]
            self.config = self._compose()

    def _complete(self) -> None:
        """Add what did not go through Hydra, and what a Hydra application would know at run time."""
        config = self.config
        if self.primary or self.folders[1:] or any(hydra_keys.is_hydra_key(item.key) for item in self.overrides):
            hydra_keys.refuse_unsupported(config)
        OmegaConf.set_struct(config, False)
        for key, text in self.texts.items():
            OmegaConf.update(config, key, escaped(text), merge=False)
        config.hydra.job.override_dirname = escaped(hydra_keys.override_dirname(config, self.overrides))
        # Where `${hydra:...}` looks. Hydra's `set_config` would make the node read-only.
        HydraConfig.instance().cfg = config  # type: ignore[assignment]
        self.has_run_dir = bool(config.get("run_dir"))
        self.move_to(hydra_keys.run_folder(config, "datasource.train" in self.texts))

    def _added_keys(self, config: Config) -> list[str]:
        """The keys that may be the user's own: added with +, and either unlike any real key or used in `${...}`."""
        sections = [override.key for override in self.overrides if override.prefix.startswith("+")]
        added = [key for key in flatten(config) if any(is_within(key, section) for section in sections)]
        if self.primary and self.primary.is_from_run:
            return list(flatten(self.primary.content)) + self._without_near_misses(added)
        return self._without_near_misses(added)

    def _without_near_misses(self, keys: list[str]) -> list[str]:
        if not keys:
            return []
        as_written = str(OmegaConf.to_container(self.config))
        return [key for key in keys if f"${{{key}}}" in as_written or not is_near_miss(key)]

    def _file_with(self, key: str) -> Path | None:
        """The user's file that sets a key, among those that this config is composed from."""
        if any(is_within(key, override.key) for override in self.overrides):
            return None
        paths = [self.primary.path] if self.primary else []
        for folder in self.folders[1:]:
            used = self.hydra.config_loader.compute_defaults_list(self.config_name, self.hydra_overrides, RunMode.RUN)
            names = [str(default.config_path).removesuffix(".yaml") for default in reversed(used.defaults)]
            paths += [folder / f"{name}.yaml" for name in names if name != BUILT_IN]
        return files.file_with(key, [path for path in paths if path.is_file()])


def _explain(error: Exception) -> str:
    gist = first_line(error).replace("++", "")
    if isinstance(error, OverrideParseException):
        advice = "Put quotes round a value with special characters: \"key='value'\"."
        return f"Cannot read {error.override.lstrip('+')}. {advice}"
    if isinstance(error, yaml.YAMLError):
        return "A config file is not valid YAML: " + " ".join(str(error).split())
    if isinstance(error, MissingConfigException):
        return _explain_missing(error)
    if "Ambiguous value" in str(error):
        return f"{gist}. Add --multirun to try each value, write a list as [a,b], or a decimal as 0.5."
    if "No match in the defaults list" in str(error):
        return f"{gist}. To add a group that the defaults list lacks, write +GROUP=OPTION."
    key = getattr(error, "full_key", None)
    where = f" at {key}" if key else ""
    cause = error.__cause__ or error.__context__
    detail = f" ({first_line(cause)})" if cause and isinstance(error, HydraException) else ""
    return f"The config cannot be composed{where}: {gist}{detail}."


def _explain_missing(error: MissingConfigException) -> str:
    options = f" Options: {', '.join(error.options)}." if error.options else ""
    if str(error.missing_cfg_file).startswith("hydra/launcher/"):
        advice = "For joblib or submitit: pip install hydra-joblib-launcher hydra-submitit-launcher"
    else:
        advice = "Add that file under --config-dir, or take it out of the defaults list."
    return f"{first_line(error)}.{options} {advice}"
