"""Speech: whole clips, each under the words that it says, and an end token."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from audiotrain.corpus.audit import Limits
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, disk_cached, seconds_of, texts_of
from audiotrain.tasks.base import EvaluationData, Judges, Task, grow_vocabulary_for
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.console import count
from audiotrain.utils.errors import UserError, listing

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from audiotrain.codec.base import Codec
    from audiotrain.config.settings import Settings
    from audiotrain.data.batches import Batch
    from audiotrain.metrics.base import Metric
    from audiotrain.models.pace import SpeechProfile
    from audiotrain.models.voice import TTSModel
    from audiotrain.nn.conditioners.conditioner import Conditioner
    from audiotrain.nn.conditioners.prompts import Prompt
    from audiotrain.nn.config import TransformerConfig
    from audiotrain.text.checks import PhoneCount
    from audiotrain.text.language import Script

AnyVoice = TypeVar("AnyVoice", bound="TTSModel")

DEFAULT_ASR = "openai/whisper-base"
TEXTS_SAMPLED = 1000
MAX_UNREADABLE_SHARE = 0.1  # Of the transcripts.
HOURS_TO_LEARN_TO_READ = 5  # Attention finds no alignment in much less.


class Speech(Task[AnyVoice]):
    name = "speech"
    solvers = "solver=tts or solver=tts/mini"
    default_label = "speaker"
    finetuning_adds_labels = True
    text_holds_at_any_speed = True
    whole_clips = True
    evaluation_uses_training_audio = False
    held_out_overrides = ("solver=tts", "datasource.max_duration=600")

    def limits(self, settings: Settings) -> Limits:
        source = settings.datasource
        # Speech is never cut under its transcript, so a clip must fit in a segment.
        longest = source.max_duration or settings.dataset.segment_duration
        return Limits(source.min_duration, longest, source.max_dropped, transcripts=True)

    def review(self, settings: Settings, corpus: Corpus, old_run: bool = False) -> Corpus:
        notes = [*corpus.notes, *([] if old_run else self.review_language(settings, corpus.clips))]
        seconds = seconds_of(corpus.part("train"))
        if not settings.init_from and 0 < seconds < HOURS_TO_LEARN_TO_READ * 3600:
            notes.append(
                "from so little audio this solver seldom learns to read new sentences, and solver=tts/voice does"
            )
        return replace(corpus, notes=notes)

    def review_language(self, settings: Settings, clips: Sequence[Clip]) -> list[str]:
        """Refuse transcripts that the language would misread, and return notes on the choices that were made."""
        language = language_for(settings, clips)
        if not settings.init_from:
            return _check_transcripts(
                settings, clips, language, self.reads_phonemes(settings, clips), _lexicon(settings)
            )
        if _stated_language(settings, clips):  # The rest depends on the base model, so `adapt_to_text` checks it.
            _refuse_other_language(settings, clips, language)
        return []

    def reads_phonemes(self, settings: Settings, clips: Sequence[Clip]) -> bool:
        return settings.speech.phonemes

    def rare_sounds(self, settings: Settings, clips: Sequence[Clip]) -> list[PhoneCount] | None:
        from audiotrain.text import checks
        from audiotrain.text.lexicon import refuse_ipa

        language = language_for(settings, clips)
        if not self.reads_phonemes(settings, clips):
            refuse_ipa(_lexicon(settings), language)  # As training would.
            return None
        return checks.rare_sounds(list(self.training_texts(settings, clips)), language)

    def training_texts(self, settings: Settings, clips: Sequence[Clip]) -> Iterable[str]:
        from audiotrain.text.phonemes import RULES

        return self.symbols(settings, clips, RULES)

    def symbols(self, settings: Settings, clips: Sequence[Clip], phoneme_rules: int) -> Sequence[str]:
        from audiotrain.text.transcripts import to_symbols

        texts = texts_of(clips)
        cache = cache_folder(settings.cache.path)
        phonemes = self.reads_phonemes(settings, clips)
        return to_symbols(texts, language_for(settings, clips), phonemes, cache, _lexicon(settings), phoneme_rules)

    def speech_profile(self, settings: Settings, clips: Sequence[Clip], texts: Iterable[str]) -> SpeechProfile:
        """What a new voice keeps of its data and settings. `texts` is what `training_texts` gave."""
        from audiotrain.models.pace import SpeechProfile

        phonemes = self.reads_phonemes(settings, clips)
        measured = SpeechProfile.measure(
            clips, texts if isinstance(texts, Sequence) else list(texts), language_for(settings, clips), phonemes
        )
        return replace(measured, lexicon=_lexicon(settings))

    def new_model(
        self,
        settings: Settings,
        codec: Codec,
        conditioner: Conditioner,
        size: TransformerConfig,
        clips: Sequence[Clip],
        texts: Iterable[str],
    ) -> AnyVoice:
        from audiotrain.models.voice import TTSModel
        from audiotrain.nn.decoding import Sampling
        from audiotrain.nn.lm import LanguageModel

        speech = settings.speech
        ctc_symbols = _ctc_symbols(settings, conditioner)
        lm = LanguageModel(
            size, codec.codebooks, codec.codebook_size, conditioner.needs_cross_attention, speech.end_token, ctc_symbols
        )
        speaking = self.speech_profile(settings, clips, texts)
        return cast(AnyVoice, TTSModel(codec, conditioner, lm, window=1, sampling=Sampling(), speaking=speaking))

    def fixed_settings(self, model: AnyVoice) -> dict[str, Any]:
        return {"speech.phonemes": model.speaking.phonemes, "speech.end_token": model.lm.end_token}

    def adapt_to_text(self, settings: Settings, model: AnyVoice, clips: Sequence[Clip]) -> list[str]:
        from audiotrain.models.pace import SpeechProfile
        from audiotrain.text.lexicon import merge_lexicons
        from audiotrain.text.phonemes import RULES

        if settings.datasource.default_caption and self.takes_labels:
            raise UserError(
                f"datasource.default_caption describes a voice for Parler-TTS, and {settings.init_from} is none."
            )
        old = model.speaking
        language = language_for(settings, clips, otherwise=old.language)
        lexicon = merge_lexicons(old.lexicon, _lexicon(settings))
        changes = _check_transcripts(settings, clips, language, old.phonemes, lexicon)
        model.speaking = replace(old, language=language, lexicon=lexicon, phoneme_rules=RULES)
        texts = self.texts_as_read(settings, model, clips)
        new = SpeechProfile.measure(clips, texts, language, old.phonemes)
        # The new speakers come first, so that the commonest of them is the one who speaks by default.
        earlier_paces = {speaker: pace for speaker, pace in old.paces.items() if speaker not in new.paces}
        longest = max(old.longest, new.longest)
        model.speaking = replace(model.speaking, paces=new.paces | earlier_paces, longest=longest)

        if language != old.language:
            changes.append(f"the language changes from {old.language} to {language}")
        changes += grow_vocabulary_for(model, texts)
        changes += _adapt_ctc_head(settings, model)
        return changes

    def texts_as_read(self, settings: Settings, model: AnyVoice, clips: Sequence[Clip]) -> Sequence[str]:
        return model.symbols(texts_of(clips), cache_folder(settings.cache.path))

    def refresh_text(self, settings: Settings, model: AnyVoice) -> list[str]:
        from audiotrain.text.lexicon import merge_lexicons

        old = model.speaking.lexicon
        # The entries that came with a base model are in no file.
        new = merge_lexicons(old if settings.init_from else {}, _lexicon(settings))
        model.speaking = replace(model.speaking, lexicon=new)
        changed = [written for written in old | new if old.get(written) != new.get(written)]
        return [f"lexicon: {listing(changed)}"] if changed else []

    def describe_text(self, model: AnyVoice, clips: Sequence[Clip]) -> str | None:
        unit = "phoneme symbol" if model.speaking.phonemes else "character"
        line = f"transcripts in language {model.speaking.language}, as {count(len(model.tokenizer.symbols), unit)}"
        if model.speaking.lexicon:
            line += f", with a lexicon of {count(len(model.speaking.lexicon), 'word')}"
        return line

    def transcripts(self, model: AnyVoice, texts: Sequence[str], cache: Path) -> Sequence[str] | None:
        return model.symbols(texts, cache)

    def losses(self, model: AnyVoice, batch: Batch) -> dict[str, Tensor]:
        context = model.conditioner(batch.conditions)
        cross_entropy, ctc = model.lm.losses(batch.tokens, context, batch.transcripts)
        if model.lm.ctc_symbols:
            return {"ce": cross_entropy, "ctc": ctc}
        return {"ce": cross_entropy}

    def sample_pictures(self, model: AnyVoice, prompt: Prompt, tokens: Tensor) -> dict[str, np.ndarray]:
        from audiotrain.report import pictures

        return {"attention": pictures.attention(model.alignment(prompt, tokens))}

    def text_to_type(self, prompt: Prompt, clip: Clip | None) -> str:
        if clip:
            return clip.text  # As written, and not as the model's symbols.
        return prompt.text or "TEXT"

    def measure(
        self, model: AnyVoice, data: EvaluationData, judges: Judges, metrics: Sequence[Metric], limit: int, seed: int
    ) -> dict[str, Any]:
        from audiotrain.metrics import speech
        from audiotrain.metrics import speech as intelligibility

        listener = intelligibility.EvaluationASR(judges.asr or DEFAULT_ASR, model.speaking.language, model.device)
        return speech.evaluate(model, data.held_out, listener, limit, seed, metrics, data.trained_on, data.text_file)


def language_for(settings: Settings, clips: Sequence[Clip], otherwise: str = "en") -> str:
    """The one that is set, that the clips state, or that their script settles."""
    from audiotrain.text.language import is_written_in

    stated = _stated_language(settings, clips)
    if stated:
        return stated
    script = _script(clips)
    if script and script.language and settings.datasource.guess.language and not is_written_in(otherwise, script):
        return script.language
    return otherwise


def _check_transcripts(
    settings: Settings, clips: Sequence[Clip], language: str, phonemes: bool, lexicon: dict[str, str]
) -> list[str]:
    """Refuse transcripts that would be misread. The result is notes on how they are read."""
    from audiotrain.text.phonemes import is_ipa, why_unreadable
    from audiotrain.text.transcripts import words_without_phonemes

    _refuse_other_language(settings, clips, language)
    notes = _review_language_column(settings, clips, language, phonemes)
    script = _script(clips)
    if script and language == script.language and not _stated_language(settings, clips):
        notes.append(f"the language is taken as {language}, from the {script.name} script (speech.language overrides)")

    texts = _sampled_texts(clips)
    if 2 * sum(map(is_ipa, texts)) > len(texts):
        if phonemes:
            later = f"other text is turned into phonemes of language {language} (speech.language)"
        else:
            later = "the voice will read only IPA. With speech.phonemes=true it also reads ordinary text"
        notes.append(f"the transcripts are IPA and are used as they are; {later}")

    unreadable = [words for words in words_without_phonemes(texts, language, lexicon) if words] if phonemes else []
    if unreadable:
        cause = why_unreadable([words[0] for words in unreadable], language)
        if len(unreadable) > MAX_UNREADABLE_SHARE * len(texts):
            raise UserError(
                f"{cause}. Or train from scratch with speech.phonemes=false, so that the voice reads letters."
            )
        notes.append(cause)
    return notes


def _refuse_other_language(settings: Settings, clips: Sequence[Clip], language: str) -> None:
    from audiotrain.text.language import check_language

    check_language(language)
    is_stated = bool(_stated_language(settings, clips))
    if is_stated and not settings.datasource.guess.language:
        return
    found = _other_language(clips, language)
    if found is None:
        second = None if is_stated else _second_language(clips, language)
        if second:
            raise UserError(
                f"Many transcripts {second}, but the voice's one language is {language}, so they would be "
                f"mispronounced. Move those clips out, or set speech.language={language} to read them all that way."
            )
        return
    if settings.speech.language:
        origin = "speech.language is"
    elif is_stated:
        origin = "the data's language column says"
    elif settings.init_from:
        origin = f"no language is given, and that of {settings.init_from} is"
    else:
        origin = "no language is given, and the default is"
    fix = f"speech.language={found['code']}" if found["code"] else "speech.language to their language's code"
    raise UserError(
        f"The transcripts {found['evidence']}, but {origin} {language}, so they would be mispronounced. Set {fix}.",
        f"If they really are in {language}, set speech.language={language} datasource.guess.language=false.",
    )


def _review_language_column(settings: Settings, clips: Sequence[Clip], language: str, phonemes: bool) -> list[str]:
    from audiotrain.text.language import language_named

    code = language_named(language).code
    others = [other for other in _tagged_languages(clips) if other and language_named(other).code != code]
    if not others or settings.speech.language:
        return []
    if phonemes:
        raise UserError(
            f"A voice has one language, but the language column has {listing(others)} beside {language}. "
            f"Leave those clips out, or set speech.language={language} to pronounce them all as {language}."
        )
    return [f"a voice has one language, so numbers in the clips in {listing(others)} are spelled out in {language}"]


@disk_cached
def _other_language(clips: Sequence[Clip], language: str) -> dict[str, str] | None:
    from audiotrain.text.checks import other_language

    found = other_language(_sampled_texts(clips), language)
    return found._asdict() if found else None


@disk_cached
def _second_language(clips: Sequence[Clip], language: str) -> str:
    from audiotrain.text.checks import second_language

    found = second_language(_sampled_texts(clips), language)
    return found.evidence if found else ""


@disk_cached
def _tagged_languages(clips: Sequence[Clip]) -> list[str]:
    return sorted({clip.tags["language"].lower() for clip in clips if "language" in clip.tags})


def _stated_language(settings: Settings, clips: Sequence[Clip]) -> str:
    from audiotrain.text.transcripts import language_of

    return settings.speech.language or language_of(clips, otherwise="")


def _script(clips: Sequence[Clip]) -> Script | None:
    from audiotrain.text.language import script_of

    return script_of(_sampled_texts(clips))


def _sampled_texts(clips: Sequence[Clip]) -> list[str]:
    return [clip.text for clip in clips[:: max(len(clips) // TEXTS_SAMPLED, 1)]]


def _lexicon(settings: Settings) -> dict[str, str]:
    from audiotrain.text.lexicon import read_lexicon

    return read_lexicon(settings.speech.lexicon)


def _ctc_symbols(settings: Settings, conditioner: Conditioner) -> int:
    """How many symbols the CTC head must tell apart, or 0 for no head."""
    if not settings.speech.ctc_weight or conditioner.text is None:
        return 0
    return len(conditioner.text.tokenizer)  # type: ignore[arg-type]


def _adapt_ctc_head(settings: Settings, model: TTSModel) -> list[str]:
    from audiotrain.nn.growth import resize_ctc

    before = model.lm.ctc_symbols
    after = _ctc_symbols(settings, model.conditioner)
    if after == before:
        return []
    resize_ctc(model.lm, after)
    if not after:
        change = "then removed"
    elif before:
        change = "grown"
    else:
        change = "new"
    return [f"{change}: the head for speech.ctc_weight={settings.speech.ctc_weight:g}"]
