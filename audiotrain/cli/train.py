"""`python -m audiotrain solver=... dset=...`"""

import argparse
from pathlib import Path

from audiotrain import __version__
from audiotrain.cli.main import COMMANDS
from audiotrain.cli.options import add_plugin_argument
from audiotrain.config import CONF
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.garbage_collection import importing_libraries
from audiotrain.utils.registry import import_plugin

USAGE = """\
python -m audiotrain solver=NAME dset=PATH [KEY=VALUE ...]
       python -m audiotrain COMMAND ..."""
EPILOG = """\
config groups:
  solver   {solvers}
  dset     a folder of audio, a table, a list [A,B] of them, demo, or a config's name
  model    {models}
  codec    {codecs}, or a plug-in's kind
  logger   csv or wandb, beside TensorBoard

commands, each with its own --help:
  check      what is in my data, and what is wrong with it
  doctor     try a training command, and estimate its time, memory and disk
  label      cut and transcribe long recordings, or caption music
  prepare    write split manifests that AudioCraft also reads
  generate   make audio from a run, a checkpoint or an export
  evaluate   score a model, beside real audio and the codec
  compare    the settings that differ between runs, beside their metrics
  export     write a model folder that loads offline, anywhere
  report     write one HTML page with a run's losses, samples and metrics
  serve      a web page and an OpenAI-compatible server, for models, runs and data
  cache      list or clear what is cached

examples:
  python -m audiotrain solver=musicgen/mini dset=demo
  python -m audiotrain solver=musicgen dset=~/my_songs trainer.devices=2 optim.lr=3e-4
  python -m audiotrain solver=musicgen dset=~/my_songs init_from=facebook/musicgen-small lora.rank=16
  python -m audiotrain solver=tts/voice dset=~/my_recordings
  python -m audiotrain generate runs/musicgen-mini-demo --text "flute, D major, 120 bpm" --out a.wav

The same command again continues a run. --cfg job lists every key."""
INFO_TOPICS = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]


def main(argv: list[str]) -> int:
    args = _parse(argv)
    if args.shell_completion:
        from audiotrain.config.completion import shell_completion

        print(shell_completion(args.overrides, COMMANDS), end="")
        return 0
    if args.cfg or args.info:
        console.write(_sweep_description(args) if args.multirun else _description(args, args.overrides))
        return 0
    if args.multirun:
        from audiotrain.commands.sweep import run_sweep

        return run_sweep(args.overrides, args.config_dir, args.config_name)
    _train(args)
    return 0


def _train(args: argparse.Namespace) -> None:
    with importing_libraries():
        from audiotrain.config.request import Request

        request = Request(args.overrides, args.config_dir, args.config_name)  # First, so that a typo is told at once.
        from audiotrain.training.build import job_for
        from audiotrain.training.host import keep_freed_memory

    keep_freed_memory()
    job_for(request).train()


def _description(args: argparse.Namespace, overrides: list[str]) -> str:
    from audiotrain.config.inspection import config_text, info_text

    if args.info:
        return info_text(overrides, args.config_dir, args.config_name, args.info)
    return config_text(overrides, args.config_dir, args.config_name, args.cfg, args.package)


def _sweep_description(args: argparse.Namespace) -> str:
    from audiotrain.config.inspection import part_as_yaml
    from audiotrain.config.sweeps import plan_sweep

    jobs = plan_sweep(args.overrides, args.config_dir, args.config_name).jobs
    if args.info:
        return _description(args, jobs[0].overrides)
    return "".join("---\n" + part_as_yaml(job.settings, job.hydra, args.cfg, args.package) for job in jobs)


def _parse(argv: list[str]) -> argparse.Namespace:
    args, unknown = _parser().parse_known_intermixed_args(argv)
    if unknown:
        key = unknown[0].lstrip("-").partition("=")[0]
        raise UserError(f"There is no option {unknown[0]}. Training takes settings without dashes: {key}=VALUE.")
    if args.package and not args.cfg:
        raise UserError("--package chooses what --cfg prints. Add --cfg job.")
    if args.checkpoint:
        args.overrides = [*args.overrides, f"from_checkpoint={args.checkpoint}"]
    if args.plugins:  # Imported now, so that the config can name the kinds that they register.
        names = [import_plugin(name).__name__ for name in args.plugins]
        args.overrides = [*args.overrides, f"plugins=[{','.join(names)}]"]
    if args.config_path:
        args.config_dir = args.config_path
        has_primary = Path(args.config_path, "config.yaml").expanduser().is_file()
        if has_primary and not args.config_name:
            args.config_name = "config"
    return args


def _parser() -> argparse.ArgumentParser:
    epilog = EPILOG.format(
        solvers=_options("solver", "*.yaml", "*/mini.yaml", "tts/*.yaml"),
        models=_options("model", "*.yaml"),
        codecs=_options("codec", "*.yaml"),
    )
    parser = argparse.ArgumentParser(
        prog="audiotrain",
        usage=USAGE,
        description="Train a model from a folder of audio.",
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="choose a config or set a key")
    parser.add_argument("--checkpoint", metavar="best|last|STEP", help="of the run that resume_from or init_from names")
    add_plugin_argument(parser)
    parser.add_argument("--multirun", "-m", action="store_true", help="train once for each value in KEY=A,B")

    folder = parser.add_mutually_exclusive_group()
    folder.add_argument("--config-dir", "-cd", metavar="FOLDER", help="also look for configs here")
    folder.add_argument("--config-path", "-cp", metavar="FOLDER", help="the same, and start from its config.yaml")
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="start from this file of that folder")

    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="print the composed config and exit")
    shown.add_argument("--info", "-i", nargs="?", const="all", choices=INFO_TOPICS, help="print how it is composed")
    parser.add_argument("--package", "-p", metavar="KEY", help="with --cfg, print only this part")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; always on here.
    parser.add_argument(
        "--shell-completion", "-sc", action="store_true", help='for tab: eval "$(audiotrain -sc install=bash)"'
    )
    parser.add_argument("--version", action="version", version=f"audiotrain {__version__}")
    return parser


def _options(group: str, *patterns: str) -> str:
    folder = CONF / group
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    return ", ".join(sorted(path.relative_to(folder).with_suffix("").as_posix() for path in paths))
