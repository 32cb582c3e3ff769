"""Hydra's composition, kept as a list of layers: the content of each file, in the order that they merge.

Hydra reads the defaults lists and chooses the files, once. Because the layers are kept apart, an error can name the
file that set a key, and a resumed run can replace the built-in layers' values with those that it started with.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import GroupDefault, ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.errors import OverrideParseException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf

from audiotrain.config.files import DEFAULTS, MODEL_SCALE, OVERLAY_GROUPS, ROOT, Origin, parse_config, read_config
from audiotrain.config.keys import TARGET, ConfigData, flatten, remove_key, set_key
from audiotrain.config.overrides import Override
from audiotrain.corpus.textfiles import read_text_noting_guess
from audiotrain.utils.errors import UserError

JOB_NAME = "audiotrain"
USERS = "user"  # The provider of the user's config folder, and the URL scheme of `UsersConfigSource`.
# What Hydra and its plug-ins put in the ConfigStore. The rest is the caller's, and could be taken for our schema.
HYDRAS_OWN_CONFIGS = ("hydra", "_dummy_empty_config_.yaml")
LINES_BEFORE_KEYS = re.compile(r"([ \t]*(#.*|---.*|%.*)?\n)*")
PACKAGE_LINE = re.compile(r"^[ \t]*#[ \t]*@package:?[ \t]+(\S+)", re.MULTILINE)
# The interpolations that a stored default may have. Any other could make a `_target_` or read the environment.
SAFE_INTERPOLATION = re.compile(
    r"\$\{([\w.]+|total_steps:|(by_(start|minutes|passes)|if_(speech|base|frozen|cpu)|within_run):[\w.,+-]+)\}"
)

# For each built-in file, such as "solver/tts", its values by their dotted keys. Checkpoints store this.
Defaults = dict[str, ConfigData]


@dataclass(frozen=True)
class Layer:
    name: str  # Such as "solver/tts".
    content: ConfigData  # From the top of the config, with `${...}` as written.
    origin: Origin
    path: Path | None = None
    parent: str | None = None  # The config whose defaults list has it.
    choices: dict[str, Any] = field(default_factory=dict)  # The options that it chooses from the overlay groups.


@contextmanager
def private_hydra(built_in: Path | None, users: Path | None, loader: type[ConfigLoaderImpl]) -> Iterator[Hydra]:
    """Yield a Hydra that finds configs in these two folders, and in a ConfigStore of its own.

    Hydra keeps all its state in singletons, so those of a caller who also uses Hydra are set aside meanwhile.
    """
    sources = copy.copy(SourcesRegistry.instance())
    shared: dict[Any, Any] = {Plugins: Plugins.instance(), SourcesRegistry: sources}  # Finding plug-ins is slow.
    sources.types = SourcesRegistry.instance().types | {USERS: UsersConfigSource}
    stored_configs = ConfigStore.instance().repo
    callers_singletons = Singleton._instances
    Singleton._instances = shared
    try:
        ConfigStore.instance().repo = {name: stored_configs[name] for name in HYDRAS_OWN_CONFIGS}
        version.setbase(None)
        search_path = create_config_search_path(None)
        for provider, scheme, folder in ((JOB_NAME, "file", built_in), (USERS, USERS, users)):
            if folder:
                search_path.prepend(provider, f"{scheme}://{folder}", anchor=SearchPathQuery(provider="schema"))
        hydra = Hydra(JOB_NAME, loader(search_path))
        GlobalHydra.instance().initialize(hydra)
        yield hydra
    finally:
        Singleton._instances = callers_singletons


class UsersConfigSource(FileConfigSource):
    """The user's folder. Hydra's own source reads only UTF-8, and finds `# @package` only on the first line."""

    @staticmethod
    def scheme() -> str:
        return USERS

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_text_noting_guess(path)
        return ConfigResult(self.provider, f"file://{self.path}", parse_config(path, text), {"package": _package(text)})


def _package(text: str) -> str | None:
    head = LINES_BEFORE_KEYS.match(text + "\n")
    line = PACKAGE_LINE.search(head[0]) if head else None
    return line[1] if line else None


class _Repository(ConfigRepository):
    """Lets users have overlay groups of their own, as AudioCraft's configs have `conditioner`."""

    def _find_object_source(self, config_path: str, object_type: ObjectType | None) -> ConfigSource | None:
        """In these groups, the user's file wins over a built-in file of the same name."""
        if object_type == ObjectType.CONFIG and config_path.partition("/")[0] in OVERLAY_GROUPS:
            return next((source for source in reversed(self.sources) if source.is_config(config_path)), None)
        return super()._find_object_source(config_path, object_type)

    def load_config(self, config_path: str) -> ConfigResult | None:
        """The root config already has these groups, so `- /optim: x` is read as `- override /optim: x`."""
        loaded = super().load_config(config_path)
        if loaded and loaded.defaults_list and loaded.provider == USERS:
            for entry in _overlay_entries(config_path, loaded):
                entry.override = True
                loaded.defaults_list.remove(entry)
                loaded.defaults_list.append(entry)  # Hydra wants overrides at the end.
        return loaded


