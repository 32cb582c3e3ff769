"""The entry point. Commands import what they need only after their arguments parse, so `--help` is quick."""

import importlib
import os
import sys

from audiotrain.utils import console
from audiotrain.utils.errors import UserError, suggest

COMMANDS = (
    "train",
    "check",
    "doctor",
    "label",
    "prepare",
    "generate",
    "evaluate",
    "compare",
    "export",
    "report",
    "serve",
    "cache",
)
# Exit codes, as shells report them.
MISTAKE = 2
BY_SIGNAL = 128  # Plus the signal's number.
INTERRUPTED = 130
PIPE_CLOSED = 141


def main(argv: list[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    if argv is None:
        argv = sys.argv[1:]
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names need not be valid text.
    try:
        command, arguments = _split_command(argv or ["--help"])
        return importlib.import_module(f"audiotrain.cli.{command}").main(arguments) or 0
    except UserError as error:
        console.print_error(error)
        _drop_unwritten_output()
        return MISTAKE
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except SystemExit as stop:
        if isinstance(stop.code, int) and stop.code > BY_SIGNAL:  # Training has saved, and said so.
            return stop.code
        raise
    except BrokenPipeError:  # As after `| head`.
        _drop_unwritten_output()
        return PIPE_CLOSED


def _drop_unwritten_output() -> None:
    """Python would fail to write it again as it exits, and would then change the exit code."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _split_command(argv: list[str]) -> tuple[str, list[str]]:
    """Training needs no command word."""
    first = argv[0]
    if first in COMMANDS:
        return first, argv[1:]
    if first.isalpha():
        raise UserError(f"There is no command {first}.{suggest(first, COMMANDS)} Commands: {', '.join(COMMANDS)}.")
    return "train", argv
