"""`evaluate MODEL [KEY=VALUE ...]`"""

import json

from audiotrain.cli.options import model_parser
from audiotrain.cli.starting import importing_torch
from audiotrain.utils import console


def main(argv: list[str]) -> None:
    parser = model_parser("evaluate", "Score a model, beside real audio and its codec round trip.", runs_it=True)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="how to read --dset: datasource.layout=table")
    parser.add_argument("--dset", metavar="PATH", help="held-out audio; by default the run's own")
    parser.add_argument("--text-file", metavar="LINES", help="speech: say each line, in place of the held-out texts")
    parser.add_argument("--asr", help="speech: a Whisper, by hub name or folder; by default whisper-base")
    parser.add_argument("--scorer", help="music: a CLAP, another audio encoder, or none; by default a CLAP for music")
    parser.add_argument(
        "--metric", dest="metrics", action="append", metavar="KIND", help="a plug-in to use; by default all installed"
    )
    parser.add_argument("--limit", type=int, default=200, metavar="CLIPS", help="the most to use; 0 for all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print JSON; for speech, with what was heard in every clip")
    options = vars(parser.parse_intermixed_args(argv))
    as_json = options.pop("json")

    with importing_torch():
        from audiotrain.commands.evaluate import evaluate

    results = evaluate(**options)
    console.info_lines(json.dumps(results) if as_json else str(results))
