"""Generating audio into files: one for a text, or one for each line of a file."""

import os
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from audiotrain import audio
from audiotrain.audio.writing import write_normalised
from audiotrain.checkpoints.loading import load
from audiotrain.corpus.textfiles import read_text_noting_guess, text_of
from audiotrain.models.base import AudioLM
from audiotrain.models.description import FAMILIES
from audiotrain.utils import console
from audiotrain.utils.destinations import check_file, is_unedited_audio
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath

STANDARD_STREAM = "-"
SEED_LIMIT = 1_000_000  # Of a seed that is drawn, so that it is easy to type again.


class GeneratedFile(NamedTuple):
    path: Path
    seconds: float
    seed: int  # This text alone, with this seed, makes this file again.


def generate_files(
    model: StrPath,
    out: StrPath,
    *,
    text: str = "",
    text_file: StrPath | None = None,
    format: str | None = None,
    loudness: float | None = -16.0,
    batch_size: int = 8,
    seed: int | None = None,
    overwrite: bool = False,
    load_options: Mapping[str, Any] | None = None,
    on_written: Callable[[GeneratedFile], None] | None = None,
    **options: Any,
) -> list[GeneratedFile]:
    """Write the audio for `text` to the file `out`, or that for each line of `text_file` into the folder `out`.

    `loudness` is in LUFS, and None leaves the level as it is. `load_options` go to `load`, and `options` to the
    model's `generate`, apart from those that are None. What can be checked without the model is checked first.
    A file that audiotrain did not generate is replaced only with `overwrite`.
    """
    out = Path(out).expanduser()
    check_batch_size(batch_size)
    options = {name: value for name, value in options.items() if value is not None}
    inputs = [model, text_file, *files_among(options)]
    if text_file:
        texts = read_prompts(text_file)
        paths = _numbered_paths(out, len(texts), format or "wav")
    else:
        texts = [text]
        paths = [out]
    for path in paths:
        check_output(path, format, overwrite, inputs)
    if seed is None:
        seed = secrets.randbelow(SEED_LIMIT)

    bundle = load(model, **(load_options or {}))
    refuse_options_of_other_families(options, bundle, model)
    seeds = range(seed, seed + len(texts))
    written = []
    for start in range(0, len(texts), batch_size):
        batch = slice(start, start + batch_size)
        clips = bundle.generate_each(texts[batch], seeds[batch], **options)
        for path, blocks, its_seed in zip(paths[batch], clips, seeds[batch], strict=True):
            samples = write_normalised(path, blocks, bundle.sample_rate, loudness)
            file = GeneratedFile(path, samples / bundle.sample_rate, its_seed)
            written.append(file)
            if on_written:
                on_written(file)
    return written


def read_input(path: StrPath) -> str:
    """A text file, or for "-" standard input."""
    if path != STANDARD_STREAM:
        return read_text_noting_guess(path)
    if sys.stdin.isatty():
        console.warn("type the text, and end it with Ctrl-D.")
    return text_of(
        "standard input", sys.stdin.buffer.read(), None, lambda guess: console.warn(f"the input is {guess}.")
    )


def read_prompts(path: StrPath) -> list[str]:
    content = read_input(path)
    prompts = [line.strip() for line in content.split("\n") if line.strip()]
    if not prompts:
        raise UserError(f"{path} has no text. Put one prompt on each line.")
    return prompts


def _numbered_paths(folder: Path, files: int, extension: str) -> list[Path]:
    """Files are never named by their prompts, which may hold anything."""
    if folder.is_file() or folder.suffix.lower() in audio.WRITABLE:
        raise UserError(f"With --text-file, --out is a folder for {files} files, and {folder} names a file.")
    return [folder / f"{number:04d}.{extension}" for number in range(files)]


def check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise UserError(f"--batch-size must be 1 or more, not {batch_size}.")


def check_output(path: Path, format: str | None, overwrite: bool, inputs: Sequence[Any]) -> None:
    format_of_path = audio.output_format(path).lower()
    if format and format != format_of_path:
        raise UserError(f"--format {format} and --out {path} disagree. For one file, its extension is enough.")
    check_file(path, is_unedited_audio, overwrite, as_paths(inputs))


def files_among(options: Mapping[str, Any]) -> list[Any]:
    conditions = options.get("conditions") or {}
    return [*(options.get(name) for name in ("prompt_audio", "lexicon", "melody")), *conditions.values()]


def as_paths(inputs: Sequence[Any]) -> list[Path]:
    return [Path(source).expanduser() for source in inputs if isinstance(source, str | os.PathLike)]


def refuse_options_of_other_families(names: Iterable[str], bundle: AudioLM, model: StrPath) -> None:
    """A name that no family takes is left to the model, which suggests the nearest of its own."""
    for name in names:
        owners = [family for family in FAMILIES.values() if name in family.family_options()]
        if not owners or name in bundle.family_options():
            continue
        flag = "--" + name.replace("_", "-")
        if owners[0].makes == bundle.makes:
            raise UserError(f"{flag} needs a model from {owners[0].solvers}, and {model} is not one.")
        raise UserError(f"{flag} is for {owners[0].makes} models, and {model} makes {bundle.makes}.")
