"""`compare RUN ...`"""

import argparse
import json

from audiotrain.utils import console


def main(argv: list[str]) -> None:
    description = (
        "Print the settings in which runs differ, beside their metrics. Runs that differ only in seed are also "
        "averaged, with a 95% confidence interval."
    )
    parser = argparse.ArgumentParser(prog="python -m audiotrain compare", description=description)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run folder, or a folder of runs such as a sweep's")
    parser.add_argument(
        "--checkpoint", metavar="best|last|STEP", help="the metrics as of this checkpoint; by default the latest logged"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_intermixed_args(argv)

    from audiotrain.commands.compare import compare

    comparison = compare(args.runs, checkpoint=args.checkpoint)
    console.info_lines(json.dumps(comparison.to_dict()) if args.json else str(comparison))
