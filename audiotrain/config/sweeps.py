"""`--multirun`: from overrides that list several values to checked jobs, and handing those to Hydra's launchers."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from audiotrain.config.compose import JOB_NUMBER, Composition
from audiotrain.config.keys import TARGET, ConfigData
from audiotrain.config.layers import private_hydra
from audiotrain.config.overrides import Override, as_overrides, escaped, is_text_key, text_value
from audiotrain.config.run_folder import same_folder, slug
from audiotrain.utils.errors import UserError, first_line, without_credentials
from audiotrain.utils.files import StrPath

NEVER_SWEPT = ("run_dir", "cache.path", "generate.prompts")  # A comma in their values is part of the text.


@dataclass(frozen=True)
class SweepJob:
    typed: list[str]  # The user's overrides, each with one value and no credentials, for showing.
    overrides: list[str]  # The overrides that train this job alone, in its own folder.
    composition: Composition

    @property
    def folder(self) -> str:
        return self.composition.settings.run_dir


@dataclass(frozen=True)
class Sweep:
    jobs: list[SweepJob]
    folder: str
    launcher: ConfigData  # Hydra's `hydra.launcher` node.

    @property
    def launcher_name(self) -> str:
        """Such as BasicLauncher, which is Hydra's default and runs one job after another."""
        return self.launcher[TARGET].rpartition(".")[2]

    def launch(self, task: Callable[[int], int]) -> list[int]:
        """Have the launcher plug-in call `task`, which must be picklable, with each job's number. Returns the results.

        A launcher composes each job again in its worker, where paths would go through Hydra's grammar. So it is given
        an application of its own, whose whole config is the job's number.
        """
        quiet_hydra = {
            "hydra.sweep.dir": Path(self.folder).expanduser().absolute(),
            "hydra.sweep.subdir": ".",
            "hydra.output_subdir": None,
            "hydra/hydra_logging": "none",
            "hydra/job_logging": "none",
        }
        with private_hydra(None, None, ConfigLoaderImpl) as hydra:
            config = hydra.compose_config(None, as_overrides(overrides=quiet_hydra), RunMode.MULTIRUN)
            config.hydra.launcher = escaped(self.launcher)
            context = HydraContext(hydra.config_loader, Callbacks(config))
            try:
                plug_in = Plugins.instance().instantiate_launcher(context, functools.partial(_numbered, task), config)
                returned = plug_in.launch([[f"+number={number}"] for number in range(len(self.jobs))], 0)
            except Exception as error:  # Each launcher has errors of its own: a worker killed, a time limit, no sbatch.
                raise UserError(
                    f"Hydra's {self.launcher_name} failed: {first_line(error)}. Check hydra.launcher with --cfg hydra. "
                    f"What the jobs saved is in {self.folder}, and the same command continues them."
                ) from error
        return [job.return_value for job in returned]


def _numbered(task: Callable[[int], int], config: DictConfig) -> int:
    return task(config.number)


def plan_sweep(overrides: Sequence[str], config_dir: StrPath | None = None, config_name: str | None = None) -> Sweep:
    """One job for each combination of values. Raises UserError if any job cannot work."""
    choices = [_choices(override) for override in overrides]
    jobs: list[SweepJob] = []
    for number, typed in enumerate(itertools.product(*choices)):
        numbered = [*typed, f"{JOB_NUMBER}={number}"]
        composition = Composition(numbered, config_dir, config_name)
        if jobs:
            composition.share_time_with(jobs[0].composition)
        # Named by its values and not by its number, so that the same sweep resumes, and a wider sweep reuses the job.
        swept = [choice for choice, options in zip(typed, choices, strict=True) if len(options) > 1]
        composition = _in_own_folder(composition, "_".join(slug(without_credentials(choice)) for choice in swept))

        folder = composition.settings.run_dir
        if any(same_folder(folder, other.folder) for other in jobs):
            raise UserError(
                f"Two jobs of this sweep would share {folder}. Give each value once, and let any "
                "hydra.sweep.subdir name what differs."
            )
        placed = as_overrides(overrides={"run_dir": folder, "hydra.run.dir": ""})
        jobs.append(SweepJob(list(map(without_credentials, typed)), numbered + placed, composition))
    if not jobs:
        raise UserError("This sweep has no job, because one of its ranges is empty.")
    first = jobs[0].composition
    return Sweep(jobs, first.resolved("hydra.sweep.dir"), first.resolved("hydra.launcher"))


def _in_own_folder(composition: Composition, name: str) -> Composition:
    """The job under hydra.sweep.dir or else the run's usual folder, in hydra.sweep.subdir or else `name`."""
    run_dir = composition.resolved("run_dir")
    root = str(composition.resolved("hydra.sweep.dir") or composition.run_dir)
    if run_dir and not same_folder(root, run_dir):
        raise UserError(f"run_dir={run_dir} and hydra.sweep.dir={root} differ. Set only one of them.")
    folder = os.path.join(root, str(composition.resolved("hydra.sweep.subdir")) or name)
    return composition.with_values({"hydra.sweep.dir": root, "run_dir": folder})


def _choices(text: str) -> list[str]:
    """An override once for each of its values."""
    override = Override.parse(text)
    key = override.prefix + override.key
    if override.key == "dset" or is_text_key(override.key):
        is_quoted_or_list = text_value(override.value) != override.value
        if override.key in NEVER_SWEPT or is_quoted_or_list or os.path.exists(os.path.expanduser(override.value)):
            return [text]
        return [f"{key}={value}" for value in override.value.split(",")]
    try:
        parsed = OverridesParser.create().parse_override(text)
        if not parsed.is_sweep_override():
            return [text]
        if parsed.is_hydra_override():
            raise UserError(f"Cannot sweep over {text}: Hydra's own keys hold for the whole sweep. Give one value.")
        return [f"{key}={value}" for value in parsed.sweep_string_iterator()]
    except HydraException as error:
        raise UserError(f"Cannot sweep over {text}: {first_line(error)}. List the values: KEY=A,B.") from error
