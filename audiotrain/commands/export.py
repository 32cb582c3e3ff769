"""Writing a model to a folder that loads without its run."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from audiotrain.checkpoints import exporting
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.loading import open_model
from audiotrain.checkpoints.reading import Which
from audiotrain.models.base import AudioLM
from audiotrain.nn.fast_decoding import Int8Linear
from audiotrain.utils.destinations import check_new_folder
from audiotrain.utils.errors import UserError, listing, suggest
from audiotrain.utils.files import StrPath
from audiotrain.utils.registry import PlugIns


@dataclass(frozen=True, eq=False)
class Export(os.PathLike[str]):
    """A folder that `export` wrote. It can be given wherever a path can, joined with `/` and compared with a path."""

    path: Path
    weights: str  # ema, raw or published.
    step: int | None  # None for weights that no run of ours saved.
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
    checkpoint: Which = None,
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
    _check_format(format, adapter)
    folder = Path(out).expanduser()
    check_new_folder(folder)
    if isinstance(model, AudioLM):
        if checkpoint is not None or weights is not None or base is not None:
            raise UserError("checkpoint, weights and base choose what is loaded. Give a path, or leave them out.")
        exported = _copy_to_export(model, adapter)
    else:
        exported = open_model(model, weights, base, checkpoint, plugins)
        _add_evaluation_scores(exported)

    exporting.export(exported, folder, "adapter" if adapter else format)
    needed_base = exported.adapter["source"] if exported.adapter else None
    return Export(folder, exported.origin["weights"], exported.origin.get("step"), needed_base)


def _check_format(format: str, adapter: bool) -> None:
    formats = exporting.WRITERS
    if format not in formats:
        raise UserError(f"There is no format {format}.{suggest(str(format), formats)} Formats: {listing(formats)}.")
    if adapter and format != "audiotrain":
        raise UserError("An adapter alone has only audiotrain's format. Leave out --adapter to merge it.")


def _copy_to_export(model: AudioLM, adapter: bool) -> AudioLM:
    is_quantised = any(isinstance(layer, Int8Linear) for layer in model.lm.modules())
    if is_quantised or model.lm.dtype != torch.float32:
        raise UserError(
            "This model's weights are rounded to a lower precision, and an export holds float32. "
            "Give its path, or load it without precision."
        )
    if adapter and not model.adapter:
        raise UserError("This model has no adapter apart: load merges a LoRA into its base. Give the run's path.")

    exported = model.sharing_weights()
    # A model in training has moved on from the step and the scores that it was opened with.
    if model.training or "source" not in model.origin:
        exported.origin = {"weights": "raw"}
    else:
        _add_evaluation_scores(exported)
    return exported


def _add_evaluation_scores(exported: AudioLM) -> None:
    """For the model card: what `evaluate` measured of exactly these weights."""
    origin = exported.origin
    run = RunFolder.of_checkpoint(origin["source"])
    scores = run.scores(origin.get("step"), origin["weights"]) if run else {}
    origin["metrics"] = {**origin.get("metrics", {}), **scores}
