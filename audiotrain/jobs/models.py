"""From a config to a new model."""

from collections.abc import Iterable, Sequence

import torch

from audiotrain import console
from audiotrain.bundle.base import Bundle
from audiotrain.bundle.composer import Composer
from audiotrain.bundle.description import CODECS
from audiotrain.bundle.pace import Speaking
from audiotrain.bundle.voice import Voice
from audiotrain.cache_store import cache_folder
from audiotrain.codec.base import Codec
from audiotrain.codec.spectral import Spectral
from audiotrain.config.keys import Config, is_speech
from audiotrain.config.targets import build
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import field_name
from audiotrain.data.fitting import fit_spectral
from audiotrain.errors import UserError, listing, suggest
from audiotrain.generation.decoding import Sampling
from audiotrain.jobs.sources import as_list
from audiotrain.model.conditioner import Conditioner
from audiotrain.model.lm import LanguageModel
from audiotrain.model.text_encoders import T5Encoder, TranscriptEncoder
from audiotrain.pretrained import public_name
from audiotrain.text.captions import caption
from audiotrain.text.transcripts import language_of, to_symbols


def new_model(config: Config, clips: Sequence[Clip]) -> Bundle:
    """An untrained model for these training clips."""
    labels = labels_of(config, clips)
    codec: Codec = build("codec", config["codec"])
    if type(codec) not in CODECS.values():
        raise UserError(f"codec._target_ makes a {type(codec).__name__}, which a stored model could not name.")
    _check_rate(config, codec)  # Before the minutes that fitting may take.
    cache, speech = cache_folder(config["cache"]["path"]), config["speech"]
    texts: Iterable[str] = (caption(clip.text, clip.tags) for clip in clips)
    if is_speech(config):
        language = speech["language"] or language_of(clips)
        texts = spoken = to_symbols([clip.text for clip in clips], language, speech["phonemes"], cache)
    torch.manual_seed(config["seed"])
    description, text = config["conditioners"]["description"], None
    if (kind := description["model"]) and any(clip.captioned for clip in clips):
        node = {name: value for name, value in description[kind].items() if name != "word_dropout"}
        text = build(f"conditioners.description.{kind}", node, captions=texts)
    if isinstance(codec, Spectral):
        fit_spectral(codec, clips, cache)
    size = build("transformer_lm", {k: v for k, v in config["transformer_lm"].items() if k != "checkpointing"})
    conditioner = Conditioner(size.dim, text, labels)
    ending, ctc_symbols = is_speech(config) and speech["end_token"], 0
    if isinstance(text, TranscriptEncoder) and speech["ctc_weight"]:
        ctc_symbols = len(text.tokenizer)
    lm = LanguageModel(size, codec.codebooks, codec.codebook_size, conditioner.active, ending, ctc_symbols)
    if config["start_from_codes"]:
        lm.start_from_codes(codec.code_vectors())
    parts = (codec, conditioner, lm, 1, Sampling())
    model = (
        Voice(*parts, Speaking.measure(clips, spoken, language, speech["phonemes"]))
        if is_speech(config)
        else Composer(*parts)
    )
    if "checkpoint" in config["codec"]:
        model.sources["codec"] = public_name(config["codec"]["checkpoint"])
    if isinstance(text, T5Encoder):
        model.sources["text encoder"] = text.name
    return model


def apply_settings(config: Config, model: Bundle) -> None:
    """What a model takes from the command, whether it is new, inherited or resumed."""
    lm, guidance = config["generate"]["lm"], config["classifier_free_guidance"]
    _check_rate(config, model.codec)
    if (config["datasource"]["max_sample_rate"] or model.sample_rate) < model.sample_rate:
        console.note(f"datasource.max_sample_rate is below the codec's {model.sample_rate} Hz, so audio is upsampled.")
    model.lm.transformer.checkpointing = config["transformer_lm"]["checkpointing"] in (True, "torch")
    model.window = model.frames(config["dataset"]["segment_duration"])
    # A model that never saw the null condition cannot be guided away from it.
    strength = guidance["inference_coef"] if guidance["training_dropout"] else 1.0
    model.sampling = Sampling(lm["temp"] if lm["use_sampling"] else 0.0, lm["top_k"], lm["top_p"], strength)


def _check_rate(config: Config, codec: Codec) -> None:
    if config["sample_rate"] not in (None, codec.sample_rate):
        raise UserError(
            f"sample_rate={config['sample_rate']} is not the codec's {codec.sample_rate}. "
            "Leave it out: audio at any rate is converted."
        )


def labels_of(config: Config, clips: Sequence[Clip]) -> dict[str, list[str]]:
    given = config["conditioners"]["labels"]["names"]
    labels = {}
    for name in ["speaker" if is_speech(config) else "artist"] if given is None else map(field_name, as_list(given)):
        if values := sorted({clip.label(name) for clip in clips} - {""}):
            labels[name] = values
        elif given is not None:
            known = sorted({tag for clip in clips for tag in clip.tags})
            raise UserError(
                f"conditioners.labels.names has {name}, which no training clip has.{suggest(name, known)} "
                f"The clips have: {listing(known) or 'no tags'}."
            )
    return labels
