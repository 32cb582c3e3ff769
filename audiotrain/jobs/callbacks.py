"""A job's callbacks and loggers."""

from collections.abc import Sequence
from typing import Any

from audiotrain.config import arguments, targets
from audiotrain.config.settings import Settings
from audiotrain.runs.folder import RunFolder
from audiotrain.training.callbacks.order import in_running_order


def make_callbacks(settings: Settings, added: Sequence[Any]) -> list[Any]:
    """Those of the config, and then the `added` objects."""
    nodes = arguments.checked_nodes("callbacks", settings.callbacks, arguments.CALLBACKS)
    if nodes.get("schedule"):
        nodes["schedule"] = nodes["schedule"] | {"steps": settings.total_steps}
    return in_running_order([*targets.build_all("callbacks", nodes), *added])


def make_loggers(settings: Settings, run: RunFolder) -> list[Any]:
    """Each writes into the run folder, unless it is given another."""
    nodes = {name: {"save_dir": str(run.path)} | node for name, node in settings.loggers.items() if node}
    return targets.build_all("loggers", nodes)
