"""Arguments that every command which takes a MODEL has."""

import argparse


def model_parser(command: str, description: str, runs_it: bool = False) -> argparse.ArgumentParser:
    """A parser for MODEL and the choice of its weights. A command that `runs_it` also takes a device and precision."""
    parser = argparse.ArgumentParser(prog=f"python -m audiotrain {command}", description=description)
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a checkpoint, an export, a MusicGen or a Parler-TTS"
    )
    add_loading_arguments(parser, runs_it)
    return parser


def add_loading_arguments(parser: argparse.ArgumentParser, runs_it: bool) -> None:
    parser.add_argument(
        "--checkpoint",
        metavar="best|last|STEP",
        help="of a run folder: by default the best, which has the lowest validation loss",
    )
    parser.add_argument("--weights", choices=["ema", "raw"], help="by default the average, if the run kept one")
    parser.add_argument("--base", metavar="MODEL", help="for a LoRA whose base model has moved: where it is now")
    add_plugin_argument(parser)
    if runs_it:
        parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
        parser.add_argument(
            "--precision",
            choices=["float32", "bfloat16", "int8"],
            default="float32",
            help="of the weights: bfloat16 is faster on a GPU, and int8 on a CPU",
        )


def add_plugin_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        dest="plugins",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module with the model's custom classes, such as mylab for mylab.py; may be repeated",
    )
