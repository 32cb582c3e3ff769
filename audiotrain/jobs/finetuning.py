"""`init_from`: from a trained model to one that is ready for new data, with an account of every change."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from hydra.utils import get_object

from audiotrain import console
from audiotrain.bundle.base import Bundle
from audiotrain.bundle.pace import Speaking
from audiotrain.bundle.voice import Voice
from audiotrain.cache_store import cache_folder
from audiotrain.codec.base import fingerprint_of
from audiotrain.config.inherited import demanded
from audiotrain.config.keys import Config, flatten, is_speech
from audiotrain.corpus.clip import Clip
from audiotrain.errors import UserError, listing
from audiotrain.jobs.loading import merged, open_model
from audiotrain.jobs.models import labels_of
from audiotrain.jobs.sources import as_list
from audiotrain.model.growth import grow_labels, grow_vocabulary, resize_ctc
from audiotrain.model.lora import add_lora
from audiotrain.pretrained import public_name
from audiotrain.text.captions import caption
from audiotrain.text.transcripts import language_of


def inherited_model(config: Config, clips: Sequence[Clip]) -> Bundle:
    model = merged(open_model(config["init_from"]))
    _check_fit(config, model)
    origin, before = model.origin, {name: tensor.shape for name, tensor in model.state_dict().items()}
    step = f" of step {origin['step']:,}" if "step" in origin else ""
    console.say(
        f"Start      loaded all {len(before)} tensors of {config['init_from']} ({origin['weights']} weights{step})"
    )
    lines = ["its size, codec, text encoder and vocabulary are kept; the steps, optimizer and schedule are new"]
    torch.manual_seed(config["seed"])
    lines += _fit_text(config, model, clips) + _fit_labels(config, model, clips)
    model.lm.set_dropout(config["transformer_lm"]["dropout"])
    if rank := config["lora"]["rank"]:
        state, alpha = model.state_dict(), config["lora"]["alpha"] or 2 * rank
        # Tables that have grown train in full. The CTC head is no part of what a model says.
        frozen = {n: t for n, t in state.items() if before.get(n) == t.shape and not n.startswith("lm.ctc.")}
        add_lora(model.lm.transformer.blocks, rank, alpha)
        model.adapter = {"rank": rank, "alpha": alpha, "source": origin["source"], "frozen": sorted(frozen)}
        model.adapter["fingerprint"] = fingerprint_of(frozen)
        lines.append(f"new: LoRA of rank {rank} on every matrix of the transformer's blocks, which stay frozen")
    for line in lines:
        console.say(f"           {line}")
    return model


def freeze(model: Bundle, patterns: Any) -> None:
    """Stop training a LoRA's base, and the weights whose names match a pattern."""
    weights = dict(model.named_parameters())
    chosen = set(model.adapter["frozen"] if model.adapter else ())
    for pattern in as_list(patterns):
        if not (matches := [name for name in weights if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")]):
            shown = [name for name in model.trainable() if ".blocks." not in name or ".blocks.0.up" in name]
            raise UserError(f"freeze has {pattern}, which matches no weight. Names are such as {listing(shown)}.")
        chosen.update(matches)
    for name in chosen & weights.keys():
        weights[name].requires_grad_(False)
    if not model.trainable():
        raise UserError("freeze leaves no weight to train. Take out a pattern.")


def _check_fit(config: Config, model: Bundle) -> None:
    name, codec, text = config["init_from"], model.codec, model.conditioner.text
    if isinstance(model, Voice) != is_speech(config):
        kind, solver = ("speech", "tts") if isinstance(model, Voice) else ("music", "musicgen")
        raise UserError(f"{name} is a {kind} model. Use solver={solver} or solver={solver}/mini.")
    kind_of_codec = f"{type(codec).__module__}.{type(codec).__name__}"
    has: Config = {
        "transformer_lm": asdict(model.lm.config),
        "codec": codec.settings() | {"_target_": kind_of_codec},
        "conditioners": {"description": {"model": text and text.kind} | ({text.kind: text.settings()} if text else {})},
        "speech": {"phonemes": isinstance(model, Voice) and model.speaking.phonemes, "end_token": model.lm.end_token},
    }
    has, size = flatten(has), model.lm.config
    for key, value in demanded(config).items():
        if key in ("compression_model_checkpoint", "codec.checkpoint"):
            loader = getattr(get_object(kind_of_codec), "from_pretrained", None)
            own = {k: v for k, v in codec.settings().items() if k in ("codebooks", "bandwidth")}
            fits = loader is not None and loader(value, **own).fingerprint() == codec.fingerprint()
        elif key == "codec._target_":
            fits, key, value = value.removesuffix(".from_pretrained") == kind_of_codec, "codec", "this choice"
        elif key.endswith("t5.name"):
            fits = os.path.basename(public_name(value)) == os.path.basename(has.get(key, ""))
        else:
            fits = has.get(key) == value
        if not fits:
            raise UserError(
                f"{name} has width {size.dim}, depth {size.num_layers} and the {codec.kind} codec, which "
                f"{key}={value} does not fit. Leave that out, with any model= or codec=: init_from sets them."
            )


def _fit_text(config: Config, model: Bundle, clips: Sequence[Clip]) -> list[str]:
    texts, lines = [caption(clip.text, clip.tags) for clip in clips], []
    if isinstance(model, Voice):
        old = model.speaking
        model.speaking = replace(old, language=config["speech"]["language"] or language_of(clips, old.language))
        texts = model.symbols([clip.text for clip in clips], cache_folder(config["cache"]["path"]))
        new = Speaking.measure(clips, texts, model.speaking.language, old.phonemes)
        # The new speakers come first, so that the commonest of them is the one who speaks by default.
        paces = new.paces | {name: pace for name, pace in old.paces.items() if name not in new.paces}
        model.speaking = replace(new, paces=paces, longest=max(old.longest, new.longest))
        lines += [f"the language changes from {old.language} to {new.language}"] * (old.language != new.language)
    if model.conditioner.text is None and any(texts):
        lines.append("not used: the captions, because it has no text encoder")
    if added := grow_vocabulary(model.conditioner, texts):
        lines.append(f"grown: the vocabulary, by {listing(map(repr, added))}")
    symbols = len(model.tokenizer) if isinstance(model, Voice) and config["speech"]["ctc_weight"] else 0
    if symbols != (had := model.lm.ctc_symbols):
        resize_ctc(model.lm, symbols)
        change = "grown" if had and symbols else "new" if symbols else "then removed"
        lines.append(f"{change}: the head for speech.ctc_weight={config['speech']['ctc_weight']:g}")
    return lines


def _fit_labels(config: Config, model: Bundle, clips: Sequence[Clip]) -> list[str]:
    had, lines = set(model.labels), []
    labels = {name: sorted({clip.label(name) for clip in clips} - {""}) for name in had}
    for name, values in labels_of(config, clips).items():
        if not model.conditioner.active:
            lines.append(f"not used: the label {name}, because it is unconditional")
        elif name in had or is_speech(config) or config["conditioners"]["labels"]["names"]:
            labels[name] = values
        else:  # A learned label would keep the result out of transformers.
            lines.append(f"not used: the label {name}, which conditioners.labels.names=[{name}] would add")
    added = grow_labels(model.conditioner, labels)
    return lines + [
        f"{'grown' if name in had else 'new'}: the label {name}, with {listing(added[name])}" for name in added
    ]
