"""`export`: writing a model or a codec, and its model card, to a folder that appears whole or not at all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import torch

from audiotrain import audio
from audiotrain.checkpoints import codecs
from audiotrain.checkpoints.audiocraft import LM_FILE, to_audiocraft
from audiotrain.checkpoints.conversion import left_behind_by_musicgen
from audiotrain.checkpoints.folder import BASE_FILE, RunFolder
from audiotrain.checkpoints.loading import open_stored
from audiotrain.checkpoints.musicgen import to_transformers
from audiotrain.checkpoints.native import to_native
from audiotrain.checkpoints.parler import to_parler
from audiotrain.checkpoints.piper.voice import check_voice, left_behind, to_piper
from audiotrain.checkpoints.reading import CheckpointChoice
from audiotrain.codec.base import Codec, fingerprint_of
from audiotrain.models.base import AudioLM
from audiotrain.models.card import SAMPLE_FILE, codec_card, model_card, sample_text
from audiotrain.models.parler import ParlerTTS
from audiotrain.models.tts import TTSModel
from audiotrain.nn.fast_decoding import Int8Linear
from audiotrain.utils import console
from audiotrain.utils.destinations import AUDIO_COMMENT, check_new_folder
from audiotrain.utils.devices import evaluating
from audiotrain.utils.errors import UserError, first_line, listing, suggest, without_local_paths
from audiotrain.utils.files import StrPath, staged_folder, write_text
from audiotrain.utils.hub import CONFIG_FILE, HUB_NAME
from audiotrain.utils.registry import PlugIns

FORMATS = ("audiotrain", "transformers", "audiocraft", "piper")
CARD_FILE = "README.md"
LONGEST_SAMPLE = 8.0  # In seconds.


@dataclass(frozen=True, eq=False)
class Export(os.PathLike[str]):
    """A folder that `export` wrote. It can be used wherever a path can, joined with `/` and compared with a path."""

    path: Path
    weights: str  # ema, raw or published.
    step: int | None  # None for weights that did not come from a run's checkpoint.
    base: str | None  # For an adapter, its base: a name on the hub, or the file in this folder that holds it.
    left_behind: tuple[str, ...] = ()  # What the model does in audiotrain, and cannot do in this format.
    is_codec: bool = False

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
    decoder: StrPath | None = None,
    plugins: PlugIns = None,
) -> Export:
    """Write a model, with its codec, text encoder and model card, to the new or empty folder `out`.

    - `model`: whatever `load` opens, a codec's run or folder, or a float32 model in memory, which is left as it is.
    - `format`: "audiotrain"; or for a model that MusicGen can express, "transformers" or "audiocraft". A Parler-TTS in
      the format "transformers" is read by the parler-tts package. A tts/voice model can also be written as "piper".
      An EnCodec, a DAC or a Mimi in the format "transformers" is that library's model of the same name.
    - `adapter`: write a LoRA as a small file, and do not merge it. A base that is not on the hub is written beside it.
    - `checkpoint`, `weights`, `base`, `decoder` and `plugins` are those of `load`.
    """
    if format not in FORMATS:
        raise UserError(f"There is no format {format}.{suggest(str(format), FORMATS)} Formats: {listing(FORMATS)}.")
    if adapter and format != "audiotrain":
        raise UserError("An adapter can be exported only in audiotrain's format. Leave out --adapter to merge it.")
    if adapter and decoder is not None:
        raise UserError("An adapter takes its codec from its base. Leave out --adapter to export it with --decoder.")
    folder = Path(out).expanduser()
    check_new_folder(folder)
    if isinstance(model, AudioLM):
        if any(option is not None for option in (checkpoint, weights, base, decoder)):
            raise UserError(
                "checkpoint, weights, base and decoder choose what is loaded. Give a path, or leave them out."
            )
        exported: AudioLM | Codec = _copy_to_export(model, adapter)
    else:
        exported = open_stored(model, weights, base, checkpoint, plugins, decoder)
        _add_evaluation_scores(exported)

    if adapter and (isinstance(exported, Codec) or not exported.adapter):
        raise UserError("This model was not trained with lora.rank, so it has no adapter. Leave out --adapter.")
    # An export may be published, so it holds no local path.
    exported.origin = without_local_paths({name: value for name, value in exported.origin.items() if name != "source"})
    exported.sources = without_local_paths(exported.sources)
    if isinstance(exported, Codec):
        _write_codec(exported, folder, format)
        return Export(folder, exported.origin["weights"], exported.origin.get("step"), None, is_codec=True)
    lost = tuple(_left_behind(exported, format))
    _write(exported, folder, format, adapter, lost)
    needed_base = exported.adapter["source"] if exported.adapter else None
    return Export(folder, exported.origin["weights"], exported.origin.get("step"), needed_base, lost)


def _left_behind(model: AudioLM, format: str) -> list[str]:
    if format == "piper":
        return left_behind(check_voice(model))
    return [] if format == "audiotrain" else left_behind_by_musicgen(model)


def _copy_to_export(model: AudioLM, adapter: bool) -> AudioLM:
    is_quantised = any(isinstance(layer, Int8Linear) for layer in model.lm.modules())
    if is_quantised or model.lm.dtype != torch.float32:
        raise UserError(
            "This model's weights are rounded to a lower precision, and an export holds float32. "
            "Give its path, or load it with the default precision."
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


def _add_evaluation_scores(exported: AudioLM | Codec) -> None:
    """Add the scores that `evaluate` stored for exactly these weights, so that the model card shows them."""
    origin = exported.origin
    run = RunFolder.of_checkpoint(origin["source"])
    scores = run.scores(origin.get("step"), origin["weights"]) if run and "decoder" not in origin else {}
    origin["metrics"] = {**origin.get("metrics", {}), **scores}


def _write(model: AudioLM, folder: Path, format: str, adapter: bool, lost: Sequence[str]) -> None:
    """Unless `adapter` is set, any LoRA in `model` is merged in place."""
    if model.adapter and not HUB_NAME.fullmatch(model.adapter["source"]):  # The export then includes the base.
        model.adapter = model.adapter | {"source": BASE_FILE}
        if adapter:  # A model that has just trained may hold that base in bfloat16.
            state = model.state_dict()
            model.adapter["fingerprint"] = fingerprint_of({name: state[name] for name in model.adapter["frozen"]})

    name = Path(os.path.abspath(folder)).name
    if format == "piper":
        name = name.removesuffix(".onnx") or "voice"
    sample = _spoken_sample(model) if isinstance(model, TTSModel) else None
    # Before any LoRA is merged.
    card = model_card(model, name, "adapter" if adapter else format, sample is not None, lost)
    if not adapter:
        model = model.merge_lora()
    last = {"audiocraft": LM_FILE, "piper": f"{name}.onnx"}.get(format, CONFIG_FILE)
    with _staged(folder, last, card) as staged:
        if format == "audiotrain":
            to_native(model, staged)
        elif format == "audiocraft":
            to_audiocraft(model, staged)
        elif format == "piper":
            to_piper(check_voice(model), staged, name)
        elif isinstance(model, ParlerTTS):
            to_parler(model, staged)
        else:
            to_transformers(model, staged)
        if sample is not None:
            audio.write(staged / SAMPLE_FILE, sample, model.sample_rate, comment=AUDIO_COMMENT)


def _write_codec(codec: Codec, folder: Path, format: str) -> None:
    if format not in ("audiotrain", "transformers"):
        raise UserError(f"A codec cannot be written in the format {format}. Use audiotrain or transformers.")
    with _staged(folder, CONFIG_FILE, codec_card(codec, Path(os.path.abspath(folder)).name, format)) as staged:
        (to_native if format == "audiotrain" else codecs.to_transformers)(codec, staged)


@contextmanager
def _staged(folder: Path, last: str, card: str) -> Iterator[Path]:
    """A folder to write the export into. `last` is the file that makes the export loadable, so it arrives last."""
    try:
        with staged_folder(folder, last) as staged:
            yield staged
            write_text(staged / CARD_FILE, card)
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot write {folder}: {first_line(error)}. Free some space.") from error


def _spoken_sample(voice: TTSModel) -> np.ndarray | None:
    """The audio for the model card, or None if the voice cannot read the sample's text."""
    try:
        with evaluating(voice), console.muted(), console.collect_warnings():  # The voice may be in training.
            return voice.generate(sample_text(voice), seed=0, duration=LONGEST_SAMPLE)
    except UserError:
        return None
