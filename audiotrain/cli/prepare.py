"""`prepare PATH OUT`: write split manifests that AudioCraft also reads."""

import shlex
from pathlib import Path

from audiotrain.cli.check import data_parser
from audiotrain.errors import UserError


def main(argv: list[str]) -> None:
    description = "Audit a corpus and write OUT/{train,valid}/data.jsonl. Training does not need this step."
    args = data_parser("prepare", description, ("out", "a new or empty folder")).parse_intermixed_args(argv)

    from audiotrain.corpus import summary
    from audiotrain.corpus.manifests import write_manifests
    from audiotrain.jobs.sources import config_of, corpus_of, limits_of

    config, out = config_of(args), Path(args.out).expanduser().absolute()
    if out.resolve().is_relative_to(Path(args.path).expanduser().resolve()):
        raise UserError(f"{out} lies inside {args.path}, and source data is never written to. Choose another folder.")
    corpus = corpus_of(config)
    for line in summary.problem_lines(corpus.problems, 5):
        print(line)
    if refusal := summary.refusal(corpus, limits_of(config)):
        raise UserError(refusal)
    for manifest, clips in write_manifests(corpus, out).items():
        print(f"Wrote {manifest}: {summary.size(clips)}")
    print(f"Next: python -m audiotrain solver=musicgen {shlex.quote(f'dset={args.out}')}")
