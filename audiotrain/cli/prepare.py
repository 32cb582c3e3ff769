"""`prepare PATH OUT`"""

from audiotrain.cli.check import data_parser, parse_data_arguments
from audiotrain.utils import console


def main(argv: list[str]) -> None:
    description = "Audit a corpus and write OUT/{train,valid}/data.jsonl. Training does not need this step."
    args = parse_data_arguments(data_parser("prepare", description, out="a new or empty folder"), argv)

    from audiotrain.commands.check import prepare
    from audiotrain.corpus.summary import size

    manifests = prepare(args.path, args.out, args.overrides, layout=args.layout, config_dir=args.config_dir)
    for manifest, clips in manifests.items():
        console.info(f"Wrote {manifest}: {size(clips)}")
    if not all(manifests.values()):
        console.warn("no recording can be spared for validation, which AudioCraft needs. Add datasource.valid=PATH.")
    console.print_next_command("solver=musicgen", f"dset={args.out}")
