"""`generate MODEL`: make audio."""

import argparse
import re
from typing import TYPE_CHECKING, Any

from audiotrain.cli.options import model_parser
from audiotrain.cli.starting import importing_torch, sigterm_as_ctrl_c
from audiotrain.utils import console
from audiotrain.utils.errors import UserError

if TYPE_CHECKING:
    from audiotrain.commands.generate import GeneratedFile

LUFS = re.compile(r"-[1-6]?\d(\.\d*)?")  # Above -70, where BS.1770 hears silence.


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    text = _only_text(args.text)
    labels = _by_name("--label", args.label, "artist")
    if args.speaker is not None:
        labels["speaker"] = args.speaker
    conditions = _by_name("--condition", args.condition, "melody")
    is_streamed = args.document is not None or args.subtitles is not None or args.out == "-"
    if is_streamed and args.text_file:
        raise UserError("--text-file makes a folder of files. For one recording of a file's text, use --document.")
    with importing_torch():
        from audiotrain.commands.generate import generate_files
        from audiotrain.utils.cores import sharing_cores

    options: dict[str, Any] = {
        "format": args.format,
        "loudness": args.loudness,
        "batch_size": args.batch_size,
        "seed": args.seed,
        "overwrite": args.overwrite,
        "load_options": {
            "checkpoint": args.checkpoint,
            "device": args.device,
            "weights": args.weights,
            "precision": args.precision,
            "base": args.base,
            "plugins": args.plugins,
        },
        "labels": labels,
        "duration": args.duration,
        "speed": args.speed,
        "pitch": args.pitch,
        "lexicon": args.lexicon,
        "melody": args.melody,
        "conditions": conditions or None,
        "description": args.description,
        "prompt_audio": args.prompt_audio,
        "prompt_text": args.prompt_text,
        "temperature": args.temperature,
        "top_k": args.top_k,
        "top_p": args.top_p,
        "guidance": args.guidance,
    }
    with sharing_cores(), sigterm_as_ctrl_c():
        if is_streamed:
            _stream(args, text, options)
        else:
            generate_files(args.model, args.out, text=text, text_file=args.text_file, on_written=_print_file, **options)


def _stream(args: argparse.Namespace, text: str, options: dict[str, Any]) -> None:
    from audiotrain.commands.documents import stream_to

    written = stream_to(args.model, args.out, document=args.document, text=text, subtitles=args.subtitles, **options)
    if args.out == "-":
        console.warn(f"wrote {written.seconds:.1f} s to the pipe, with seed {written.seed}.")
    else:
        _print_file(written)


def _print_file(file: "GeneratedFile") -> None:
    console.info(f"Wrote {file.path} ({file.seconds:.1f} s, seed {file.seed})")


def _parser() -> argparse.ArgumentParser:
    parser = model_parser("generate", "Make audio. Options left out take the run's values.", runs_it=True)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", action="append", help="a prompt for music, or the words to speak")
    source.add_argument("--text-file", metavar="LINES", help="a file with one prompt on each line")
    source.add_argument("--document", metavar="FILE", help="speech: plain text or Markdown to read aloud; - for a pipe")
    parser.add_argument(
        "--out", required=True, help="a .wav, .flac, .ogg or .mp3 file; - for a pipe; with --text-file, a folder"
    )
    parser.add_argument("--subtitles", metavar="FILE", help="speech: also write each sentence's times, as .srt or .vtt")
    parser.add_argument("--overwrite", action="store_true", help="also replace files that audiotrain did not generate")
    parser.add_argument("--label", action="append", default=[], metavar="NAME=VALUE", help="such as artist=NAME")
    parser.add_argument(
        "--duration", type=float, metavar="SECONDS", help="music: by default the model's window; speech: a cap"
    )
    parser.add_argument("--melody", metavar="FILE", help="melody models: follow this recording's tune, for as long")
    parser.add_argument(
        "--condition",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a recording for a frame conditioner to follow, or the text for a text encoder that reads a column",
    )
    parser.add_argument("--description", metavar="TEXT", help="Parler-TTS: how the voice sounds")
    parser.add_argument("--speaker", metavar="NAME", help="speech: whose voice")
    parser.add_argument("--speed", type=float, help="speech: 1 is the speaker's own pace")
    parser.add_argument("--pitch", type=float, metavar="SEMITONES", help="tts/voice: higher, or lower below 0")
    parser.add_argument("--lexicon", metavar="FILE", help="speech: your own pronunciations, over the voice's")
    parser.add_argument("--prompt-audio", metavar="FILE", help="carry on from this recording, or in its voice")
    parser.add_argument("--prompt-text", metavar="TEXT", help="speech: what that recording says")
    parser.add_argument("--seed", type=int, help="by default a new one, which is printed")
    parser.add_argument("--temperature", type=float, help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int, help="sample among this many tokens; 0 for all")
    parser.add_argument("--top-p", type=float, help="sample among tokens with this much probability; 0 for all")
    parser.add_argument("--guidance", type=float, help="how hard to follow the prompt; 1 for no guidance")
    parser.add_argument(
        "--loudness", type=_parse_loudness, default=-16.0, metavar="LUFS", help="by default -16; none to leave it"
    )
    parser.add_argument(
        "--format", choices=["wav", "flac", "ogg", "mp3"], help="of --text-file's files, or of a pipe; by default wav"
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        default=8,
        metavar="N",
        help="prompts of music, or a document's sentences, to make at once",
    )
    return parser


def _parse_loudness(text: str) -> float | None:
    if text == "none":
        return None
    if not LUFS.fullmatch(text):
        raise argparse.ArgumentTypeError("give a number of LUFS below 0, such as -16, or none")
    return float(text)


def _only_text(texts: list[str] | None) -> str:
    """argparse would keep the last of several, and drop the rest without a word."""
    if not texts:
        return ""
    if len(texts) > 1:
        raise UserError("--text is given more than once. For several, put one on each line of a --text-file.")
    return texts[0]


def _by_name(flag: str, assignments: list[str], example: str) -> dict[str, str]:
    for assignment in assignments:
        if "=" not in assignment:
            raise UserError(
                f"{flag} {assignment} is not of the form NAME=VALUE, such as {flag} {example}={assignment}."
            )
    return dict(assignment.split("=", 1) for assignment in assignments)
