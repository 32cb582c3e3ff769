"""Music: crops of any part of a clip, under a caption that describes it."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from audiotrain.corpus.audit import Limits
from audiotrain.corpus.clip import CAPTION_TAGS, Clip, Problem
from audiotrain.corpus.clip_table import Corpus, count_captioned, disk_cached, disk_cached_texts, texts_of
from audiotrain.tasks.base import EvaluationData, Judges, Task, grow_vocabulary_for
from audiotrain.text.captions import MAX_CAPTION_TOKENS, caption
from audiotrain.text.tokenizers import words
from audiotrain.utils.console import count
from audiotrain.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from audiotrain.codec.base import Codec
    from audiotrain.config.settings import Settings
    from audiotrain.data.batches import Batch
    from audiotrain.metrics.base import Metric
    from audiotrain.models.composer import MusicModel
    from audiotrain.nn.conditioners.conditioner import Conditioner
    from audiotrain.nn.conditioners.fuser import Place
    from audiotrain.nn.conditioners.prompts import Prompt
    from audiotrain.nn.config import TransformerConfig

DEFAULT_SCORER = "laion/clap-htsat-unfused"
DEFAULT_CAPTION = "my music"
CAPTIONS_TOKENIZED = 2000  # At a start, to count those that are cut.


class Music(Task["MusicModel"]):
    name = "music"
    solvers = "solver=musicgen or solver=musicgen/mini"
    default_label = "artist"
    finetuning_adds_labels = False  # A learned label would keep the result out of transformers.
    text_holds_at_any_speed = False
    whole_clips = False
    evaluation_uses_training_audio = True  # To find copies, and as the reference for distances.

    def limits(self, settings: Settings) -> Limits:
        source = settings.datasource
        return Limits(source.min_duration, source.max_duration, source.max_dropped)

    def review(self, settings: Settings, corpus: Corpus, old_run: bool = False) -> Corpus:
        problems = [Problem(path, "long caption", detail, dropped=False) for path, detail in _overlong(corpus.clips)]
        return corpus.with_problems(problems)

    def default_caption(self, settings: Settings, clips: Sequence[Clip]) -> str:
        # MusicGen's melody models have no form without a text encoder.
        needs_text = settings.conditioners.melody.use and settings.conditioners.description.model == "t5"
        return _default_caption(settings, clips, otherwise=DEFAULT_CAPTION if needs_text else "")

    def training_texts(self, settings: Settings, clips: Sequence[Clip]) -> Iterable[str]:
        return _captions_of(clips, self.default_caption(settings, clips))

    def texts_as_read(self, settings: Settings, model: MusicModel, clips: Sequence[Clip]) -> Iterable[str]:
        return _captions_of(clips, model.default_caption)

    def new_model(
        self,
        settings: Settings,
        codec: Codec,
        conditioner: Conditioner,
        size: TransformerConfig,
        clips: Sequence[Clip],
        texts: Iterable[str],
    ) -> MusicModel:
        from audiotrain.models.composer import MusicModel
        from audiotrain.models.melody_composer import MelodyModel
        from audiotrain.nn.decoding import Sampling
        from audiotrain.nn.delay import DelayPattern
        from audiotrain.nn.lm import LanguageModel

        place = _melody_place(settings, codec, conditioner)
        conditioned = conditioner.needs_cross_attention and place != "prefix"
        streams = codec.codebooks * settings.channels
        pattern = DelayPattern.staggered(streams, settings.channels)
        lm = LanguageModel(size, streams, codec.codebook_size, conditioned, delay_pattern=pattern)
        model = MusicModel(codec, conditioner, lm, window=1, sampling=Sampling())
        if conditioner.text is not None:
            model.default_caption = self.default_caption(settings, clips)
        return MelodyModel.around(model, place) if place else model

    def fixed_settings(self, model: MusicModel) -> dict[str, Any]:
        return {"speech.phonemes": False, "speech.end_token": model.lm.end_token}

    def extended(self, settings: Settings, model: MusicModel) -> tuple[MusicModel, list[str]]:
        from audiotrain.models.melody_composer import MelodyModel
        from audiotrain.nn.growth import grow_to_stereo

        changes = []
        if settings.channels > model.channels:
            grow_to_stereo(model.lm)
            changes.append("grown: to stereo, with a copy of its token tables and heads for each channel")
        if settings.conditioners.melody.use and not isinstance(model, MelodyModel):
            # A prefix would take the place of the cross-attention that it has learnt.
            model = MelodyModel.around(model, "sum")
            model.conditioner.ignore_tunes()
            changes.append(
                "new: the tune, added to each frame, which no export for transformers or AudioCraft can hold"
            )
        return model, changes

    def adapt_to_text(self, settings: Settings, model: MusicModel, clips: Sequence[Clip]) -> list[str]:
        if model.conditioner.text is not None:
            # Without a caption a clip would train only the null condition, which guidance steers away from.
            if settings.init_from:
                model.default_caption = _default_caption(settings, clips, model.default_caption or DEFAULT_CAPTION)
            return grow_vocabulary_for(model, self.texts_as_read(settings, model, clips))
        if any(self.training_texts(settings, clips)):
            return ["not used: the captions, because it has no text encoder"]
        return []

    def describe_text(self, model: MusicModel, clips: Sequence[Clip]) -> str | None:
        encoder = model.conditioner.text
        if encoder is None:
            return None
        sources = []
        if any(texts_of(clips)):
            sources.append("captions")
        tags = _caption_tags_in(clips)
        if tags:
            sources.append(f"tags ({', '.join(tags)})")
        captioned = count_captioned(clips)
        kind = "built-in" if encoder.kind == "builtin" else encoder.kind
        encoder_name = getattr(encoder, "name", f"the {kind} text encoder")
        if model.default_caption:
            default = f'the caption "{model.default_caption}" (datasource.default_caption)'
            if not captioned:
                return f"{default} on every clip, through {encoder_name}"
            encoder_name += f"; {default} on the rest"
        kinds = " and ".join(sources) or "captions"
        line = f"{kinds} on {captioned:,} of {count(len(clips), 'clip')}, through {encoder_name}"
        limit = encoder.max_tokens or math.inf
        cut = sum(len(encoder.tokenizer.encode(text)) > limit for text in _longest_captions(clips))
        at_least = "at least " if cut == CAPTIONS_TOKENIZED else ""
        return f"{line}; {at_least}{count(cut, 'caption')} cut at {limit} tokens" if cut else line

    def losses(self, model: MusicModel, batch: Batch) -> dict[str, Tensor]:
        context = model.conditioner(batch.conditions)
        return {"ce": model.lm.loss(batch.tokens, context)}

    def text_to_type(self, prompt: Prompt, clip: Clip | None) -> str:
        return prompt.text

    def measure(
        self, model: MusicModel, data: EvaluationData, judges: Judges, metrics: Sequence[Metric], limit: int, seed: int
    ) -> dict[str, Any]:
        from audiotrain.metrics import music
        from audiotrain.metrics.music import Scorer

        scorer = None
        not_measured = []
        try:
            if judges.scorer != "none":
                scorer = Scorer(judges.scorer or DEFAULT_SCORER, model.device)
        except UserError as error:
            if judges.scorer:
                raise
            not_measured.append(f"Distance and similarity need a scorer. {error}")
        scores = music.evaluate(
            model, data.held_out, data.trained_on, data.training_tokens, scorer, limit, seed, metrics
        )
        scores["not_measured"] += not_measured
        return scores


def _default_caption(settings: Settings, clips: Sequence[Clip], otherwise: str) -> str:
    given = settings.datasource.default_caption
    if given == "none" or count_captioned(clips) == len(clips):
        return ""
    return given or otherwise


def _melody_place(settings: Settings, codec: Codec, conditioner: Conditioner) -> Place | None:
    melody = settings.conditioners.melody
    if not melody.use:
        return None
    if melody.place != "auto":
        return melody.place
    is_musicgen = codec.kind == "encodec" and conditioner.text is not None and conditioner.text.kind == "t5"
    return "prefix" if is_musicgen else "sum"


@disk_cached_texts
def _captions_of(clips: Sequence[Clip], default: str) -> Iterator[str]:
    return (caption(clip.text_or(default), clip.tags) for clip in clips)


@disk_cached
def _caption_tags_in(clips: Sequence[Clip]) -> list[str]:
    present = {name for clip in clips for name in clip.tags}
    return [name for name in CAPTION_TAGS if name in present]


@disk_cached
def _overlong(clips: Sequence[Clip]) -> list[list[str]]:
    """Each path and detail. No tokenizer is loaded yet, but none makes fewer tokens than words and marks."""
    lengths = ((clip.path, len(words(text))) for clip, text in _long_captions(clips))
    return [
        [path, f"{length:,} words and marks, and only the first {MAX_CAPTION_TOKENS} tokens are used"]
        for path, length in lengths
        if length > MAX_CAPTION_TOKENS
    ]


@disk_cached
def _longest_captions(clips: Sequence[Clip]) -> list[str]:
    return heapq.nlargest(CAPTIONS_TOKENIZED, (text for _, text in _long_captions(clips)), key=len)


def _long_captions(clips: Sequence[Clip]) -> Iterator[tuple[Clip, str]]:
    """Those that are worth tokenizing, to see whether they fit. A character makes at most four tokens."""
    for clip in clips:
        if len(clip.text) + sum(map(len, clip.tags.values())) > MAX_CAPTION_TOKENS // 4:
            yield clip, caption(clip.text, clip.tags)
