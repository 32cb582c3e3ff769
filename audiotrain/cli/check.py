"""`check PATH`"""

import argparse
import json
import os

from audiotrain.utils import console
from audiotrain.utils.errors import UserError


def main(argv: list[str]) -> None:
    parser = data_parser("check", "Audit a corpus as training would. Exits 0 if any clip is usable.")
    parser.add_argument("--json", action="store_true", help="print every clip and problem as JSON")
    parser.add_argument("--all", action="store_true", help="list every problem, and not the first of each kind")
    args = parse_data_arguments(parser, argv)

    from audiotrain.commands.check import audit

    result = audit(args.path, overrides=args.overrides, layout=args.layout, config_dir=args.config_dir)
    if args.json:
        console.write(json.dumps(result.as_json()) + "\n")
    else:
        console.info_lines(result.describe(problems_of_each_kind=None) if args.all else str(result))
    if result.awaits_labels:
        dropped = {problem.reason for problem in result.problems if problem.dropped}
        cause = "are too long to train on whole" if dropped == {"too long"} else "have no transcripts"
        console.warn(
            f"these recordings {cause}, so training will cut and transcribe them first. To check their words and "
            "sounds now, run `python -m audiotrain label PATH OUT`, and then check OUT."
        )
    elif not result.clips:
        raise UserError(result.refusal)
    if result.refusal:
        console.warn(f"training would stop here. {result.refusal}")


def data_parser(command: str, description: str, out: str | None = None) -> argparse.ArgumentParser:
    """The arguments of a command that reads a corpus. `out` is the help for its OUT, if it has one."""
    parser = argparse.ArgumentParser(prog=f"python -m audiotrain {command}", description=description)
    parser.add_argument("path", metavar="PATH", help="anything that dset= takes")
    if out:
        parser.add_argument("out", metavar="OUT", help=out)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as in training: datasource.min_duration=1")
    parser.add_argument(
        "--layout", help="such as folder, table, shards, kaldi or a plug-in; by default it is recognised"
    )
    parser.add_argument("--config-dir", metavar="FOLDER", help="also look for configs here")
    return parser


def parse_data_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    args = parser.parse_intermixed_args(argv)
    unquoted = " ".join([args.path, *args.overrides])
    if args.overrides and os.path.exists(unquoted):
        raise UserError(f'Put quotes round a path with spaces: "{unquoted}".')
    args.path = args.path.removeprefix("dset=")
    return args
