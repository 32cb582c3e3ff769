"""The command line. Each command takes its parsed options, makes one call, and prints the result.

A command imports its implementation only after its options have parsed, so `--help` and typos never wait for torch.
"""

import dataclasses
import importlib.util
import json
import os
import re
import signal
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from audiotrain.commands import arguments as cli
from audiotrain.commands.arguments import Command
from audiotrain.serve.options import API_KEY_VARIABLE, ServerOptions
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, as_argument, listing, shell_command
from audiotrain.utils.importing import import_lightning, importing_libraries
from audiotrain.utils.registry import import_plugin

if TYPE_CHECKING:
    from audiotrain.commands.generate import GeneratedFile

# Exit codes, as shells report them.
USER_ERROR = 2
SIGNALLED = 128  # Plus the signal's number.
INTERRUPTED = 130
PIPE_CLOSED = 141

LOAD_OPTIONS = ("checkpoint", "device", "weights", "precision", "base", "decoder", "plugins")
SOLVER_FOR_LABELS = {"speech": "tts/voice", "music": "musicgen/mini"}


def main(arguments: list[str] | None = None) -> int:
    """Run one command, and return its exit code. The arguments default to those of the process."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names need not be valid text.
    try:
        command, args = cli.parse(sys.argv[1:] if arguments is None else arguments, COMMANDS)
        return COMMANDS[command].run(args) or 0
    except UserError as error:
        console.print_error(error)
        _drop_unwritten_output()
        return USER_ERROR
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except SystemExit as stop:
        if isinstance(stop.code, int) and stop.code > SIGNALLED:  # Training has saved a checkpoint, and said so.
            return stop.code
        raise
    except BrokenPipeError:  # As after `| head`.
        _drop_unwritten_output()
        return PIPE_CLOSED


def _drop_unwritten_output() -> None:
    """If standard output is broken, Python would fail to flush it on exit, which changes the exit code."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _importing_torch() -> Iterator[None]:
    """Speed up the block's imports, and then limit torch's threads to the cores that this process may use."""
    with importing_libraries():
        yield
        from audiotrain.utils.cores import limit_threads

    limit_threads()


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt, so that half-written output is removed before the process ends."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _pop(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names}


def _print_json(content: Any) -> None:
    console.write(json.dumps(content) + "\n")


def _overrides_with_plugins(args: Namespace) -> list[str]:
    """Import each --plugin now, so that the config can name what it registers, and record it in the config."""
    names = [import_plugin(name).__name__ for name in args.plugins]
    return [*args.overrides, f"plugins=[{','.join(names)}]"] if names else args.overrides


def _train(args: Namespace) -> int | None:
    args.overrides = _overrides_with_plugins(args)
    if args.shell_completion:
        from audiotrain.commands.inspection import shell_completion

        console.write(shell_completion(args.overrides, tuple(COMMANDS)))
    elif args.cfg or args.info:
        from audiotrain.commands.inspection import config_description

        console.write(config_description(args))
    elif args.multirun:
        from audiotrain.commands.sweep import run_sweep

        return run_sweep(args.overrides, args.config_dir, args.config_name)
    else:
        with importing_libraries():
            from audiotrain.config.compose import Composition

            composition = Composition(args.overrides, args.config_dir, args.config_name)
            composition.check()  # Reports a typo before torch loads.
            import_lightning()
            from audiotrain.training.build import plan_job
            from audiotrain.training.host import keep_freed_memory

        keep_freed_memory()
        plan_job(composition).train()
    return None


def _check(args: Namespace) -> None:
    from audiotrain.commands.check import audit

    result = audit(args.path, overrides=args.overrides, layout=args.layout, config_dir=args.config_dir)
    if args.json:
        _print_json(result.as_json())
    else:
        console.info_lines(result.describe(problems_of_each_kind=None) if args.all else str(result))
    if result.awaits_labels:
        dropped = {problem.reason for problem in result.problems if problem.dropped}
        cause = "are too long to train on whole" if dropped == {"too long"} else "have no transcripts"
        console.warn(
            f"these recordings {cause}, so training will cut and transcribe them first. To check their words and "
            "sounds now, run `python -m audiotrain label PATH OUT`, and then check OUT."
        )
    elif not result.clips:
        raise UserError(result.refusal)
    if result.refusal:
        console.warn(f"training would stop here. {result.refusal}")


