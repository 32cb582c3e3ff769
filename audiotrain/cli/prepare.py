"""`prepare PATH OUT`"""

from audiotrain import console
from audiotrain.cli.check import data_parser, parse_data_arguments


def main(argv: list[str]) -> None:
    description = "Audit a corpus and write OUT/{train,valid}/data.jsonl. Training does not need this step."
    args = parse_data_arguments(data_parser("prepare", description, out="a new or empty folder"), argv)

    from audiotrain.corpus.summary import size
    from audiotrain.jobs.check import prepare

    manifests = prepare(args.path, args.out, args.overrides, layout=args.layout, config_dir=args.config_dir)
    for manifest, clips in manifests.items():
        console.say(f"Wrote {manifest}: {size(clips)}")
    if not all(manifests.values()):
        console.note("no recording can be spared for validation, which AudioCraft needs. Add datasource.valid=PATH.")
    console.say_next("solver=musicgen", f"dset={args.out}")
