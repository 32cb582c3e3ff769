"""`generate MODEL`: make audio."""

import argparse
import re
import secrets
from pathlib import Path
from typing import Any

import audiotrain
from audiotrain.cli.options import model_parser
from audiotrain.errors import UserError
from audiotrain.garbage_collection import importing_libraries


def _lufs(text: str) -> float | None:
    if text != "none" and not re.fullmatch(r"-[1-6]?\d(\.\d*)?", text):
        raise argparse.ArgumentTypeError("give a number of LUFS below 0, such as -16, or none")
    return None if text == "none" else float(text)


def main(argv: list[str]) -> None:
    parser = model_parser("generate", "Make audio. Options left out take the run's values.", runs_it=True)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", action="append", help="a prompt for music, or the words to speak")
    source.add_argument("--text-file", metavar="LINES", help="a file with one prompt on each line")
    parser.add_argument("--out", required=True, help="a .wav, .flac, .ogg or .mp3 file; with --text-file, a folder")
    parser.add_argument("--label", action="append", default=[], metavar="NAME=VALUE", help="such as artist=NAME")
    parser.add_argument(
        "--duration", type=float, metavar="SECONDS", help="music: by default a training segment; speech: a cap"
    )
    parser.add_argument("--speaker", metavar="NAME", help="speech: whose voice")
    parser.add_argument("--speed", type=float, help="speech: 1 is the speaker's own pace")
    parser.add_argument("--prompt-audio", metavar="FILE", help="carry on from this recording, or in its voice")
    parser.add_argument("--prompt-text", metavar="TEXT", help="speech: what that recording says")
    parser.add_argument("--seed", type=int, help="by default a new one, which is printed")
    parser.add_argument("--temperature", type=float, help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int, help="sample among this many tokens; 0 for all")
    parser.add_argument("--top-p", type=float, help="sample among tokens with this much probability; 0 for all")
    parser.add_argument("--guidance", type=float, help="how hard to follow the prompt; 1 for no guidance")
    parser.add_argument(
        "--loudness", type=_lufs, default=-16.0, metavar="LUFS", help="by default -16; none to leave it"
    )
    parser.add_argument(
        "--format", choices=["wav", "flac", "ogg", "mp3"], help="of --text-file's files; by default wav"
    )
    parser.add_argument("--batch-size", type=int, default=8, metavar="N", help="prompts to make at once")
    args = parser.parse_args(argv)

    with importing_libraries():
        from audiotrain import audio
        from audiotrain.audio.loudness import write_normalised
        from audiotrain.bundle.composer import Composer
        from audiotrain.bundle.voice import Voice

    out = Path(args.out).expanduser()
    if args.text_file:
        texts = _lines(args.text_file)
        paths = [out / f"{number:04d}.{args.format or 'wav'}" for number in range(len(texts))]
        if out.is_file() or out.suffix.lower() in audio.WRITABLE:
            raise UserError(f"With --text-file, --out is a folder for {len(texts)} files, and {out} names a file.")
    else:
        texts, paths = args.text or [""], [out]
        if len(texts) > 1:
            raise UserError("--text is given more than once. For several, put one on each line of a --text-file.")
        if audio.output_format(out).lower() != (args.format or out.suffix[1:].lower()):
            raise UserError(f"--format {args.format} and --out {out} disagree. For one file, its extension is enough.")
    prompt = Path(args.prompt_audio or "").expanduser()
    if prompt.is_file() and any(path.exists() and path.samefile(prompt) for path in paths):
        raise UserError(
            f"--out would replace the recording {prompt}, which the result leaves out. Choose another name."
        )
    if args.batch_size < 1:
        raise UserError(f"--batch-size must be 1 or more, not {args.batch_size}.")
    for label in args.label:
        if "=" not in label:
            raise UserError(f"--label {label} is not of the form NAME=VALUE, such as --label artist={label}.")
    options = {
        name: getattr(args, name) for name in ("duration", "temperature", "top_k", "top_p", "guidance", "prompt_audio")
    }
    options["labels"] = dict(label.split("=", 1) for label in args.label)
    seed = secrets.randbelow(1_000_000) if args.seed is None else args.seed

    model = audiotrain.load(
        args.model, device=args.device, weights=args.weights, precision=args.precision, base=args.base
    )
    if args.speaker is not None:
        options["labels"]["speaker"] = args.speaker
    for name in ("speed", "prompt_text"):
        if getattr(args, name) is not None:
            if not isinstance(model, Voice):
                raise UserError(f"--{name.replace('_', '-')} is for speech models, and {args.model} makes music.")
            options[name] = getattr(args, name)
    for start in range(0, len(texts), args.batch_size):
        some, options["seed"] = texts[start : start + args.batch_size], seed + start
        clips: list[Any]
        if isinstance(model, Composer):  # Tokens are small, and become sound a piece at a time.
            clips = [model.audio_blocks(tokens) for tokens in model.generate_tokens(some, **options)]
        else:
            clips = [[samples] for samples in model.generate(some, **options)]
        for path, blocks in zip(paths[start:], clips, strict=False):
            samples = write_normalised(path, blocks, model.sample_rate, args.loudness)
            print(f"Wrote {path} ({samples / model.sample_rate:.1f} s, seed {seed})")


def _lines(path: str) -> list[str]:
    from audiotrain import console
    from audiotrain.corpus.textfiles import read_text

    def guessed(how: str) -> None:
        console.note(f"{path} is {how}. If that is wrong, save it as UTF-8.")

    text = read_text(str(Path(path).expanduser()), None, guessed)
    if lines := [line.strip() for line in text.split("\n") if line.strip()]:
        return lines
    raise UserError(f"{path} has no text. Put one prompt on each line.")
