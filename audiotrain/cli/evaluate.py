"""`evaluate MODEL`: can people understand it, and is the codec or the model the limit?"""

import argparse
import json
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING

import audiotrain
from audiotrain import console
from audiotrain.errors import UserError

if TYPE_CHECKING:
    from audiotrain.corpus.clip import Clip

ROWS = {"real": "real audio", "codec": "codec round trip", "model": "model"}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m audiotrain evaluate",
        description="Word and character error rates by Whisper: of real audio, its codec round trip, and the model.",
    )
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint or an export of a speech model")
    parser.add_argument(
        "--dset", metavar="PATH", help="its test split, or all of it; by default the run's held-out clips"
    )
    parser.add_argument("--asr", default="openai/whisper-base", help="a Whisper, by hub name or folder")
    parser.add_argument("--limit", type=int, default=200, metavar="CLIPS", help="the most to use; 0 for all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weights", choices=["ema", "raw"], help="by default the average, if the run kept one")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    parser.add_argument("--json", action="store_true", help="print JSON, with what was heard in every clip")
    args = parser.parse_args(argv)

    from audiotrain.inference.speech import Voice
    from audiotrain.metrics.intelligibility import WHISPER_SECONDS, Listener, evaluate

    model = audiotrain.load(args.model, device=args.device, weights=args.weights)
    if not isinstance(model, Voice):
        raise UserError(
            f"{args.model} makes music, and evaluate scores speech. Its validation loss is in metrics.jsonl."
        )
    held, which = _held_out(args.model, args.dset)
    clips = [clip for clip in held if clip.duration <= WHISPER_SECONDS and any(map(str.isalnum, clip.text))]
    if len(clips) < len(held):
        console.note(
            f"clips without words, or over Whisper's {WHISPER_SECONDS} s, are left out: {len(held) - len(clips)}."
        )
    if not clips:
        raise UserError("There is no held-out clip with a transcript. Give some with --dset PATH.")
    if 0 < args.limit < len(clips):
        clips = [clips[n * len(clips) // args.limit] for n in range(args.limit)]
    results = evaluate(model, clips, Listener(args.asr, model.speaking.language, model.device), args.seed)
    if args.json:
        print(json.dumps({"asr": args.asr, "clips": len(clips), "split": which, **model.origin, **results}))
        return
    print(f"{len(clips)} of {len(held):,} {which} clips, heard by {args.asr}\n{'':18}{'WER':>8}{'CER':>8}")
    for name, title in ROWS.items():
        print(f"{title:18}{results[name]['wer']:8.1%}{results[name]['cer']:8.1%}")


def _held_out(model: str, dset: str | None) -> tuple[list["Clip"], str]:
    from audiotrain.cli.compose import compose_config
    from audiotrain.cli.sources import corpus_of
    from audiotrain.inference.storage import find_checkpoint

    path = Path(model).expanduser()
    if dset:
        corpus = corpus_of(compose_config(["solver=tts", f"dset={dset}", "datasource.max_duration=30"]))
    elif (path / "config.json").exists():
        raise UserError(f"{model} is an export, which does not know its data. Give some with --dset PATH.")
    else:
        stored = find_checkpoint(path)[1]["audiotrain"]
        try:
            with chdir(stored["folder"] if Path(stored["folder"]).is_dir() else "."):
                corpus = corpus_of(stored["config"])
        except UserError as error:
            raise UserError(f"The run's data cannot be read, so give some with --dset PATH. {error}") from error
    if dropped := sum(problem.dropped for problem in corpus.problems):
        console.note(f"unusable clips are left out: {dropped:,}. `check` lists them.")
    if corpus.part("test"):
        return corpus.part("test"), "test"
    return (corpus.clips, "given") if dset else (corpus.part("valid"), "validation")
