"""A job's callbacks and loggers."""

import os
from collections.abc import Callable, Sequence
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


def make_loggers(settings: Settings, run: RunFolder, run_id: Callable[[], str | None]) -> list[Any]:
    """Each writes into the run folder, unless it is given another."""
    nodes = {name: {"save_dir": str(run.path)} | node for name, node in settings.loggers.items() if node}
    for node in nodes.values():
        is_wandb = str(node.get("_target_")).endswith(".WandbLogger")
        if is_wandb and not (node.keys() & {"id", "version"} or "WANDB_RUN_ID" in os.environ):
            node["id"] = run_id()  # With it, W&B carries on the run that it has.
    return targets.build_all("loggers", nodes)
