"""`export MODEL OUT`: write a folder that loads without the run."""

import shlex
from pathlib import Path

from audiotrain.cli.options import model_parser
from audiotrain.errors import UserError
from audiotrain.garbage_collection import importing_libraries


def main(argv: list[str]) -> None:
    parser = model_parser("export", "Write a model, with its codec, text encoder and model card, to a folder.")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--format", choices=["audiotrain", "transformers"], default="audiotrain")
    parser.add_argument(
        "--adapter", action="store_true", help="write a LoRA alone, as a small file, and do not merge it"
    )
    args = parser.parse_args(argv)
    if args.adapter and args.format != "audiotrain":
        raise UserError("An adapter alone has only audiotrain's format. Leave out --adapter to merge it.")

    with importing_libraries():
        from audiotrain.formats.exporting import export
        from audiotrain.jobs.loading import open_model
        from audiotrain.metrics.records import scores_of

    model = open_model(args.model, args.weights, args.base)
    model.origin["metrics"] = model.origin.get("metrics", {}) | scores_of(model)
    export(model, Path(args.out).expanduser(), "adapter" if args.adapter else args.format)
    step = f" of step {model.origin['step']:,}" if "step" in model.origin else ""
    print(f"Wrote {args.out} with the {model.origin['weights']} weights{step}.")
    if args.adapter and model.adapter:
        print(f"It loads its base from {model.adapter['source']}, or from where --base says.")
    print(f"Next: python -m audiotrain generate {shlex.quote(args.out)} --text TEXT --out a.wav")
