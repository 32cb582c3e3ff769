"""`check PATH`: what is in a corpus, and what is wrong with it."""

import argparse
import json

from audiotrain import console
from audiotrain.errors import UserError

SHOWN_OF_EACH = 20


def data_parser(command: str, description: str, *more: tuple[str, str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m audiotrain {command}", description=description)
    parser.add_argument("path", metavar="PATH", help="anything that dset= takes")
    for name, explanation in more:
        parser.add_argument(name, metavar=name.upper(), help=explanation)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as in training: datasource.min_duration=1")
    parser.add_argument("--layout", help="audiocraft, kaldi, lhotse, commonvoice, table, vctk or folder")
    parser.add_argument("--config-dir", metavar="FOLDER", help="also look for configs here")
    return parser


def main(argv: list[str]) -> None:
    parser = data_parser("check", "Audit a corpus as training would. Exits 0 if any clip is usable.")
    parser.add_argument("--json", action="store_true", help="print every clip and problem as JSON")
    parser.add_argument("--all", action="store_true", help=f"list every problem, not {SHOWN_OF_EACH} of each kind")
    args = parser.parse_intermixed_args(argv)

    from audiotrain.corpus import summary
    from audiotrain.jobs.sources import config_of, corpus_of, limits_of

    config = config_of(args)
    corpus = corpus_of(config)
    if args.json:
        print(json.dumps(summary.as_json(corpus)))
    else:
        problems = summary.problem_lines(corpus.problems, None if args.all else SHOWN_OF_EACH)
        print("\n".join([*summary.overview(corpus), "", *(problems or ["No problems found."])]), flush=True)
    if refusal := summary.refusal(corpus, limits_of(config)):
        if not corpus.clips:
            raise UserError(refusal)
        console.note(f"training would stop here. {refusal}")
