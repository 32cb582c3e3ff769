"""`--multirun`: one job for each combination of values, each in a process and a folder of its own.

With a process each, a job that fails leaves nothing behind for the next, on the GPU or elsewhere.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from audiotrain.config.sweeps import Sweep, plan_sweep
from audiotrain.utils import console, files
from audiotrain.utils.destinations import check_run_folder
from audiotrain.utils.errors import shell_command
from audiotrain.utils.importing import importing_libraries

# The exit code for a signal is its number plus this, as in a shell.
SIGNALLED = 128
# Their jobs are children of this process, and so get the terminal's signals too.
LOCAL_LAUNCHERS = ("JoblibLauncher", "LocalLauncher")


@dataclass(frozen=True)
class JobRunner:
    """Called with a job's number, it runs that job and returns its exit code. A launcher pickles it for its workers."""

    commands: list[list[str]]
    titles: list[str]
    stop_file: Path  # Once a signal has stopped one job, this holds the exit code, and no other job starts.

    def __call__(self, number: int) -> int:
        if self.stop_file.exists():
            return int(self.stop_file.read_text() or SIGNALLED + signal.SIGINT)
        console.info()
        console.info(f"Job {number + 1} of {len(self.commands)}: {self.titles[number]}")
        code = _run(self.commands[number])
        if code > SIGNALLED:
            files.write_text(self.stop_file, str(code))
        return code


def run_sweep(overrides: Sequence[str], config_dir: str | None = None, config_name: str | None = None) -> int:
    """Check every job, run them with Hydra's launcher, and print a comparison. Returns the worst exit code."""
    sweep = plan_sweep(overrides, config_dir, config_name)
    command = [sys.executable, "-m", "audiotrain", "train"]
    if config_dir:
        command.append(f"--config-dir={config_dir}")
    if config_name:
        command.append(f"--config-name={config_name}")
    folder = Path(sweep.folder).expanduser().absolute()
    for job in sweep.jobs:
        check_run_folder(Path(job.folder).expanduser())
    files.make_folder(folder)
    runner = JobRunner(
        commands=[command + job.overrides for job in sweep.jobs],
        titles=[shell_command(job.typed) for job in sweep.jobs],
        stop_file=folder / f".stopped-{os.getpid()}",
    )
    files.delete(runner.stop_file)
    try:
        codes = _launch(sweep, runner)
    finally:
        files.delete(runner.stop_file)
    if max(codes) > SIGNALLED:
        console.info()
        console.info("A signal stopped the sweep. The same command continues it.")
    else:
        _report(sweep, codes)
    return max(codes)


def _launch(sweep: Sweep, runner: JobRunner) -> list[int]:
    count = len(sweep.jobs)
    if sweep.launcher_name == "BasicLauncher":
        return [runner(number) for number in range(count)]
    console.info(f"Launching {console.count(count, 'job')} in {sweep.folder}")
    if "submitit_folder" in sweep.launcher:
        console.info(f"What they print goes to {sweep.launcher['submitit_folder']}")
    # On Ctrl-C a launcher would kill its workers while their jobs are still saving.
    waiting = _on_interrupt(signal.SIG_IGN) if sweep.launcher_name in LOCAL_LAUNCHERS else nullcontext()
    with waiting:
        return sweep.launch(runner)


def _run(command: list[str]) -> int:
    # A launcher's worker ignores Ctrl-C, and the job would inherit that.
    with _on_interrupt(signal.default_int_handler), subprocess.Popen(command) as process:
        try:
            code = process.wait()
        except KeyboardInterrupt:  # The job got the signal too, and is saving.
            process.wait()
            return SIGNALLED + signal.SIGINT
    return SIGNALLED - code if code < 0 else code


@contextmanager
def _on_interrupt(handler: Any) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _report(sweep: Sweep, codes: list[int]) -> None:
    finished = []
    for job, code in zip(sweep.jobs, codes, strict=True):
        if code == 0:
            finished.append(Path(job.folder).expanduser())
        else:
            console.warn(f"the job in {job.folder} failed with exit code {code}: {shell_command(job.typed)}")
    if not finished:
        return
    with importing_libraries():  # Only now, so that the sweep does not hold torch in memory while its jobs run.
        from audiotrain.commands.compare import compare

    console.info_lines(f"\n{compare(*finished)}")
