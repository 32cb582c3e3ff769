"""`evaluate MODEL`: is it any good, and is the codec or the model the limit?"""

import json

import audiotrain
from audiotrain import console
from audiotrain.cli.options import model_parser
from audiotrain.errors import UserError
from audiotrain.garbage_collection import importing_libraries

CLAP = "laion/larger_clap_music"


def main(argv: list[str]) -> None:
    parser = model_parser("evaluate", "Score a model, beside real audio and its codec round trip.", runs_it=True)
    parser.add_argument("--dset", metavar="PATH", help="held-out audio; by default the run's own")
    parser.add_argument("--asr", default="openai/whisper-base", help="speech: a Whisper, by hub name or folder")
    parser.add_argument("--scorer", help=f"music: a CLAP, another audio encoder, or none; by default {CLAP}")
    parser.add_argument("--limit", type=int, default=200, metavar="CLIPS", help="the most to use; 0 for all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print JSON; for speech, with what was heard in every clip")
    args = parser.parse_args(argv)

    with importing_libraries():
        from audiotrain.bundle.voice import Voice
        from audiotrain.jobs.held_out import data_of
        from audiotrain.metrics import intelligibility, music, records
        from audiotrain.metrics.embeddings import Scorer

    model = audiotrain.load(
        args.model, device=args.device, weights=args.weights, precision=args.precision, base=args.base
    )
    data = data_of(model, args.dset)
    if isinstance(model, Voice):
        listener = intelligibility.Listener(args.asr, model.speaking.language, model.device)
        results = intelligibility.evaluate(model, data.held_out, listener, args.limit, args.seed)
    else:
        scorer, missing = None, []
        try:
            scorer = None if args.scorer == "none" else Scorer(args.scorer or CLAP, model.device)
        except UserError as error:
            if args.scorer:
                raise
            missing.append(f"Distance and similarity need a scorer. {error}")
        results = music.evaluate(model, data.held_out, data.trained_on, data.tokens, scorer, args.limit, args.seed)
        results["not_measured"] += missing
    results |= {"split": data.split, "step": model.origin.get("step"), "weights": model.origin["weights"]}
    if args.json:
        print(json.dumps(results))
    else:
        step = f"Step {results['step']:,}, {results['weights']} weights: " if results["step"] else ""
        print(step + records.method(results))
        for title, *cells in records.table(results):
            print(f"{title:26}" + "".join(f"{cell:>18}" for cell in cells))
        for reason in results.get("not_measured", []):
            print(f"Not measured. {reason}")
    if (run := records.run_of(model)) and args.precision == "float32":
        try:
            records.keep(run, results, records.GIVEN if args.dset else records.OWN)
        except UserError as error:
            console.note(f"the result is not kept for `report`. {error}")
