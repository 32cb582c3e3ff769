"""Handing a sweep's jobs to one of Hydra's launcher plug-ins, such as joblib's or submitit's."""

import functools
from collections.abc import Callable
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from audiotrain.config.keys import Config
from audiotrain.config.loader import private_hydra
from audiotrain.config.overrides import as_overrides, escaped
from audiotrain.utils.errors import UserError, first_line


def is_basic(launcher: Config) -> bool:
    """Hydra's default, which runs one job after another."""
    return launcher["_target_"].endswith(".BasicLauncher")


def is_local(launcher: Config) -> bool:
    """Whether its jobs are children of this process, and so get the terminal's signals too."""
    return launcher["_target_"].endswith((".JoblibLauncher", ".LocalLauncher"))


def launch(launcher: Config, folder: Path, count: int, task: Callable[[int], int]) -> list[int]:
    """Have the launcher call `task` with each number below `count`, and return the results in order.

    A launcher composes each job again in its worker, where paths would go through Hydra's grammar. So it is given
    an application of its own, whose whole config is the job's number. `task` must be picklable.
    """
    quiet_hydra = {
        "hydra.sweep.dir": folder,
        "hydra.sweep.subdir": ".",
        "hydra.output_subdir": None,
        "hydra/hydra_logging": "none",
        "hydra/job_logging": "none",
    }
    with private_hydra([]) as hydra:
        config = hydra.compose_config(None, as_overrides(overrides=quiet_hydra), RunMode.MULTIRUN)
        config.hydra.launcher = escaped(launcher)
        context = HydraContext(hydra.config_loader, Callbacks(config))
        try:
            plug_in = Plugins.instance().instantiate_launcher(context, functools.partial(_numbered, task), config)
            returned = plug_in.launch([[f"+number={number}"] for number in range(count)], initial_job_idx=0)
        except Exception as error:  # Each launcher has errors of its own: a worker killed, a time limit, no sbatch.
            name = launcher["_target_"].rpartition(".")[2]
            raise UserError(
                f"Hydra's {name} failed: {first_line(error)}. Check hydra.launcher with --cfg hydra. "
                f"What the jobs saved is in {folder}, and the same command continues them."
            ) from error
    return [job.return_value for job in returned]


def _numbered(task: Callable[[int], int], config: DictConfig) -> int:
    return task(config.number)
