"""`export MODEL OUT`: write a folder that loads without the run."""

import argparse

from audiotrain.cli.options import model_parser
from audiotrain.cli.starting import importing_torch, sigterm_as_ctrl_c
from audiotrain.utils import console
from audiotrain.utils.errors import as_argument


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    with importing_torch():
        from audiotrain.commands.export import export

    with sigterm_as_ctrl_c():
        exported = export(
            args.model,
            args.out,
            format=args.format,
            adapter=args.adapter,
            checkpoint=args.checkpoint,
            weights=args.weights,
            base=args.base,
            plugins=args.plugins,
        )

    of_step = "" if exported.step is None else f" of step {exported.step:,}"
    console.info(f"Wrote {args.out} with the {exported.weights} weights{of_step}.")
    if exported.base:
        console.info(f"The adapter loads its base from {exported.base}, or from where --base says.")
    plugins = [word for name in args.plugins for word in ("--plugin", as_argument(name))]
    console.print_next_command("generate", as_argument(args.out), *plugins, "--text", "TEXT", "--out", "a.wav")


def _parser() -> argparse.ArgumentParser:
    parser = model_parser("export", "Write a model, with its codec, text encoder and model card, to a folder.")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--format", choices=["audiotrain", "transformers", "audiocraft"], default="audiotrain")
    parser.add_argument(
        "--adapter", action="store_true", help="write a LoRA as a small file, and do not merge it into its base"
    )
    return parser
