"""`report RUN`: one HTML page to send to a colleague."""

import argparse

from audiotrain.cli.starting import importing_torch
from audiotrain.utils import console


def main(argv: list[str]) -> None:
    description = "Write one self-contained page with a run's losses, samples, metrics, timing and data."
    parser = argparse.ArgumentParser(prog="python -m audiotrain report", description=description)
    parser.add_argument("run", metavar="RUN", help="a run folder, finished or not")
    parser.add_argument("--out", metavar="FILE", help="by default RUN/report.html")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE even if it is not an earlier report")
    parser.add_argument("--checkpoint", metavar="best|last|STEP", help="show the run as of this checkpoint")
    args = parser.parse_args(argv)

    with importing_torch():
        from audiotrain.report.page import report

    page = report(args.run, args.out, checkpoint=args.checkpoint, overwrite=args.overwrite)
    console.info(f"Wrote {page} ({page.stat().st_size / 1e6:.1f} MB)")
