"""Writing a model, with its card, to a folder that appears whole or not at all."""

from pathlib import Path

import safetensors

from audiotrain.checkpoints.audiocraft import LM_FILE
from audiotrain.checkpoints.musicgen import to_transformers
from audiotrain.checkpoints.native import BASE_FILE, CONFIG_FILE, to_native
from audiotrain.checkpoints.parler import to_parler
from audiotrain.checkpoints.to_audiocraft import to_audiocraft
from audiotrain.models.base import AudioLM
from audiotrain.models.card import model_card
from audiotrain.models.parler import ParlerTTS
from audiotrain.utils.destinations import check_new_folder
from audiotrain.utils.errors import UserError, first_line, without_local_paths
from audiotrain.utils.files import staged_folder, write_text
from audiotrain.utils.hub import HUB_NAME

CARD_FILE = "README.md"


def _for_transformers(model: AudioLM, folder: Path) -> None:
    if isinstance(model, ParlerTTS):
        to_parler(model, folder)
    else:
        to_transformers(model, folder)


WRITERS = {"audiotrain": to_native, "transformers": _for_transformers, "audiocraft": to_audiocraft}  # By format.


def export(model: AudioLM, folder: Path, kind: str = "audiotrain") -> None:
    """`kind` is a format, or "adapter" for a LoRA alone. For a format, any LoRA in `model` is merged in place."""
    check_new_folder(folder)
    if kind == "adapter" and not model.adapter:
        raise UserError("This model was not trained with lora.rank, so it has no adapter. Leave out --adapter.")
    _forget_local_paths(model)
    card = model_card(model, folder.absolute().name, kind)  # Before merging, after which no LoRA shows.
    needed_to_load = LM_FILE if kind == "audiocraft" else CONFIG_FILE
    try:
        with staged_folder(folder, last=needed_to_load) as staged:
            if kind == "adapter":
                to_native(model, staged)
            else:
                WRITERS[kind](model.merge_lora(), staged)
            write_text(staged / CARD_FILE, card)
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot write {folder}: {first_line(error)}. Free some space.") from error


def _forget_local_paths(model: AudioLM) -> None:
    """An export may be published and must load elsewhere, so an adapter includes any base that is not on the hub."""
    model.origin = without_local_paths({name: value for name, value in model.origin.items() if name != "source"})
    model.sources = without_local_paths(model.sources)
    if model.adapter and not HUB_NAME.fullmatch(model.adapter["source"]):
        model.adapter = model.adapter | {"source": BASE_FILE}