def _overlay_entries(config_path: str, loaded: ConfigResult) -> list[GroupDefault]:
    """The entries of a file's defaults list that choose from an overlay group."""
    names = [f"/{group}" for group in OVERLAY_GROUPS]
    if "/" not in config_path:  # A group's name is relative to the file's own folder.
        names += OVERLAY_GROUPS
    entries = [entry for entry in loaded.defaults_list or [] if isinstance(entry, GroupDefault)]
    return [entry for entry in entries if entry.group in names and entry.package is None and not entry.optional]


class LayerLoader(ConfigLoaderImpl):
    """Composes only the `hydra` node, and keeps every other file as a layer."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.repository = _Repository(search_path)
        self.layers: list[Layer] = []
        self.overlays: list[Layer] = []  # The options that Hydra chose from the overlay groups.
        self.hydra_defaults: ConfigData = {}  # The flat `hydra` node, before any of our files or the user's.

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: Any) -> DictConfig:
        hydras_own = []
        for entry in defaults:
            name = str(entry.config_path).removesuffix(".yaml")
            if name.startswith("hydra/") and repo.load_config(entry.config_path).provider != USERS:
                _refuse_unsupported_choice(name)
                hydras_own.append(entry)
                continue
            group = name.partition("/")[0]
            is_overlay = group in OVERLAY_GROUPS and str(entry.parent).partition("/")[0] in (ROOT, group)
            (self.overlays if is_overlay else self.layers).append(self._layer(name, entry, repo))

        config = super()._compose_config_from_defaults_list(hydras_own, repo)
        self.hydra_defaults = flatten(plain(config))
        config.merge_with(*({"hydra": layer.content["hydra"]} for layer in self.layers if "hydra" in layer.content))
        return config

    def _layer(self, name: str, entry: ResultDefault, repo: Any) -> Layer:
        loaded = self._load_single_config(entry, repo)
        content = plain(loaded.config)
        path = Path(loaded.path.removeprefix("file://"), f"{name}.yaml") if loaded.path.startswith("file:") else None
        if not isinstance(content, dict):
            raise UserError(f"{path} is a list. A config holds keys and their values.")
        for key, value in flatten(content).items():  # In AudioCraft's files, a loss is only its weight.
            if key.rpartition(".")[0] == "losses" and type(value) in (int, float):
                set_key(content, key, {"weight": value})
        choices = {str(choice.group).lstrip("/"): choice.value for choice in _overlay_entries(name, loaded)}
        origin = Origin.BUILT_IN if loaded.provider == JOB_NAME else Origin.USER
        return Layer(name, content, origin, path, entry.parent, choices)


def _refuse_unsupported_choice(name: str) -> None:
    group, _, option = name.rpartition("/")
    if group != "hydra/launcher" and option not in ("config", "default", "basic"):
        raise UserError(f"{group}={option} would have no effect in audiotrain, so take it out.")


def plain(config: Any) -> Any:
    """An OmegaConf container as dicts and lists, with `${...}` as written."""
    return OmegaConf.to_container(config, enum_to_str=True)


def parsed(override: Override) -> HydraOverride:
    """An override of a key, which may also be a new key, with or without +."""
    prefix = "~" if override.prefix == "~" else "++"
    try:
        result = OverridesParser.create().parse_overrides([str(replace(override, prefix=prefix))])[0]
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read {override}. Put quotes round a value with special characters: \"key='value'\"."
        ) from error
    if result.is_sweep_override():
        raise UserError(
            f"{override} has several values. Add --multirun to try each, write a list as [a,b], or a decimal as 0.5."
        )
    return result


def apply_overrides(config: DictConfig, overrides: list[HydraOverride]) -> None:
    ConfigLoaderImpl._apply_overrides_to_config(overrides, config)


# The order of the layers


def option_layer(name: str, folders: Sequence[Path]) -> Layer:
    """One option of a group, such as "codec/spectral", read straight from its file."""
    folder = next(folder for folder in folders if (folder / f"{name}.yaml").is_file())
    path = folder / f"{name}.yaml"
    content = read_config(path)
    if _package(read_text_noting_guess(path)) is None:
        content = {name.partition("/")[0]: content}
    return Layer(name, content, Origin.BUILT_IN if folder == folders[0] else Origin.USER, path)


def in_merge_order(loader: LayerLoader, folders: Sequence[Path], typed_groups: Sequence[str]) -> list[Layer]:
    """Hydra's order, except that what the user chooses is merged late enough to win.

    Hydra puts an option where the root config lists its group, so any key of the solver would win over it. Here, an
    option of an overlay group comes just before the user's file that chose it, or last if the command line did.
    A built-in file keeps its own choice underneath. So `conditioner=melody` adds to the solver's text encoder.
    """
    layers: list[Layer] = []
    for layer in loader.layers:
        if layer.name.startswith(f"{DEFAULTS}/"):  # The root config and these files count as one layer.
            layers[-1] = replace(layers[-1], content=layers[-1].content | layer.content)
        else:
            layers.append(layer)
    layers = [_with_own_choices(layer, folders) if layer.origin is Origin.BUILT_IN else layer for layer in layers]

    for group in OVERLAY_GROUPS:
        options = [layer for layer in loader.overlays if layer.name.startswith(f"{group}/")]
        choosers = [index for index, layer in enumerate(layers) if group in layer.choices]
        if group in typed_groups:
            layers += options
        elif choosers:
            layers[choosers[-1] : choosers[-1]] = options
    return layers


def _with_own_choices(layer: Layer, folders: Sequence[Path]) -> Layer:
    content = copy.deepcopy(layer.content)
    own_keys = flatten(content)
    for group, option in layer.choices.items():
        for key, value in flatten(option_layer(f"{group}/{option}", folders[:1]).content).items():
            if key not in own_keys:
                set_key(content, key, value)
    return replace(layer, content=content, choices={})


def with_model_scale(layers: list[Layer], option: str) -> list[Layer]:
    """Move AudioCraft's `model/lm/model_scale=OPTION` from the end to just after the size that the solver chose."""
    name = f"{MODEL_SCALE}/{option}"
    scale = [layer for layer in layers if name in (layer.name, layer.parent)]
    others = [layer for layer in layers if name not in (layer.name, layer.parent)]
    sizes = [index for index, layer in enumerate(others) if layer.name.startswith("model/")]
    position = sizes[-1] + 1 if sizes else len(others)
    return [*others[:position], *scale, *others[position:]]


