"""`export MODEL OUT`: write a folder that loads offline, anywhere."""

import argparse
import shlex
from pathlib import Path

import audiotrain


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m audiotrain export", description="Write a model, with its codec and text encoder, to a folder."
    )
    parser.add_argument("model", metavar="MODEL", help="a run folder or a checkpoint")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--format", choices=["audiotrain"], default="audiotrain")
    parser.add_argument("--weights", choices=["ema", "raw"], help="by default the average, if the run kept one")
    args = parser.parse_args(argv)

    from audiotrain.inference.storage import export

    model = audiotrain.load(args.model, device="cpu", weights=args.weights)
    export(model, Path(args.out).expanduser())
    print(f"Wrote {args.out} with the {model.origin['weights']} weights of step {model.origin['step']:,}.")
    print(f"Next: python -m audiotrain generate {shlex.quote(args.out)} --text TEXT --out a.wav")
