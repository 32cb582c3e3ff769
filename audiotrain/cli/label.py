"""`label PATH OUT`"""

import argparse

from audiotrain.cli.starting import importing_torch
from audiotrain.utils import console

SOLVERS = {"speech": "tts/voice", "music": "musicgen/mini"}


def main(argv: list[str]) -> None:
    options = vars(_parser().parse_args(argv))
    with importing_torch():
        from audiotrain.labelling.label import label

    labels = label(**options)
    console.print_next_command(f"solver={SOLVERS[labels.task]}", f"dset={options['out']}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m audiotrain label",
        description="Cut and transcribe speech, or caption music, into OUT/metadata.csv. The audio is left as it is. "
        "The same command again brings the table up to date, and keeps the rows that you have corrected.",
    )
    parser.add_argument("path", metavar="PATH", help="a recording, or a folder of them")
    parser.add_argument("out", metavar="OUT", help="a new folder, or one that this command has written to")
    parser.add_argument("--task", choices=list(SOLVERS), help="by default it is told from the audio")
    parser.add_argument("--language", metavar="CODE", help="speech: such as en or cs; by default it is detected")
    parser.add_argument(
        "--no-language-check",
        dest="language_check",
        action="store_false",
        help="speech: take all of it as the one language, even where Whisper hears another",
    )
    parser.add_argument("--asr", metavar="NAME", help="speech: a Whisper, by hub name or folder; by default its small")
    parser.add_argument("--script", metavar="FILE", help="speech: the text that was read, as plain text or Markdown")
    parser.add_argument("--clap", metavar="NAME", help="music: a CLAP for tags, by hub name or folder, or none")
    parser.add_argument("--track", type=int, metavar="N", help="which audio track, from 1, where a file has several")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    parser.add_argument("--cache", metavar="FOLDER", help="the cache's folder, if it is not the default one")
    return parser
