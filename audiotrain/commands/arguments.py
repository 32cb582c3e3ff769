"""The options and help text of every command. This imports nothing heavy, so that `--help` is quick.

An option's `dest` is the name of the keyword argument that `main` passes it to.
"""

import argparse
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from audiotrain import __version__
from audiotrain.config import CONF
from audiotrain.serve.options import API_KEY_VARIABLE, MAX_TAKE_BYTES, MAX_TAKE_SECONDS, ServerOptions
from audiotrain.utils.errors import UserError, suggest

Parser = argparse.ArgumentParser


class _GivenOnce(argparse.Action):
    """For an option whose earlier values a user would expect to count too."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option} can be given only once. Run the command again on its result.")
        setattr(namespace, self.dest, values)


class Command(NamedTuple):
    summary: str
    add_options: Callable[[Parser], None]
    run: Callable[[argparse.Namespace], int | None]  # Returns the exit code, if that is not 0.


TRAIN_USAGE = """\
python -m audiotrain solver=NAME dset=PATH [KEY=VALUE ...]
       python -m audiotrain COMMAND ..."""
TRAIN_EPILOG = """\
config groups:
  solver       {solvers}
  dset         a folder of audio, a table, a list [A,B] of those, demo, or the name of a dataset config
  model        {models}
  codec        {codecs}, or the name that a plug-in registers
  conditioner  {conditioners}
  optim        {optimizers}, or any torch optimizer with optim._target_=CLASS
  schedule     {schedules}, or any torch scheduler with schedule._target_=CLASS
  logger       csv or wandb, in addition to TensorBoard

commands, each with its own --help:
{commands}

examples:
  python -m audiotrain solver=musicgen/mini dset=demo
  python -m audiotrain solver=musicgen dset=~/my_songs trainer.devices=2 optim.lr=3e-4
  python -m audiotrain solver=musicgen dset=~/my_songs init_from=facebook/musicgen-small lora.rank=16
  python -m audiotrain record ~/my_recordings
  python -m audiotrain solver=tts/voice dset=~/my_recordings
  python -m audiotrain generate runs/musicgen-mini-demo --text "flute, D major, 120 bpm" --out a.wav