# The defaults that a run keeps


def defaults_of(layers: Sequence[Layer]) -> Defaults:
    """The values of the built-in layers as plain data, without any `_target_` or callback."""
    defaults = {}
    for layer in layers:
        if layer.origin is Origin.BUILT_IN and not layer.name.startswith("callbacks/"):
            values = flatten({name: node for name, node in layer.content.items() if name != "hydra"})
            defaults[layer.name] = {key: value for key, value in values.items() if not key.endswith(TARGET)}
    return defaults


def with_stored_defaults(layers: Sequence[Layer], stored: Defaults) -> list[Layer]:
    """Give the built-in layers the values that a run stored for them. A key added since keeps today's value."""
    current = defaults_of(layers)
    keys_now = {key for values in current.values() for key in values}
    keys_then = {key for name in current for key in stored.get(name, {})}
    restored = []
    for layer in layers:
        if layer.origin is not Origin.BUILT_IN or layer.name not in current.keys() & stored.keys():
            restored.append(layer)
            continue
        content = copy.deepcopy(layer.content)
        today, then = current[layer.name], stored[layer.name]
        for key in (today.keys() & keys_then) - then.keys():  # The run took this key from another file.
            remove_key(content, key)
        for key in then.keys() & keys_now:
            if not _is_safe(then[key]):
                raise UserError(f"The stored default of {key} is {then[key]!r}, which audiotrain cannot have written.")
            set_key(content, key, then[key])
        restored.append(replace(layer, content=content))
    return restored


def _is_safe(value: Any) -> bool:
    if isinstance(value, list):
        return all(_is_safe(item) for item in value)
    if isinstance(value, str):
        if "${" not in value or SAFE_INTERPOLATION.fullmatch(value):
            return True
        # An interpolation may be an argument of another, but not a part of another's name.
        outer = re.sub(f"(?<=[:,]){SAFE_INTERPOLATION.pattern}", "0", value)
        return outer != value and _is_safe(outer)
    return isinstance(value, int | float | None)
