"""`export`: writing a model and its model card to a self-contained folder, which appears whole or not at all."""

import os
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch

from audiotrain.checkpoints.audiocraft import LM_FILE, to_audiocraft
from audiotrain.checkpoints.folder import BASE_FILE, RunFolder
from audiotrain.checkpoints.loading import open_model
from audiotrain.checkpoints.musicgen import to_transformers
from audiotrain.checkpoints.native import to_native
from audiotrain.checkpoints.parler import to_parler
from audiotrain.checkpoints.reading import CheckpointChoice
from audiotrain.models.base import AudioLM
from audiotrain.models.card import model_card
from audiotrain.models.parler import ParlerTTS
from audiotrain.nn.fast_decoding import Int8Linear
from audiotrain.utils.destinations import check_new_folder
from audiotrain.utils.errors import UserError, first_line, listing, suggest, without_local_paths
from audiotrain.utils.files import StrPath, staged_folder, write_text
from audiotrain.utils.hub import CONFIG_FILE, HUB_NAME
from audiotrain.utils.registry import PlugIns

FORMATS = ("audiotrain", "transformers", "audiocraft")
CARD_FILE = "README.md"


@dataclass(frozen=True, eq=False)
class Export(os.PathLike[str]):
    """A folder that `export` wrote. It can be used wherever a path can, joined with `/` and compared with a path."""

    path: Path
    weights: str  # ema, raw or published.
    step: int | None  # None for weights that did not come from a run's checkpoint.
    base: str | None  # For an adapter, its base: a name on the hub, or the file in this folder that holds it.

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: StrPath) -> Path:
        return self.path / name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, os.PathLike) and Path(other) == self.path

    def __hash__(self) -> int:
        return hash(self.path)


def export(
    model: StrPath | AudioLM,
    out: StrPath,
    *,
    format: str = "audiotrain",
    adapter: bool = False,
    checkpoint: CheckpointChoice = None,
    weights: str | None = None,
    base: StrPath | None = None,
    plugins: PlugIns = None,
) -> Export:
    """Write a model, with its codec, text encoder and model card, to the new or empty folder `out`.

    - `model`: whatever `load` opens, or a float32 model in memory, which is left as it is.
    - `format`: "audiotrain"; or for a model that MusicGen can express, "transformers" or "audiocraft". A Parler-TTS in
      the format "transformers" is read by the parler-tts package.
    - `adapter`: write a LoRA as a small file, and do not merge it. A base that is not on the hub is written beside it.
    - `checkpoint`, `weights`, `base` and `plugins` are those of `load`.
    """
    if format not in FORMATS:
        raise UserError(f"There is no format {format}.{suggest(str(format), FORMATS)} Formats: {listing(FORMATS)}.")
    if adapter and format != "audiotrain":
        raise UserError("An adapter can be exported only in audiotrain's format. Leave out --adapter to merge it.")
    folder = Path(out).expanduser()
    check_new_folder(folder)
    if isinstance(model, AudioLM):
        if checkpoint is not None or weights is not None or base is not None:
            raise UserError("checkpoint, weights and base choose what is loaded. Give a path, or leave them out.")
        exported = _copy_to_export(model, adapter)
    else:
        exported = open_model(model, weights, base, checkpoint, plugins)
        _add_evaluation_scores(exported)

    if adapter and not exported.adapter:
        raise UserError("This model was not trained with lora.rank, so it has no adapter. Leave out --adapter.")
    _write(exported, folder, format, adapter)
    needed_base = exported.adapter["source"] if exported.adapter else None
    return Export(folder, exported.origin["weights"], exported.origin.get("step"), needed_base)


def _copy_to_export(model: AudioLM, adapter: bool) -> AudioLM:
    is_quantised = any(isinstance(layer, Int8Linear) for layer in model.lm.modules())
    if is_quantised or model.lm.dtype != torch.float32:
        raise UserError(
            "This model's weights are rounded to a lower precision, and an export holds float32. "
            "Give its path, or load it without precision."
        )
    if adapter and not model.adapter:
        raise UserError("This model has no separate adapter: load merges a LoRA into its base. Give the run's path.")

    exported = model.sharing_weights()
    # A model in training has moved on from the step and the scores that it was opened with.
    if model.training or "source" not in model.origin:
        exported.origin = {"weights": "raw"}
    else:
        _add_evaluation_scores(exported)
    return exported


def _add_evaluation_scores(exported: AudioLM) -> None:
    """Add the scores that `evaluate` stored for exactly these weights, so that the model card shows them."""
    origin = exported.origin
    run = RunFolder.of_checkpoint(origin["source"])
    scores = run.scores(origin.get("step"), origin["weights"]) if run else {}
    origin["metrics"] = {**origin.get("metrics", {}), **scores}


def _write(model: AudioLM, folder: Path, format: str, adapter: bool) -> None:
    """Unless `adapter` is set, any LoRA in `model` is merged in place."""
    # An export may be published, so it holds no local path. An adapter includes any base that is not on the hub.
    model.origin = without_local_paths({name: value for name, value in model.origin.items() if name != "source"})
    model.sources = without_local_paths(model.sources)
    if model.adapter and not HUB_NAME.fullmatch(model.adapter["source"]):
        model.adapter = model.adapter | {"source": BASE_FILE}

    card = model_card(model, folder.absolute().name, "adapter" if adapter else format)  # Before any LoRA is merged.
    if not adapter:
        model = model.merge_lora()
    try:
        # The file that makes the folder loadable arrives last.
        with staged_folder(folder, last=LM_FILE if format == "audiocraft" else CONFIG_FILE) as staged:
            if format == "audiotrain":
                to_native(model, staged)
            elif format == "audiocraft":
                to_audiocraft(model, staged)
            elif isinstance(model, ParlerTTS):
                to_parler(model, staged)
            else:
                to_transformers(model, staged)
            write_text(staged / CARD_FILE, card)
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot write {folder}: {first_line(error)}. Free some space.") from error
