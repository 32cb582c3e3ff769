"""The entry point. Commands import what they need only after their arguments parse, so `--help` is quick."""

import importlib
import os
import sys

from audiotrain.errors import UserError, suggest

COMMANDS = ("train", "check", "prepare", "generate", "evaluate", "export", "report", "cache")


def main(argv: list[str] | None = None) -> int:
    arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names need not be valid text.
    try:
        command = "train"
        if arguments[0] in COMMANDS:
            command, *arguments = arguments
        elif arguments[0].isalpha():
            word = arguments[0]
            raise UserError(f"There is no command {word}.{suggest(word, COMMANDS)} Commands: {', '.join(COMMANDS)}.")
        return importlib.import_module(f"audiotrain.cli.{command}").main(arguments) or 0
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
