"""From settings to a new model."""

from collections.abc import Sequence

import torch

from audiotrain.codec.base import Codec
from audiotrain.config import targets
from audiotrain.config.keys import as_list
from audiotrain.config.settings import Settings
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import count_captioned, disk_cached
from audiotrain.corpus.fields import field_name
from audiotrain.data.fitting import fit_codec
from audiotrain.models.base import AudioLM
from audiotrain.nn.conditioners.conditioner import Conditioner
from audiotrain.nn.conditioners.t5 import T5Encoder
from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.decoding import Sampling
from audiotrain.tasks import TASKS
from audiotrain.training.memory import check_model_fits
from audiotrain.training.parts import check_if_plug_in, make_codec, make_text_encoder
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError, listing, suggest
from audiotrain.utils.hub import public_name


def new_model(settings: Settings, clips: Sequence[Clip]) -> AudioLM:
    """An untrained model for these training clips. Its weights follow from `settings.seed`."""
    check_model_fits(settings)
    task = TASKS[settings.task]
    labels = labels_of(settings, clips)
    torch.manual_seed(settings.seed)  # A plug-in's codec may start at random, and all ranks need the same.
    codec = make_codec(settings)
    _check_sample_rate(settings, codec)  # Before the minutes that fitting may take.
    texts = task.training_texts(settings, clips)
    fit_codec(codec, clips, cache_folder(settings.cache.path), check_if_plug_in, settings.channels)

    torch.manual_seed(settings.seed)  # Whether or not the fitted codec came from the cache.
    text_encoder = None
    has_text = count_captioned(clips) or task.default_caption(settings, clips)
    if settings.conditioners.description.model and has_text:
        text_encoder = make_text_encoder(settings, texts)
    size = transformer_config(settings)
    conditioner = Conditioner(size.dim, text_encoder, labels)
    model = task.new_model(settings, codec, conditioner, size, clips, texts)

    if settings.start_from_codes:
        model.lm.start_from_codes(codec.code_vectors())
    if "checkpoint" in settings.codec:
        model.sources["codec"] = public_name(settings.codec["checkpoint"])
    if isinstance(text_encoder, T5Encoder):
        model.sources["text encoder"] = text_encoder.name
    return model


def transformer_config(settings: Settings) -> TransformerConfig:
    node = settings.transformer_lm.as_dict()
    del node["checkpointing"]  # It is no part of the model, and may change from one start to the next.
    return targets.build("transformer_lm", node)


def apply_settings(settings: Settings, model: AudioLM) -> None:
    """What a model takes from the settings, whether it is new, inherited or resumed."""
    _check_sample_rate(settings, model.codec)
    highest_rate = settings.datasource.max_sample_rate
    if highest_rate and highest_rate < model.sample_rate:
        console.warn(f"datasource.max_sample_rate is below the codec's {model.sample_rate} Hz, so audio is upsampled.")
    model.lm.transformer.checkpointing = settings.transformer_lm.checkpointing in (True, "torch")
    segment = model.frames(settings.dataset.segment_duration)
    # Short segments save memory in a fine-tune, and the model still knows the length that it learnt before.
    model.set_window(max(segment, model.window) if settings.init_from else segment)
    model.sampling = _sampling(settings, TASKS[model.task].learns_null_condition)


def labels_of(settings: Settings, clips: Sequence[Clip]) -> dict[str, list[str]]:
    """The labels to learn an embedding for, each with the values that the clips have."""
    names = settings.conditioners.labels.names
    if names is None:
        name = TASKS[settings.task].default_label
        values = label_values(name, clips)
        return {name: values} if values else {}

    labels = {}
    for name in map(field_name, as_list(names)):
        labels[name] = label_values(name, clips)
        if not labels[name]:
            tags = sorted({tag for clip in clips for tag in clip.tags})
            raise UserError(
                f"conditioners.labels.names has {name}, which no training clip has.{suggest(name, tags)} "
                f"The clips have: {listing(tags) or 'no tags'}."
            )
    return labels


@disk_cached
def label_values(name: str, clips: Sequence[Clip]) -> list[str]:
    return sorted({clip.label(name) for clip in clips} - {""})


def _sampling(settings: Settings, learns_null_condition: bool) -> Sampling:
    options = settings.generate.lm
    guidance = settings.classifier_free_guidance
    temperature = options.temp if options.use_sampling else 0.0
    # A model that never saw the null condition cannot be guided away from it.
    strength = guidance.inference_coef if guidance.training_dropout and learns_null_condition else 1.0
    return Sampling(temperature, options.top_k, options.top_p, strength)


def _check_sample_rate(settings: Settings, codec: Codec) -> None:
    if settings.sample_rate not in (None, codec.sample_rate):
        raise UserError(
            f"sample_rate={settings.sample_rate} is not the codec's {codec.sample_rate}. "
            "Leave it out: audio at any rate is converted."
        )
