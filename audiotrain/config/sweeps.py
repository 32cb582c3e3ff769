"""`--multirun`: from overrides that list several values to checked jobs, each with a folder of its own."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from audiotrain.config.compose import Composition, composing
from audiotrain.config.hydra_keys import is_hydra_key, is_sweep_key, same_folder, slug
from audiotrain.config.keys import Config
from audiotrain.config.overrides import TEXT_KEYS, Override, as_overrides, escaped, text_value
from audiotrain.config.settings import Settings
from audiotrain.utils.errors import UserError, first_line, without_credentials
from audiotrain.utils.files import StrPath

# A comma in one of these is part of the text.
NEVER_SWEPT = ("run_dir", "cache.path", "generate.prompts")


@dataclass(frozen=True)
class SweepJob:
    typed: list[str]  # The user's overrides, each with one value, for showing.
    overrides: list[str]  # Those that train this job, in its folder, with no sweep.
    settings: Settings
    hydra: Config  # Its `hydra` node.

    @property
    def folder(self) -> str:
        return self.settings.run_dir


@dataclass(frozen=True)
class Sweep:
    jobs: list[SweepJob]
    folder: str
    launcher: Config  # Hydra's `hydra.launcher` node.


def plan_sweep(overrides: Sequence[str], config_dir: StrPath | None = None, config_name: str | None = None) -> Sweep:
    """One job for each combination of values. Raises UserError if any of them cannot work."""
    choices = [_choices(override) for override in overrides]
    jobs: list[SweepJob] = []
    first = None
    for number, typed in enumerate(itertools.product(*choices)):
        # Named by its values and not by a count, so that the same sweep resumes, and a wider one reuses it.
        swept = [choice for choice, options in zip(typed, choices, strict=True) if len(options) > 1]
        name = "_".join(slug(without_credentials(choice)) for choice in swept)
        with composing(typed, config_dir, config_name) as composition:
            if first is not None:
                OmegaConf.copy_cache(first, composition.config)  # So that `${now:...}` is one time for all.
            composition.config.hydra.job.num = number
            job = _placed(composition, name)
            if first is None:
                first = composition.config
                sweep = Sweep(jobs, first.hydra.sweep.dir, composition.resolved("hydra.launcher"))
        if any(same_folder(job.folder, other.folder) for other in jobs):
            raise UserError(
                f"Two jobs of this sweep would share {job.folder}. Give each value once, and let any "
                "hydra.sweep.subdir name what differs."
            )
        jobs.append(job)
    if not jobs:
        raise UserError("This sweep has no job, because one of its ranges is empty.")
    return sweep


def _placed(composition: Composition, name: str) -> SweepJob:
    """The job in its own folder: hydra.sweep.dir or else the run's usual folder, and under it the subdir or `name`."""
    config = composition.config
    root = config.hydra.sweep.dir or config.hydra.run.dir or config.run_dir
    if composition.has_run_dir and not same_folder(root, config.run_dir):
        raise UserError(f"run_dir={config.run_dir} and hydra.sweep.dir={root} differ. Set only one of them.")
    config.hydra.sweep.dir = escaped(str(root))
    folder = os.path.join(str(root), str(config.hydra.sweep.subdir) or name)
    composition.move_to(folder)

    overrides = [str(override) for override in composition.overrides if not is_sweep_key(override.key)]
    overrides += as_overrides(overrides={"run_dir": folder})
    if config.hydra.run.dir:
        overrides.append("hydra.run.dir=''")
    typed = [without_credentials(str(override)) for override in composition.overrides]
    return SweepJob(typed, overrides, composition.settings(), composition.hydra_node())


def _choices(text: str) -> list[str]:
    """An override once for each of its values."""
    override = Override.parse(text)
    key = override.prefix + override.key
    if override.key in ("dset", *TEXT_KEYS):
        if _is_one_text(override):
            return [text]
        return [f"{key}={value}" for value in override.value.split(",")]
    try:
        parsed = OverridesParser.create().parse_override(text)
        if not parsed.is_sweep_override():
            return [text]
        if is_hydra_key(override.key):
            raise UserError(f"Cannot sweep over {text}: Hydra's own keys hold for the whole sweep. Give one value.")
        return [f"{key}={value}" for value in parsed.sweep_string_iterator()]
    except HydraException as error:
        raise UserError(f"Cannot sweep over {text}: {first_line(error)}. List the values: KEY=A,B.") from error


def _is_one_text(override: Override) -> bool:
    is_quoted_or_list = text_value(override.value) != override.value
    return override.key in NEVER_SWEPT or is_quoted_or_list or os.path.exists(os.path.expanduser(override.value))
