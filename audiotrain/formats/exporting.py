"""Writing a model, with its card, to a folder that appears whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors

from audiotrain.bundle.base import Bundle, merged
from audiotrain.bundle.card import model_card
from audiotrain.errors import UserError, first_line
from audiotrain.files import write_text, writing
from audiotrain.formats.musicgen import to_transformers
from audiotrain.formats.native import CONFIG_FILE, to_native

CARD_FILE = "README.md"
WRITERS = {"audiotrain": to_native, "transformers": to_transformers}  # By format.


def export(bundle: Bundle, folder: Path, kind: str = "audiotrain") -> None:
    """`kind` is a format, or "adapter" for a LoRA alone. For a format, any LoRA in `bundle` is merged in place."""
    _check_vacant(folder)
    if kind == "adapter" and not bundle.adapter:
        raise UserError("This model was not trained with lora.rank, so it has no adapter. Leave out --adapter.")
    card = model_card(bundle, folder.absolute().name, kind)  # Before merging, after which no LoRA shows.
    with _staging(folder) as staged:
        if kind == "adapter":
            to_native(bundle, staged)
        else:
            WRITERS[kind](merged(bundle), staged)
        write_text(staged / CARD_FILE, card)
        for file in staged.iterdir():  # safetensors leaves files readable by their owner alone.
            shutil.copymode(staged / CARD_FILE, file)


def _check_vacant(folder: Path) -> None:
    """Hidden files may be there: the folder may be a clone to publish from."""
    if not folder.exists():
        return
    if not folder.is_dir() or any(not path.name.startswith(".") for path in folder.iterdir()):
        raise UserError(f"{folder} already exists and is not an empty folder. Choose another name, or remove it.")


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Yield a folder to write to, whose files become `folder`'s when the block ends well."""
    staged = folder.absolute().with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with writing(folder):
            staged.mkdir(parents=True)
            yield staged
            _move_into_place(staged, folder)
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot write {folder}: {first_line(error)}. Free some space.") from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _move_into_place(staged: Path, folder: Path) -> None:
    if not folder.exists():
        staged.rename(folder)
        return
    # Nothing loads without the config, so it comes last.
    for file in sorted(staged.iterdir(), key=lambda file: file.name == CONFIG_FILE):
        shutil.move(file, folder / file.name)