Run the same command again to resume a run. Add --cfg job to list every config key."""
INFO_TOPICS = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
CHECKPOINT = "best|last|STEP"
DEVICE_HELP = "cpu, cuda or cuda:N (default: a GPU if there is one)"
CONFIG_DIR_HELP = "a folder of your own configs, searched as well as the built-in ones"
CONFIG_NAME_HELP = "the primary config file in that folder"
CACHE_HELP = "the cache folder, if it is not the default one"
STORED_CODEC = "a codec: a run of solver=compression, an export, an EnCodec, a DAC or a Mimi"
CODEC_OPTION = "an option of codec= such as spectral"
LUFS = re.compile(r"-[1-6]?\d(\.\d*)?")  # Above -70, which BS.1770 treats as silence.


def parse(arguments: list[str], commands: Mapping[str, Command]) -> tuple[str, argparse.Namespace]:
    """Return the command and its options. KEY=VALUE overrides may come before, between or after the options."""
    first, *rest = arguments or ["--help"]
    if first in commands:
        command = first
    elif first.isalpha():
        raise UserError(f"There is no command {first}.{suggest(first, commands)} Commands: {', '.join(commands)}.")
    else:
        command, rest = "train", [first, *rest]
    parser = Parser(prog=f"python -m audiotrain {command}")
    commands[command].add_options(parser)
    if command == "train":
        parser.epilog = _training_epilog(commands)
        return command, _parse_training(parser, rest)

    args = parser.parse_intermixed_args(rest)
    if command in ("check", "prepare"):
        unquoted = " ".join([args.path, *args.overrides])
        if args.overrides and os.path.exists(unquoted):
            raise UserError(f'Put quotes round a path with spaces: "{unquoted}".')
        args.path = args.path.removeprefix("dset=")
    return command, args


def _parse_training(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    args, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        key = unknown[0].lstrip("-").partition("=")[0]
        raise UserError(f"There is no option {unknown[0]}. Training takes settings without dashes: {key}=VALUE.")
    if args.package and not args.cfg:
        raise UserError("--package chooses what --cfg prints. Add --cfg job.")
    if args.checkpoint:
        args.overrides = [*args.overrides, f"from_checkpoint={args.checkpoint}"]
    if args.config_path:
        args.config_dir = args.config_path
        if not args.config_name and Path(args.config_path, "config.yaml").expanduser().is_file():
            args.config_name = "config"
    return args


def _training_epilog(commands: Mapping[str, Command]) -> str:
    return TRAIN_EPILOG.format(
        solvers=_config_names("solver", "*.yaml", "*/mini.yaml", "tts/*.yaml"),
        models=_config_names("model", "*.yaml"),
        codecs=_config_names("codec", "*.yaml"),
        conditioners=_config_names("conditioner", "*.yaml"),
        optimizers=_config_names("optim", "*.yaml"),
        schedules=_config_names("schedule", "*.yaml"),
        commands="\n".join(f"  {name:11}{command.summary}" for name, command in commands.items()),
    )


def train_options(parser: Parser) -> None:
    parser.prog = "audiotrain"
    parser.usage = TRAIN_USAGE
    parser.description = "Train a text-to-music or text-to-speech model on a folder of audio."
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="a Hydra override: choose from a config group, or set a key")
    add("--checkpoint", metavar=CHECKPOINT, help="which checkpoint to take from the run in resume_from or init_from")
    add("--multirun", "-m", action="store_true", help="sweep: train once for each value in KEY=A,B")
    _add_plugin(parser)

    folder = parser.add_mutually_exclusive_group()
    folder.add_argument("--config-dir", "-cd", metavar="FOLDER", help=CONFIG_DIR_HELP)
    folder.add_argument("--config-path", "-cp", metavar="FOLDER", help="as --config-dir, starting from its config.yaml")
    add("--config-name", "-cn", metavar="NAME", help=CONFIG_NAME_HELP)

    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="print the composed config and exit")
    shown.add_argument("--info", "-i", nargs="?", const="all", choices=INFO_TOPICS, help="print Hydra's debug info")
    add("--package", "-p", metavar="KEY", help="with --cfg, print only this section of the config")
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's flag. Interpolations are always resolved.
    add("--shell-completion", "-sc", action="store_true", help='tab completion: eval "$(audiotrain -sc install=bash)"')
    add("--version", action="version", version=f"audiotrain {__version__}")


def _config_names(group: str, *patterns: str) -> str:
    folder = CONF / group
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    return ", ".join(sorted(path.relative_to(folder).with_suffix("").as_posix() for path in paths))


# Options that several commands share.


def _add_plugin(parser: Parser) -> None:
    text = "a Python module with your own classes, such as mylab for mylab.py; may be repeated"
    parser.add_argument("--plugin", dest="plugins", action="append", default=[], metavar="MODULE", help=text)


def _add_model(parser: Parser, or_else: str = "") -> None:
    text = "a run folder or a checkpoint; or an export, a MusicGen or a Parler-TTS, by folder or hub name"
    parser.add_argument("model", metavar="MODEL", help=f"{text}; or {or_else}" if or_else else text)


def _add_loading(parser: Parser, inference: bool = True) -> None:
    """The arguments of `audiotrain.load`. Only a command that does `inference` takes a device and a precision."""
    add = parser.add_argument_group("loading the model").add_argument
    add("--checkpoint", metavar=CHECKPOINT, help="which checkpoint of a run (default: the lowest validation loss)")
    add("--weights", choices=["ema", "raw"], help="averaged or raw weights (default: ema, if the run has them)")
    add("--base", metavar="MODEL", help="the new location of a LoRA's base model, if it has moved")
    add("--decoder", metavar="CODEC", help="a run or an export that fine-tuned the decoder of the model's codec")
    _add_plugin(parser)
    if inference:
        add("--device", default="auto", help=DEVICE_HELP)
        text = "of the weights: bfloat16 is faster on a GPU, and int8 on a CPU; float32 rounds nothing (default: auto)"
        add("--precision", choices=["auto", "float32", "bfloat16", "int8"], default="auto", help=text)


def _add_dataset(parser: Parser, has_out: bool = False) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="the dataset: anything that dset= accepts, such as a folder or a table")
    if has_out:
        add("out", metavar="OUT", help="a new or empty folder")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="training settings, such as datasource.min_duration=1")
    add("--layout", help="the dataset's layout, such as folder, table, shards or kaldi (default: detected)")
    add("--config-dir", metavar="FOLDER", help=CONFIG_DIR_HELP)


def _add_listening(parser: Parser) -> None:
    parser.set_defaults(**vars(ServerOptions()) | {"allowed_hosts": [], "allowed_origins": []})
    add = parser.add_argument
    add("--host", help="the address to listen on; all but loopback addresses need an API key (default: %(default)s)")
    add("--port", type=int, help="the port to listen on; 0 picks a free one (default: %(default)s)")
    text = f"the key that clients must send; prefer setting ${API_KEY_VARIABLE}, which other users cannot see"
    add("--api-key", metavar="KEY", help=text)
    text = "a host name by which a reverse proxy reaches the server; may be repeated"
    add("--allow-host", dest="allowed_hosts", action="append", metavar="NAME", help=text)


# The commands.


def record_options(parser: Parser) -> None:
    parser.description = (
        "Record a dataset for solver=tts/voice in your browser, one sentence at a time. Each take is saved as it is "
        f"made, and may be up to {MAX_TAKE_SECONDS} seconds and {MAX_TAKE_BYTES // 10**6} MB. "
        "Run the command again to continue."
    )
    add = parser.add_argument
    add("folder", metavar="DIR", help="a new or empty folder, or a folder that `record` made")
    add("--language", metavar="CODE", help="the spoken language, such as en or cs (default: as before, or en)")
    text = "a text, Markdown, HTML, EPUB or PDF file to read from (default: as before, or built-in English sentences)"
    add("--text", metavar="FILE", help=text)
    add("--no-browser", dest="opens_browser", action="store_false", help="only print the page's address")
    _add_listening(parser)


def check_options(parser: Parser) -> None:
    parser.description = "Read a dataset as training would, and list its problems. Exits with 0 if any clip is usable."
    _add_dataset(parser)
    parser.add_argument("--json", action="store_true", help="print every clip and problem as JSON")
    parser.add_argument("--all", action="store_true", help="list every problem, not only the first few of each kind")


def prepare_options(parser: Parser) -> None:
    parser.description = (
        "Check a dataset and write OUT/{train,valid}/data.jsonl, in AudioCraft's format. Training does not need this."
    )
    _add_dataset(parser, has_out=True)


def doctor_options(parser: Parser) -> None:
    parser.description = (
        "Try a training command before running it in full. This trains a few real steps, saves, resumes, generates, "
        "and compares each optimised code path with its plain version. It estimates the whole job's time, memory and "
        "disk, and leaves no run behind. Exits with 0 if no check failed."
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="the training command's settings (default: the demo)")
    add("--json", action="store_true", help="print the checks and the estimate as JSON")
    add("--config-dir", "-cd", metavar="FOLDER", help=CONFIG_DIR_HELP)
    add("--config-name", "-cn", metavar="NAME", help=CONFIG_NAME_HELP)
    _add_plugin(parser)


def label_options(parser: Parser) -> None:
    parser.description = (
        "Cut and transcribe speech, or caption music, into the table OUT/metadata.csv. The audio is not changed. "
        "Running the command again updates the table, and keeps the rows that you have corrected."
    )
    add = parser.add_argument
    add("path", metavar="PATH", help="a recording, or a folder of recordings")
    add("out", metavar="OUT", help="a new folder, or the output of an earlier `label`")
    add("--task", choices=["speech", "music"], help="what the recordings hold (default: detected)")
    add("--track", type=int, metavar="N", help="the audio track to use in files that have several, counting from 1")
    add("--device", default="auto", help=DEVICE_HELP)
    add("--cache", metavar="FOLDER", help=CACHE_HELP)

    add = parser.add_argument_group("speech").add_argument
    add("--language", metavar="CODE", help="the spoken language, such as en or cs (default: detected)")
    text = "keep every clip, even where Whisper detects another language"
    add("--no-language-check", dest="language_check", action="store_false", help=text)
    add("--asr", metavar="NAME", help="the Whisper model, by hub name or folder (default: whisper-small)")
    add("--script", metavar="FILE", help="the text that was read aloud, as plain text or Markdown")

    add = parser.add_argument_group("music").add_argument
    add("--clap", metavar="NAME", help="the CLAP model that tags the music, by hub name or folder; none for no tags")


def generate_options(parser: Parser) -> None:
    parser.description = (
        "Generate music or speech. Sampling options default to the values that the model was saved with."
    )
    _add_model(parser)
    add = parser.add_argument_group("input, one of").add_mutually_exclusive_group().add_argument
    text = "a description of the music, or the words to speak, which may have *stress*, [pause 2s] and SSML"
    add("--text", action="append", help=text)
    add("--text-file", metavar="LINES", help="a file with one prompt on each line; each line becomes an audio file")
    text = "speech: a text, Markdown, HTML, EPUB or PDF file to read aloud, or - for standard input"
    add("--document", metavar="FILE", help=f"{text}; the same command continues a reading that was stopped")

    add = parser.add_argument_group("output").add_argument
    text = "a .wav, .flac, .ogg or .mp3 file; an .m4b audiobook with chapters; - for a pipe; a folder with --text-file"
    add("--out", required=True, help=text)
    add("--format", choices=["wav", "flac", "ogg", "mp3"], help="for --text-file or a pipe (default: wav)")
    text = "the loudness to normalise to; none to keep the model's own level (default: -16; --input keeps its own)"
    add("--loudness", type=_parse_loudness, default=-16.0, metavar="LUFS", help=text)
    add("--subtitles", metavar="FILE", help="speech: also write each sentence's times to an .srt or .vtt file")
    add("--overwrite", action="store_true", help="replace existing files even if audiotrain did not generate them")

    add = parser.add_argument_group("audiobooks, with --document and an .m4b file").add_argument
    add("--title", help="the book's title (default: the document's own, or its file name)")
    add("--author", metavar="NAME", help="the book's author (default: the document's own)")
    add("--cover", metavar="FILE", help="a JPEG, PNG, GIF or WebP picture (default: an EPUB's own)")

    add = parser.add_argument_group("conditioning").add_argument
    add("--duration", type=float, metavar="SECONDS", help="music: the length (default: as trained); speech: a limit")
    text = "a label that the model was trained with, such as artist=Ana; may be repeated"
    add("--label", action="append", default=[], metavar="NAME=VALUE", help=text)
    text = "a recording for a frame conditioner to follow, or the text for an extra text encoder; may be repeated"
    add("--condition", action="append", default=[], metavar="NAME=FILE", help=text)
    add("--melody", metavar="FILE", help="melody models: follow this recording's melody, for its length")
    add("--prompt-audio", metavar="FILE", help="a recording to continue, or whose voice to imitate")

    add = parser.add_argument_group("musical time").add_argument
    add("--bpm", type=float, help="the tempo in quarter notes a minute (default: the tempo in the text, if it has one)")
    add("--bars", type=int, metavar="N", help="the length in bars, exact to the sample, in place of --duration")
    add("--meter", metavar="3/4", help="the time signature (default: the meter in the text, or 4/4)")
    add("--loop", action="store_true", default=None, help="make the end lead into the start")
    add("--chords", metavar='"Am F C G"', help="melody models: follow this progression, one chord to a bar")

    add = parser.add_argument_group("changing a recording, with a masked model").add_argument
    add("--input", metavar="FILE", help="the recording, whose length, sample rate, channels and level are kept")
    text = "the seconds to make anew, such as 4-6, 1:04.5-1:06 or 30-end"
    add("--inpaint", action=_GivenOnce, metavar="START-END", help=text)
    text = "make a variation, from 0 (the same) to 1 (wholly new); with --inpaint, of only that span"
    add("--vary", type=float, metavar="AMOUNT", help=text)

    add = parser.add_argument_group("speech").add_argument
    add("--prompt-text", metavar="TEXT", help="the transcript of --prompt-audio")
    add("--speaker", metavar="NAME", help="the speaker, for a model that has several")
    add("--speed", type=float, help="the speaking rate, where 1 is the speaker's own")
    add("--pitch", type=float, metavar="SEMITONES", help="tts/voice: raise the pitch, or lower it if negative")
    add("--lexicon", metavar="FILE", help="your own pronunciations, which take precedence over the model's")
    add("--description", metavar="TEXT", help="Parler-TTS: a description of how the voice sounds")

    add = parser.add_argument_group("sampling").add_argument
    add("--seed", type=int, help="the random seed (default: a new seed, which is printed)")
    text = "higher is more varied, and 0 always gives the same; tts/voice: 1 varies timing and pitch as a speaker does"
    add("--temperature", type=float, help=text)
    add("--top-k", type=int, metavar="K", help="sample from only the K likeliest tokens; 0 for all")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens, up to probability P; 0 for all")
    add("--guidance", type=float, help="the classifier-free guidance scale; 1 for no guidance")
    text = "prompts or sentences to generate at once (default: 8, or 16 for speech with --text or --text-file)"
    add("--batch-size", type=int, metavar="N", help=text)
    _add_loading(parser)


def _parse_loudness(text: str) -> float | None:
    if text == "none":
        return None
    if not LUFS.fullmatch(text):
        raise argparse.ArgumentTypeError("give a number of LUFS below 0, such as -16, or none")
    return float(text)


def _add_scoring(add: Callable[..., Any]) -> None:
    """The options that `evaluate` shares with a comparison of codecs."""
    add("--task", choices=["speech", "music"], help="codecs: what the audio holds (default: detected)")
    add("--asr", help="speech: the Whisper model that measures WER, by hub name or folder (default: whisper-base)")
    text = "a plug-in metric to compute; may be repeated (default: all that are installed)"
    add("--metric", dest="metrics", action="append", metavar="KIND", help=text)
    add("--limit", type=int, default=200, metavar="CLIPS", help="use at most this many clips; 0 for all (default: 200)")


def evaluate_options(parser: Parser) -> None:
    parser.description = (
        "Score a model on held-out audio, with real audio and its codec round trip as baselines. Or score a codec: "
        "its bit rate, its codebook use, and how closely its round trip matches the audio."
    )
    _add_model(parser, or_else=f"{STORED_CODEC}, or {CODEC_OPTION}")
    add = parser.add_argument
    text = "settings for reading --dset or for a codec: datasource.layout=table codec.codebooks=32"
    add("overrides", nargs="*", metavar="KEY=VALUE", help=text)
    add("--dset", metavar="PATH", help="the audio to evaluate on (default: the run's held-out clips)")
    add("--codec", action="store_true", help="score the model's codec, and not the model")
    add(
        "--text-file",
        metavar="LINES",
        help="speech: sentences to speak, one on each line, instead of the held-out ones",
    )
    add("--scorer", help="music: a CLAP model or another audio encoder, or none (default: a CLAP trained on music)")
    _add_scoring(add)
    add("--seed", type=int, default=0, help="the random seed (default: 0)")
    add("--json", action="store_true", help="print JSON; for a speech model, this includes each clip's transcription")
    _add_loading(parser)


def compare_options(parser: Parser) -> None:
    parser.description = (
        "Print the settings in which runs differ, next to their metrics. Runs that differ only in seed are also "
        "averaged, with a 95% confidence interval. With --dset, score codecs on the same audio instead."
    )
    add = parser.add_argument
    text = f"a run folder, or a folder of runs such as a sweep's; with --dset, {STORED_CODEC}, or {CODEC_OPTION}"
    add("runs", metavar="RUN", nargs="+", help=text)
    add("--checkpoint", metavar=CHECKPOINT, help="show the metrics as of this checkpoint (default: the latest logged)")
    add("--json", action="store_true", help="print JSON")

    text = "A codec.KEY=VALUE applies to the codec before it, and a datasource.KEY=VALUE to the audio."
    add = parser.add_argument_group("comparing codecs", text).add_argument
    add("--dset", metavar="PATH", help="the audio to score every codec on")
    _add_scoring(add)
    add("--device", default="auto", help=DEVICE_HELP)
    _add_plugin(parser)


def export_options(parser: Parser) -> None:
    parser.description = (
        "Write a model, with its codec, text encoder and model card, to a self-contained folder. "
        "A codec is written by itself, in the format audiotrain or transformers."
    )
    _add_model(parser, or_else=STORED_CODEC)
    add = parser.add_argument
    add("out", metavar="OUT", help="a new or empty folder")
    text = "the library that will load the model (default: audiotrain)"
    add("--format", choices=["audiotrain", "transformers", "audiocraft", "piper"], default="audiotrain", help=text)
    add("--adapter", action="store_true", help="write a LoRA as a small file, instead of merging it into its base")
    _add_loading(parser, inference=False)


def report_options(parser: Parser) -> None:
    parser.description = "Write one self-contained HTML page with a run's losses, samples, metrics, timing and data."
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder, finished or not")
    add("--out", metavar="FILE", help="the file to write (default: RUN/report.html)")
    add("--overwrite", action="store_true", help="replace FILE even if it is not an earlier report")
    add("--checkpoint", metavar=CHECKPOINT, help="show the run as of this checkpoint")


def serve_options(parser: Parser) -> None:
    parser.description = "Serve models through an OpenAI-compatible API, with a web page for models, runs and datasets."
    add = parser.add_argument
    add("sources", nargs="+", metavar="MODEL", help="a model, a run folder or a dataset folder")
    _add_listening(parser)
    text = "let the browser app or extension at this origin, such as app://obsidian.md, call /v1; may be repeated"
    add("--allow-origin", dest="allowed_origins", action="append", metavar="ORIGIN", help=text)
    text = "also speak Home Assistant's protocol, which has no authentication; HOST is 127.0.0.1 whatever --host is"
    add("--wyoming", metavar="[HOST:]PORT", help=text)
    add("--lexicon", metavar="FILE", help="your own pronunciations, which take precedence over each voice's")
    text = "drop a client that has read nothing for this long (default: %(default)s)"
    add("--idle-timeout", type=float, metavar="SECONDS", help=text)
    text = "the most requests running or queued; further ones get status 429 (default: %(default)s)"
    add("--max-requests", type=int, metavar="N", help=text)
    add("--batch-size", type=int, metavar="N", help="the most requests to generate at once (default: %(default)s)")
    add("--max-duration", type=float, metavar="SECONDS", help="the longest music to generate (default: %(default)s)")
    add("--solver", help="check a dataset with this solver's limits, such as tts/voice")
    _add_loading(parser)


def cache_options(parser: Parser) -> None:
    parser.description = "List or clear the cache. Everything in it is computed again when it is needed."
    add = parser.add_argument
    add("action", nargs="?", choices=["list", "clear"], default="list", help="what to do (default: list)")
    add("names", nargs="*", metavar="NAME", help="parts of the cache, by the names that are listed (default: all)")
    add("--path", help=CACHE_HELP)