def _prepare(args: Namespace) -> None:
    from audiotrain.commands.check import prepare
    from audiotrain.corpus.summary import size

    manifests = prepare(**vars(args))
    for manifest, clips in manifests.items():
        console.info(f"Wrote {manifest}: {size(clips)}")
    if not all(manifests.values()):
        console.warn("no recording can be spared for validation, which AudioCraft needs. Add datasource.valid=PATH.")
    console.print_next_command("solver=musicgen", f"dset={args.out}")


def _doctor(args: Namespace) -> None:
    with _importing_torch():
        from audiotrain.commands.doctor.examination import doctor
        from audiotrain.training.host import keep_freed_memory

    keep_freed_memory()  # As training does. Otherwise the steps would be timed too slow.
    with _sigterm_as_ctrl_c():
        diagnosis = doctor(
            overrides=_overrides_with_plugins(args),
            config_dir=args.config_dir,
            config_name=args.config_name,
            on_finding=None if args.json else lambda finding: console.info_lines(str(finding)),
        )
    if args.json:
        _print_json(diagnosis.as_json())
    elif diagnosis.estimate:
        console.info_lines(f"\n{diagnosis.estimate}")
    if not diagnosis.ok:
        failed = dict.fromkeys(finding.name for finding in diagnosis.failures)
        raise UserError(f"The job is not ready. What failed: {listing(failed)}.")


def _label(args: Namespace) -> None:
    with _importing_torch():
        from audiotrain.labelling.label import label

    labels = label(**vars(args))
    console.print_next_command(f"solver={SOLVER_FOR_LABELS[labels.task]}", f"dset={args.out}")


def _generate(args: Namespace) -> None:
    options = dict(vars(args))
    texts = options.pop("text") or [""]
    if len(texts) > 1:  # argparse would silently keep only the last.
        raise UserError("--text is given more than once. For several, put one on each line of a --text-file.")
    if re.search(r"\.\w+$", texts[0]) and os.path.isfile(os.path.expanduser(texts[0])):
        console.warn(f"--text takes the words themselves. To read the file {texts[0]} aloud, use --document.")
    streaming = _pop(options, ["document", "subtitles", "title", "author", "cover"])
    is_streamed = any(value is not None for value in streaming.values()) or args.out == "-"
    if options.pop("text_file") and is_streamed:
        raise UserError("--text-file makes a folder of files. For one recording of a file's text, use --document.")
    options["text"] = texts[0]
    options["load_options"] = _pop(options, LOAD_OPTIONS)
    options["conditions"] = _assignments("--condition", options.pop("condition"), "melody") or None
    options["labels"] = _assignments("--label", options.pop("label"), "artist")
    if options.pop("speaker") is not None:
        options["labels"]["speaker"] = args.speaker

    with _importing_torch():
        from audiotrain.commands.generate import generate_files, stream_to
        from audiotrain.utils.cores import sharing_cores

    with sharing_cores(), _sigterm_as_ctrl_c():
        if not is_streamed:
            generate_files(text_file=args.text_file, on_written=_print_written, **options)
            return
        written = stream_to(**streaming, **options)
    if args.out == "-":
        console.warn(f"wrote {_length_and_tempo(written)} to the pipe, with seed {written.seed}.")
    else:
        _print_written(written)


def _assignments(flag: str, values: list[str], example_name: str) -> dict[str, str]:
    for value in values:
        if "=" not in value:
            raise UserError(f"{flag} {value} is not of the form NAME=VALUE, such as {flag} {example_name}={value}.")
    return dict(value.split("=", 1) for value in values)


def _print_written(file: "GeneratedFile") -> None:
    console.info(f"Wrote {file.path} ({_length_and_tempo(file)}, seed {file.seed})")


def _length_and_tempo(file: "GeneratedFile") -> str:
    return f"{file.seconds:.1f} s, {file.tempo}" if file.tempo else f"{file.seconds:.1f} s"


def _evaluate(args: Namespace) -> None:
    with _importing_torch():
        from audiotrain.commands.evaluate import evaluate

    options = vars(args)
    as_json = options.pop("json")
    results = evaluate(**options)
    console.info_lines(json.dumps(results) if as_json else str(results))


