"""A Hydra of our own, which neither sees nor disturbs one that the caller has started."""

import bisect
import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from omegaconf import OmegaConf

from audiotrain.config.keys import is_speech
from audiotrain.config.yaml_source import SCHEME, UsersConfigSource

JOB_NAME = "audiotrain"
# What Hydra and its plug-ins put in the ConfigStore. The rest is the caller's, and could be taken for our schema.
HYDRAS_OWN_CONFIGS = ("hydra", "_dummy_empty_config_.yaml")
MINUTES_BETWEEN_SIZES = (10, 30, 60, 300)
ASSUMED_MINUTES = 25


def _if_speech(speech: Any, music: Any, *, _root_: Any) -> Any:
    return speech if is_speech(_root_) else music


def _by_start(scratch: Any, finetune: Any, lora: Any = None, *, _root_: Any) -> Any:
    if not _root_["init_from"]:
        return scratch
    if lora is not None and _root_["lora"]["rank"]:
        return lora
    return finetune


def _by_minutes(*values: Any, _root_: Any) -> Any:
    minutes = _root_["datasource"]["minutes"]
    if not isinstance(minutes, int | float):  # It is not yet measured, or its fault is about to be named.
        minutes = ASSUMED_MINUTES
    return values[min(bisect.bisect(MINUTES_BETWEEN_SIZES, minutes), len(values) - 1)]


def _by_passes(passes: float, fewest: int, most: int, *, _root_: Any) -> int:
    """The steps that go over the training audio so many times, in tens, and within those bounds."""
    dataset = _root_["dataset"]
    figures = (_root_["datasource"]["minutes"], dataset["batch_size"], dataset["segment_duration"])
    if not all(isinstance(figure, int | float) and 0 < figure < math.inf for figure in figures):
        return most  # The audio is not yet measured, or a fault in these keys is about to be named.
    minutes, batch_size, segment_seconds = figures
    steps = passes * 60 * minutes / (batch_size * segment_seconds)
    return min(max(10 * round(steps / 10), fewest), most)


def _within_run(steps: int, *, _root_: Any) -> int:
    """So that a short run does not end inside its warm-up."""
    optim = _root_["optim"]
    counts = [optim["steps"]] if optim["steps"] else [optim["epochs"], optim["updates_per_epoch"]]
    if not all(isinstance(count, int | float) and 0 < count < math.inf for count in counts):
        return steps  # The fault is about to be named.
    return min(steps, int(math.prod(counts)) // 4)


# Defaults that depend on other keys. A value in a file or on the command line replaces one as it would any other.
OmegaConf.register_new_resolver("if_speech", _if_speech, replace=True)
OmegaConf.register_new_resolver("by_start", _by_start, replace=True)
OmegaConf.register_new_resolver("by_minutes", _by_minutes, replace=True)
OmegaConf.register_new_resolver("by_passes", _by_passes, replace=True)
OmegaConf.register_new_resolver("within_run", _within_run, replace=True)


@contextmanager
def private_hydra(folders: Sequence[Path], has_built_in: bool = True) -> Iterator[Hydra]:
    """Yield a Hydra that finds configs in the built-in folder and the user's, and in a ConfigStore of its own.

    Hydra keeps all its state in singletons, so the caller's are set aside meanwhile.
    """
    # Finding the plug-ins is slow, and they are the same for everyone.
    shared: dict[Any, Any] = {Plugins: Plugins.instance(), SourcesRegistry: _sources_with_ours()}
    stored_configs = ConfigStore.instance().repo
    callers_singletons = Singleton._instances
    Singleton._instances = shared
    try:
        ConfigStore.instance().repo = {name: stored_configs[name] for name in HYDRAS_OWN_CONFIGS}
        version.setbase(None)
        search_path = create_config_search_path(None)
        first_users = 1 if has_built_in else 0
        built_in = [f"file://{folder}" for folder in folders[:first_users]]
        users = [f"{SCHEME}://{folder}" for folder in folders[first_users:]]
        for url in built_in + users:
            search_path.prepend(JOB_NAME, url, anchor=SearchPathQuery(provider="schema"))
        yield Hydra.create_main_hydra2(JOB_NAME, search_path)
    finally:
        Singleton._instances = callers_singletons


def _sources_with_ours() -> SourcesRegistry:
    sources = copy.copy(SourcesRegistry.instance())
    sources.types = sources.types | {SCHEME: UsersConfigSource}
    return sources
