"""Settings that each have a sound value, and cannot work together or with what is installed."""

from collections.abc import Iterator

from audiotrain.config.keys import is_speech
from audiotrain.config.settings import Settings, is_built_in_codec
from audiotrain.utils import registry
from audiotrain.utils.errors import listing, suggest

DEFAULT_CODEC_CHECKPOINT = "facebook/encodec_32khz"
# D-Adaptation multiplies the rate that it finds by optim.lr.
LOWEST_DADAM_LR = 0.05


def conflicts(settings: Settings) -> Iterator[str]:
    """A sentence or two for each conflict, with its fix."""
    yield from _model(settings)
    yield from _starting_point(settings)
    yield from _optimizer(settings)
    yield from _spectral_codec(settings)
    yield from _data(settings)
    yield from _plug_ins(settings)


def not_installed(group: str, kind: str) -> str:
    installed = registry.kinds(group)
    return (
        f"The {group.replace('_', ' ')} {kind} is not installed.{suggest(kind, installed)} Install the package that "
        f"provides it, or import the code that registers it. Installed: {listing(installed) or 'none'}."
    )


def _model(settings: Settings) -> Iterator[str]:
    description = settings.conditioners.description
    sizes = {
        "conditioners.description.builtin": description.builtin,
        "conditioners.description.transcript": description.transcript,
        "transformer_lm": settings.transformer_lm,
    }
    for key, size in sizes.items():
        if size.dim % (2 * size.num_heads):
            yield f"{key}.dim={size.dim} must be a multiple of twice {key}.num_heads={size.num_heads}."
    needs_transcripts = settings.transformer_lm.progress or settings.speech.phonemes or settings.speech.ctc_weight
    if needs_transcripts and not is_speech(settings):
        yield "transformer_lm.progress, speech.phonemes and speech.ctc_weight need transcripts. Use solver=tts."
    if settings.speech.lexicon and not is_speech(settings):
        yield "speech.lexicon is for transcripts. Use solver=tts."
    if is_speech(settings) and settings.channels != 1:
        yield "channels=2 is for music. A voice is mono, and stereo recordings are mixed down for it: leave that out."
    if is_speech(settings) and settings.conditioners.melody.use:
        yield "conditioners.melody.use is for music. Use solver=musicgen/melody, or leave it out."
    if is_speech(settings) and settings.datasource.default_caption and not settings.init_from:
        yield "datasource.default_caption is for music, or for fine-tuning a Parler-TTS. Leave it out."
    finds_alignment = settings.transformer_lm.progress or settings.speech.ctc_weight
    if finds_alignment and description.model == "phones":
        yield "transformer_lm.progress and speech.ctc_weight help to find an alignment, and tts/voice is given one."


def _starting_point(settings: Settings) -> Iterator[str]:
    if settings.lora.rank and not settings.init_from:
        yield "lora.rank adapts a trained model. Name one with init_from, such as init_from=facebook/musicgen-small."
    if settings.from_checkpoint is not None and not (settings.resume_from or settings.init_from):
        yield (
            f"from_checkpoint={settings.from_checkpoint} (--checkpoint) picks a checkpoint of a run, and no run is "
            "named. Add resume_from=RUN to continue from there, or init_from=RUN to fine-tune it."
        )


def _optimizer(settings: Settings) -> Iterator[str]:
    optim = settings.optim
    if optim.optimizer == "dadam":
        if settings.fsdp.use:
            yield "dadam needs every weight on every device, so it cannot work with fsdp.use=true. Use adamw or muon."
        if optim.lr < LOWEST_DADAM_LR:
            yield f"dadam finds its own rate, and optim.lr={optim.lr} would scale that to nothing. Set optim.lr=1."
    elif optim.lr >= 1:
        yield f"optim.lr={optim.lr} suits only dadam. For {optim.optimizer} try optim.lr=3e-4, or the default."
    if optim.patience and not settings.valid.every_steps:
        yield "optim.patience counts validations, and valid.every_steps=0 makes none. Set valid.every_steps above 0."


def _spectral_codec(settings: Settings) -> Iterator[str]:
    codec = settings.codec
    if settings.init_from or not is_built_in_codec(codec) or not codec["_target_"].endswith(".Spectral"):
        return
    if settings.compression_model_checkpoint.removeprefix("//pretrained/") != DEFAULT_CODEC_CHECKPOINT:
        yield "compression_model_checkpoint is set, but codec=spectral loads nothing. Add codec=encodec_32khz."
    if not codec.keys() >= {"hop", "window", "dimensions", "mels"}:
        yield "The spectral codec needs codec.hop, window, dimensions and mels. Choose it with codec=spectral."
    elif codec["hop"] % 2 or codec["window"] < codec["hop"] or codec["dimensions"] > 2 * codec["mels"]:
        yield "codec.hop must be even and at most codec.window, and codec.dimensions at most twice codec.mels."


def _data(settings: Settings) -> Iterator[str]:
    source = settings.datasource
    sources = len(source.train) if isinstance(source.train, list) else 1
    if source.weights is not None and (len(source.weights) != sources or not any(source.weights)):
        yield f"datasource.weights needs one weight for each of the {sources} sources, and one above 0."
    if source.max_duration and source.max_duration < source.min_duration:
        yield "datasource.max_duration is below datasource.min_duration, which leaves no clip."
    if not settings.augment.speeds:
        yield "augment.speeds needs at least one speed. For no change, set augment.speeds=[1]."


def _plug_ins(settings: Settings) -> Iterator[str]:
    if not settings.codec.keys() & {"_target_", "kind"}:
        yield "The codec has neither a kind nor a _target_. Choose one, such as codec=spectral."
    chosen = [
        ("codec.kind", "codec", settings.codec.get("kind")),
        ("conditioners.description.model", "text_encoder", settings.conditioners.description.model),
    ]
    chosen += [("evaluate.metrics", "metric", kind) for kind in settings.evaluate.metrics or []]
    for key, group, kind in chosen:
        if kind is not None and not _is_installed(group, str(kind)):
            yield f"{key} names {kind}. {not_installed(group, str(kind))}"


def _is_installed(group: str, kind: str) -> bool:
    # Ours come first, since listing the others reads the metadata of every installed package.
    return kind in registry.BUILT_IN[group] or kind in registry.plug_in_kinds(group)