def _compare(args: Namespace) -> None:
    from audiotrain.commands.compare import compare

    options = vars(args)
    as_json = options.pop("json")
    if args.dset:
        with _importing_torch():
            importlib.import_module("audiotrain.commands.evaluate_codecs")
    comparison = compare(options.pop("runs"), **options)
    console.info_lines(json.dumps(comparison.to_dict()) if as_json else str(comparison))


def _export(args: Namespace) -> None:
    with _importing_torch():
        from audiotrain.checkpoints.exporting import export

    with _sigterm_as_ctrl_c():
        exported = export(**vars(args))
    of_step = "" if exported.step is None else f" of step {exported.step:,}"
    console.info(f"Wrote {args.out} with the {exported.weights} weights{of_step}.")
    if exported.base:
        console.info(f"The adapter loads its base from {exported.base}, or from where --base says.")
    for note in exported.left_behind:
        console.info(f"Stays behind: {note}.")
    if args.format == "piper":
        voice = shell_command([as_argument(next(exported.path.glob("*.onnx")))])
        console.info(f"Next, with the piper-tts package: python -m piper -m {voice} -f a.wav -- TEXT")
        return
    plugins = [word for name in args.plugins for word in ("--plugin", as_argument(name))]
    if exported.is_codec:
        codec = f"compression_model_checkpoint={args.out}"
        console.print_next_command("solver=musicgen/mini", "dset=FOLDER", codec, *plugins)
    else:
        console.print_next_command("generate", as_argument(args.out), *plugins, "--text", "TEXT", "--out", "a.wav")


def _report(args: Namespace) -> None:
    with _importing_torch():
        from audiotrain.report.page import report

    page = report(args.run, args.out, checkpoint=args.checkpoint, overwrite=args.overwrite)
    console.info(f"Wrote {page} ({page.stat().st_size / 1e6:.1f} MB)")


def _server_options(args: Namespace) -> ServerOptions:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise UserError('This command needs FastAPI and uvicorn. Install them: pip install ".[serve]"')
    args.api_key = args.api_key or os.environ.get(API_KEY_VARIABLE, "")
    args.allowed_hosts, args.allowed_origins = tuple(args.allowed_hosts), tuple(args.allowed_origins)
    return ServerOptions(**_pop(vars(args), [field.name for field in dataclasses.fields(ServerOptions)]))


def _record(args: Namespace) -> None:
    options = _server_options(args)
    from audiotrain.serve.record_api import record

    record(options=options, **vars(args))


def _serve(args: Namespace) -> None:
    options = _server_options(args)
    with _importing_torch():
        from audiotrain.serve.server import serve

    serve(args.sources, options, _pop(vars(args), LOAD_OPTIONS), args.solver)


def _cache(args: Namespace) -> None:
    from audiotrain.commands.cache import cache_report

    for line in cache_report(args.names, args.path, clear=args.action == "clear"):
        console.info(line)


COMMANDS = {
    "train": Command("train a model (the default, so the word can be left out)", cli.train_options, _train),
    "record": Command("record a voice in your browser, one sentence at a time", cli.record_options, _record),
    "check": Command("summarise a dataset and list its problems", cli.check_options, _check),
    "doctor": Command(
        "try a training command for a few steps, and estimate its time, memory and disk", cli.doctor_options, _doctor
    ),
    "label": Command("cut and transcribe long recordings, or caption music", cli.label_options, _label),
    "prepare": Command(
        "write train and validation manifests that AudioCraft also reads", cli.prepare_options, _prepare
    ),
    "generate": Command("generate audio from a run, a checkpoint or an export", cli.generate_options, _generate),
    "evaluate": Command("score a model or a codec on held-out audio", cli.evaluate_options, _evaluate),
    "compare": Command(
        "set runs side by side with their metrics, or score codecs on the same audio", cli.compare_options, _compare
    ),
    "export": Command("write a model or a codec to a folder that loads offline", cli.export_options, _export),
    "report": Command("write one HTML page with a run's losses, samples and metrics", cli.report_options, _report),
    "serve": Command(
        "start a web page and an OpenAI-compatible API for models, runs and datasets", cli.serve_options, _serve
    ),
    "cache": Command("list or clear the cache", cli.cache_options, _cache),
}
