"""`python -m audiotrain solver=... dset=...`"""

import argparse

from audiotrain import __version__
from audiotrain.config import CONF
from audiotrain.errors import UserError
from audiotrain.garbage_collection import importing_libraries

USAGE = """\
python -m audiotrain solver=NAME dset=PATH [KEY=VALUE ...]
       python -m audiotrain COMMAND ..."""
EPILOG = """\
config groups:
  solver   {solver}
  dset     a folder of audio, a table, a list [A,B] of them, demo, or a config's name
  model    {model}
  codec    {codec}
  logger   csv or wandb, beside TensorBoard

commands, each with its own --help:
  check      what is in my data, and what is wrong with it
  prepare    write split manifests that AudioCraft also reads
  generate   make audio from a run, a checkpoint or an export
  evaluate   score a model, beside real audio and the codec
  export     write a model folder that loads offline, anywhere
  report     write one HTML page with a run's losses, samples and metrics
  cache      list or clear what is cached

examples:
  python -m audiotrain solver=musicgen/mini dset=demo
  python -m audiotrain solver=musicgen dset=~/my_songs trainer.devices=2 optim.lr=3e-4
  python -m audiotrain solver=musicgen dset=~/my_songs init_from=facebook/musicgen-small lora.rank=16
  python -m audiotrain solver=tts dset=~/my_recordings
  python -m audiotrain generate runs/musicgen-mini-demo --text "flute, D major, 120 bpm" --out a.wav

The same command again continues a run. --cfg job lists every key."""


def main(argv: list[str]) -> int:
    groups = {
        group: ", ".join(sorted(path.relative_to(CONF / group).with_suffix("").as_posix() for path in paths))
        for group, paths in (
            ("solver", [*CONF.glob("solver/*.yaml"), *CONF.glob("solver/*/mini.yaml")]),
            ("model", CONF.glob("model/*.yaml")),
            ("codec", CONF.glob("codec/*.yaml")),
        )
    }
    parser = argparse.ArgumentParser(
        prog="audiotrain",
        usage=USAGE,
        description="Train a model from a folder of audio.",
        epilog=EPILOG.format(**groups),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="choose a config or set a key")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the composed config and exit")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; always on here.
    parser.add_argument("--config-dir", "-cd", metavar="FOLDER", help="also look for configs here")
    parser.add_argument("--multirun", "-m", action="store_true", help="train once for each value in KEY=A,B")
    parser.add_argument("--version", action="version", version=f"audiotrain {__version__}")
    args, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        key = unknown[0].lstrip("-").partition("=")[0]
        raise UserError(f"There is no option {unknown[0]}. Training takes settings without dashes: {key}=VALUE.")

    from audiotrain.config import compose

    if args.multirun:
        from audiotrain.jobs.sweep import run_sweep

        return run_sweep(args.overrides, args.config_dir, show_only=bool(args.cfg))
    config = compose.compose_config(args.overrides, args.config_dir)
    if args.cfg:
        print(compose.to_yaml(config), end="")
        return 0

    with importing_libraries():
        from audiotrain.jobs.job import run_job

    return run_job(config)
