"""A codec by itself: to and from transformers' folders, out of a model, and into a model as its new decoder."""

from pathlib import Path
from typing import Any

from audiotrain.codec.base import Codec, fingerprint_of
from audiotrain.codec.pretrained import Dac, Mimi, TransformersCodec
from audiotrain.models.base import AudioLM
from audiotrain.models.description import opening
from audiotrain.utils import console, registry
from audiotrain.utils.errors import UserError
from audiotrain.utils.hub import CONFIG_FILE, public_name, transformers_quieted
from audiotrain.utils.schemas import Schema

TRANSFORMERS_KINDS = ("encodec", "dac", "mimi")  # Each is also that library's `model_type`.


class _Extras(Schema):
    """What an export adds to transformers' config, under "audiotrain"."""

    sources: dict[str, str]
    codebooks: int


def from_transformers(name: str, config: dict[str, Any]) -> Codec:
    codec = registry.lookup("codec", config["model_type"]).from_pretrained(name)
    codec.sources = {"codec": public_name(name)}
    if "audiotrain" not in config:
        return codec
    with opening(Path(name, CONFIG_FILE)):
        extras = _Extras.check(config["audiotrain"], within="audiotrain")
    codec.sources = extras.sources
    return with_codebooks(codec, extras.codebooks)


def to_transformers(codec: Codec, folder: Path) -> None:
    """Write what `AutoModel` and `AutoProcessor` read."""
    if not isinstance(codec, TransformersCodec):
        raise UserError(f"transformers has no model for the {codec.kind} codec. Leave out --format.")
    import transformers

    codec.model.config.audiotrain = {"sources": codec.sources, "codebooks": codec.codebooks}
    with transformers_quieted():
        extractor: Any = transformers.EncodecFeatureExtractor(sampling_rate=codec.sample_rate)
        if isinstance(codec, Dac):
            extractor = transformers.DacFeatureExtractor(sampling_rate=codec.sample_rate, hop_length=codec.hop)
        for part in (codec.model, extractor):
            part.save_pretrained(folder)


def codec_of(stored: AudioLM | Codec) -> Codec:
    """A model's codec takes the model's `origin`, and the licence of no other part."""
    if isinstance(stored, Codec):
        return stored
    codec = stored.codec
    codec.sources = {part: source for part, source in stored.sources.items() if part.endswith("codec")}
    codec.origin = {"weights": stored.origin["weights"], "source": stored.origin["source"]}
    return codec


def with_codebooks(codec: Codec, codebooks: int | None) -> Codec:
    if codebooks in (None, codec.codebooks):
        return codec
    if not isinstance(codec, Dac | Mimi):
        raise UserError(
            f"This {codec.kind} codec has {codec.codebooks} codebooks, and cannot use {codebooks}. "
            "Only DAC and Mimi were trained to work with fewer. Leave the number of codebooks out."
        )
    assert codebooks is not None
    changed = type(codec)(codebooks, codec.model)
    changed.sources, changed.origin = codec.sources, codec.origin
    return changed


def has_same_tokens(codec: Codec, other: Codec) -> bool:
    """Whether two codecs differ at most in their decoders, and in how many of their codebooks they use."""
    first, second = ((one.kind, one.sample_rate, fingerprint_of(one.token_weights())) for one in (codec, other))
    return first == second


def replace_decoder(model: AudioLM, tuned: Codec, name: str) -> None:
    """Give a model's codec the decoder of `tuned`, which the user calls `name`."""
    if not has_same_tokens(model.codec, tuned):
        raise UserError(
            f"{name} makes other tokens than the model's {model.codec.kind} codec, so its decoder does not fit. "
            "Make one that does with solver=compression init_from=MODEL 'freeze=[encoder,quantizer]'."
        )
    if tuned.codebooks != model.codec.codebooks:
        console.warn(
            f"{name} was fine-tuned on {tuned.codebooks} codebooks, and the model uses {model.codec.codebooks}. "
            f"A decoder that is fine-tuned with rvq.n_q={model.codec.codebooks} would suit it better."
        )
    model.codec.load_state_dict(tuned.state_dict())
    model.sources = tuned.sources | model.sources
    model.origin["decoder"] = public_name(name)
