"""From an error to a finding that says whose it is, and what to do."""

import re
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

from audiotrain.commands.doctor.findings import Finding
from audiotrain.training.footprint import SAVING_MEMORY
from audiotrain.training.ranks import RANK_DIED
from audiotrain.utils import registry
from audiotrain.utils.devices import is_out_of_memory
from audiotrain.utils.errors import UserError, first_line

END_OF_A_SENTENCE = re.compile(r"(?<=\.)\s(?![^(]*\))")  # Outside any brackets.
LIBRARY_FOLDERS = ("stdlib", "purelib", "platlib")


def failure(name: str, error: Exception, fix: str) -> Finding:
    """`fix` is for an error that has none of its own, and does not come from the user's code."""
    if isinstance(error, UserError):  # Each of these ends in its fix.
        cause, *advice = END_OF_A_SENTENCE.split(str(error), maxsplit=1)
        return Finding(name, "failed", cause, "".join(advice) or "Mend that, and run doctor again.")

    places = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_the_users(frame)]
    if is_out_of_memory(error):
        fix = SAVING_MEMORY
    elif str(error) == RANK_DIED:
        fix = "Mend the error that it has printed above, or try trainer.devices=1."
    elif places:
        frame, line = places[-1]
        fix = f"Mend {frame.f_code.co_qualname}, at line {line} of {frame.f_code.co_filename}."
    cause = f"{type(error).__name__}: {first_line(error)}"
    return Finding(name, "failed", cause, fix, "".join(traceback.format_exception(error)))


def _is_the_users(frame: FrameType) -> bool:
    """Whether it is a plug-in's code, or code that is not installed at all."""
    package = _package_of(frame.f_globals.get("__name__", ""))
    plug_ins = {_package_of(cls.__module__) for classes in registry.REGISTERED.values() for cls in classes.values()}
    if package in plug_ins | {"audiotrain"}:
        return package != "audiotrain"
    path = Path(frame.f_code.co_filename)
    return path.is_file() and not any(path.is_relative_to(sysconfig.get_path(name)) for name in LIBRARY_FOLDERS)


def _package_of(module: str) -> str:
    return module.partition(".")[0]
