"""`generate MODEL`: make audio."""

import argparse
import secrets
from pathlib import Path

import audiotrain
from audiotrain.errors import UserError

TEXTS_AT_ONCE = 8


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m audiotrain generate", description="Make audio. Options left out take the run's values."
    )
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint or an export")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", default="", help="a prompt for music, or the words to speak")
    source.add_argument("--text-file", metavar="LINES", help="a file with one prompt on each line")
    parser.add_argument("--out", required=True, help="a .wav, .flac, .ogg or .mp3 file; with --text-file, a folder")
    parser.add_argument("--label", action="append", default=[], metavar="NAME=VALUE", help="such as artist=NAME")
    parser.add_argument(
        "--duration", type=float, metavar="SECONDS", help="music: by default a training segment; speech: a cap"
    )
    parser.add_argument("--speaker", metavar="NAME", help="speech: whose voice")
    parser.add_argument("--speed", type=float, help="speech: 1 is the speaker's own pace")
    parser.add_argument("--prompt-audio", metavar="FILE", help="speech: carry on in this recording's voice")
    parser.add_argument("--prompt-text", metavar="TEXT", help="speech: what that recording says")
    parser.add_argument("--seed", type=int, help="by default a new one, which is printed")
    parser.add_argument("--temperature", type=float, help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int, help="sample among this many tokens; 0 for all")
    parser.add_argument("--top-p", type=float, help="sample among tokens with this much probability; 0 for all")
    parser.add_argument("--guidance", type=float, help="how hard to follow the prompt; 1 for no guidance")
    parser.add_argument("--weights", choices=["ema", "raw"], help="by default the average, if the run kept one")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    args = parser.parse_args(argv)

    from audiotrain import audio
    from audiotrain.inference.speech import Voice

    out = Path(args.out).expanduser()
    if args.text_file:
        texts = _lines(args.text_file)
        paths = [out / f"{number:04d}.wav" for number in range(len(texts))]
        if out.is_file() or out.suffix.lower() in audio.WRITABLE:
            raise UserError(f"With --text-file, --out is a folder for {len(texts)} files, and {out} names a file.")
    else:
        texts, paths = [args.text], [out]
        audio.output_format(out)
    for label in args.label:
        if "=" not in label:
            raise UserError(f"--label {label} is not of the form NAME=VALUE, such as --label artist={label}.")
    options = {name: getattr(args, name) for name in ("duration", "temperature", "top_k", "top_p", "guidance")}
    options["labels"] = dict(label.split("=", 1) for label in args.label)
    seed = secrets.randbelow(1_000_000) if args.seed is None else args.seed

    model = audiotrain.load(args.model, device=args.device, weights=args.weights)
    if args.speaker is not None:
        options["labels"]["speaker"] = args.speaker
    for name in ("speed", "prompt_audio", "prompt_text"):
        if getattr(args, name) is not None:
            if not isinstance(model, Voice):
                raise UserError(f"--{name.replace('_', '-')} is for speech models, and {args.model} makes music.")
            options[name] = getattr(args, name)
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        clips = model.generate(texts[start : start + TEXTS_AT_ONCE], seed=seed + start, **options)
        for path, samples in zip(paths[start:], clips, strict=False):
            audio.write(path, samples, model.sample_rate)
            print(f"Wrote {path} ({len(samples) / model.sample_rate:.1f} s, seed {seed})")


def _lines(path: str) -> list[str]:
    from audiotrain import console
    from audiotrain.corpus.textfiles import read_text

    def guessed(how: str) -> None:
        console.note(f"{path} is {how}. If that is wrong, save it as UTF-8.")

    text = read_text(str(Path(path).expanduser()), None, guessed)
    if lines := [line.strip() for line in text.split("\n") if line.strip()]:
        return lines
    raise UserError(f"{path} has no text. Put one prompt on each line.")
