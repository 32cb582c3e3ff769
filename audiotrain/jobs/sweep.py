"""`--multirun`: one job for each combination of values, each in a process and a folder of its own."""

import itertools
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from audiotrain import console
from audiotrain.config.compose import compose_config, to_yaml
from audiotrain.config.hydra_keys import slug
from audiotrain.config.overrides import TEXT_KEYS, text_value
from audiotrain.errors import UserError, first_line


def run_sweep(overrides: Sequence[str], config_dir: str | None, show_only: bool) -> int:
    choices = [_choices(override) for override in overrides]
    jobs = {}
    for job in itertools.product(*choices):  # All are checked before any starts.
        config = compose_config(job, config_dir)
        # Named by its values and not by a count, so that the same sweep resumes, and a wider one reuses it.
        name = "_".join(slug(value) for value, among in zip(job, choices, strict=True) if len(among) > 1)
        config["run_dir"] = folder = os.path.join(config["run_dir"], name)
        if folder in jobs:
            raise UserError(f"Two jobs of this sweep would share {folder}. Give each value once.")
        jobs[folder] = job
        if show_only:
            print("---\n" + to_yaml(config), end="")
    if show_only:
        return 0
    worst = 0
    for number, (folder, job) in enumerate(jobs.items(), 1):
        console.say(f"\nJob {number} of {len(jobs)}: {shlex.join(job)}")
        command = [sys.executable, "-m", "audiotrain", *(["--config-dir", config_dir] if config_dir else [])]
        with subprocess.Popen([*command, *job, f"run_dir={folder}"]) as process:
            try:
                code = process.wait()
            except KeyboardInterrupt:  # The job had it too, and is saving.
                return process.wait()
        if code < 0 or code > 128:
            return code if code > 0 else 128 - code
        worst = max(worst, code)
    return worst


def _choices(override: str) -> list[str]:
    key, _, value = override.partition("=")
    if key.lstrip("+") in ("dset", *TEXT_KEYS):
        whole = key.lstrip("+") in ("run_dir", "cache.path", "generate.prompts") or text_value(value) != value
        whole = whole or os.path.exists(os.path.expanduser(value))
        return [override] if whole else [f"{key}={part}" for part in value.split(",")]
    try:
        parsed = OverridesParser.create().parse_override(override)
        return [f"{key}={one}" for one in parsed.sweep_string_iterator()] if parsed.is_sweep_override() else [override]
    except HydraException as error:
        raise UserError(f"Cannot sweep over {override}: {first_line(error)}. List the values: KEY=A,B.") from error
