"""What each model family asks of a corpus, and which clips it leaves out. `check` uses this, so it imports no torch.

A family is named as in `config.task`: music, speech or voice. Parler-TTS reads its data as speech does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from audiotrain.config.settings import Config, starts_from_base_voice
from audiotrain.corpus.audit import Limits
from audiotrain.corpus.clip import Clip, Problem
from audiotrain.corpus.clip_table import ClipTable, Corpus, disk_cached, seconds_of, texts_of
from audiotrain.corpus.rooms import with_room
from audiotrain.text import checks
from audiotrain.text.captions import MAX_CAPTION_TOKENS, caption
from audiotrain.text.language import check_language, is_written_in, language_named, script_of
from audiotrain.text.lexicon import read_lexicon, refuse_ipa
from audiotrain.text.phonemes import PUNCTUATION_RULES, RULES, has_phonemes, is_ipa, why_unreadable
from audiotrain.text.phones import phone_symbols
from audiotrain.text.tokenizers import words
from audiotrain.text.transcripts import language_of, to_symbols, words_without_phonemes
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError, listing

TEXTS_SAMPLED = 1000
QUOTED_CHARACTERS = 60
MAX_UNREADABLE_SHARE = 0.1  # Of the transcripts.
HOURS_TO_LEARN_TO_READ = 5  # With much less speech, cross-attention finds no alignment.
SCRATCH_VOICE_MINUTES = 10
VOICE_LONGEST_SECONDS = 600  # The aligner's memory grows with the square of a clip's length.
VOICE_PACKAGES = ("parselmouth",)
MISALIGNED = "words do not fit the audio"


def limits_of(config: Config) -> Limits:
    """What makes a clip usable."""
    source = config.datasource
    longest = source.max_duration
    if needs_whole_clips(config):
        longest = longest or config.dataset.segment_duration
    elif config.task == "voice":
        longest = longest or VOICE_LONGEST_SECONDS
    return Limits(source.min_duration, longest, source.max_dropped, config.task != "music", source.min_total_duration)


def needs_whole_clips(config: Config) -> bool:
    """Whether a clip must fit in one segment. Speech without an alignment cannot be cut under its transcript."""
    return config.task == "speech"


def check_installed(config: Config) -> None:
    """Raise if training will need a package that is missing."""
    if config.task != "voice":
        return
    needed = [*VOICE_PACKAGES, *(["phonemizer"] if config.speech.phonemes else [])]
    missing = [name for name in needed if not find_spec(name)]
    if missing:
        raise UserError(f'tts/voice needs {listing(missing)}. In a clone, run: pip install -e ".[voice]"')


def review_corpus(config: Config, corpus: Corpus, family: str | None = None, old_run: bool = False) -> Corpus:
    """An audited corpus, with the problems and notes that are particular to a family: by default the settings' own.

    An `old_run` stored no clip list, so its clips are chosen by the rules that it was started with.
    """
    family = family or config.task
    if family == "music":
        overlong = ((ClipTable.from_record(record), detail) for record, detail in _overlong(corpus.clips))
        problems = [Problem(clip.path, "long caption", detail, dropped=False, clip=clip) for clip, detail in overlong]
        return corpus.with_problems(problems)
    corpus = with_room(corpus, config.datasource.clean, cache_folder(config.cache.path))
    if family == "voice":
        return _without_misaligned_clips(config, corpus, old_run)

    notes = [*corpus.notes, *([] if old_run else _review_language(config, corpus.clips, family))]
    if not config.init_from and 0 < seconds_of(corpus.part("train")) < HOURS_TO_LEARN_TO_READ * 3600:
        notes.append("from so little audio this solver seldom learns to read new sentences, and solver=tts/voice does")
    return replace(corpus, notes=notes)


def rare_sounds_in(config: Config, clips: Sequence[Clip]) -> list[checks.PhoneCount] | None:
    """The phones of their language that the clips have too seldom. None if the model reads no phonemes."""
    if config.task == "music":
        return None
    language = language_for(config, clips)
    if not reads_phonemes(config, clips, config.task):
        refuse_ipa(read_lexicon(config.speech.lexicon), language)  # As training would.
        return None
    return checks.rare_sounds(list(transcript_symbols(config, clips, config.task)), language)


# Captions


def long_captions(clips: Sequence[Clip]) -> Iterator[tuple[Clip, str]]:
    """The captions that may be over the token limit. A character makes at most four tokens."""
    for clip in clips:
        if len(clip.text) + sum(map(len, clip.tags.values())) > MAX_CAPTION_TOKENS // 4:
            yield clip, caption(clip.text, clip.tags)


@disk_cached
def _overlong(clips: Sequence[Clip]) -> list[list[Any]]:
    """A clip's record and a detail for each caption that is cut. Tokens are never fewer than words and marks."""
    lengths = ((ClipTable.to_record(clip), len(words(text))) for clip, text in long_captions(clips))
    return [
        [record, f"{length:,} words and marks, and only the first {MAX_CAPTION_TOKENS} tokens are used"]
        for record, length in lengths
        if length > MAX_CAPTION_TOKENS
    ]


# Transcripts


def language_for(config: Config, clips: Sequence[Clip], otherwise: str = "en") -> str:
    """The language that is set, or else that the clips state, or else that their script settles."""
    stated = _stated_language(config, clips)
    if stated:
        return stated
    script = script_of(_sampled_texts(clips))
    if script and script.language and config.datasource.guess.language and not is_written_in(otherwise, script):
        return script.language
    return otherwise


def reads_phonemes(config: Config, clips: Sequence[Clip], family: str) -> bool:
    """Whether a new model reads phonemes. tts/voice falls back to letters for a language that eSpeak lacks."""
    return config.speech.phonemes and (family != "voice" or has_phonemes(language_for(config, clips)))


def transcript_symbols(config: Config, clips: Sequence[Clip], family: str, rules: int = RULES) -> Sequence[str]:
    """Each clip's transcript as a new model reads it. `rules` is the version of the phoneme rules."""
    language = language_for(config, clips)
    phonemes = reads_phonemes(config, clips, family)
    lexicon = read_lexicon(config.speech.lexicon)
    return to_symbols(texts_of(clips), language, phonemes, cache_folder(config.cache.path), lexicon, rules)


def check_transcripts(
    config: Config, clips: Sequence[Clip], language: str, phonemes: bool, lexicon: dict[str, str]
) -> list[str]:
    """Refuse transcripts that would be misread, and return notes on how the others are read."""
    _refuse_other_language(config, clips, language)
    notes = []
    code = language_named(language).code
    others = [other for other in _tagged_languages(clips) if other and language_named(other).code != code]
    if others and not config.speech.language:
        if phonemes:
            raise UserError(
                f"A voice has one language, but the language column has {listing(others)} beside {language}. "
                f"Leave those clips out, or set speech.language={language} to pronounce them all as {language}."
            )
        notes.append(
            f"a voice has one language, so numbers in the clips in {listing(others)} are spelled out in {language}"
        )

    texts = _sampled_texts(clips)
    script = script_of(texts)
    if script and language == script.language and not _stated_language(config, clips):
        notes.append(f"the language is taken as {language}, from the {script.name} script (speech.language overrides)")

    if 2 * sum(map(is_ipa, texts)) > len(texts):
        if phonemes:
            later = f"other text is turned into phonemes of language {language} (speech.language)"
        else:
            later = "the voice will read only IPA. With speech.phonemes=true it also reads ordinary text"
        notes.append(f"the transcripts are IPA and are used as they are; {later}")

    unreadable = [found for found in words_without_phonemes(texts, language, lexicon) if found] if phonemes else []
    if unreadable:
        cause = why_unreadable([found[0] for found in unreadable], language)
        if len(unreadable) > MAX_UNREADABLE_SHARE * len(texts):
            raise UserError(
                f"{cause}. Or train from scratch with speech.phonemes=false, so that the voice reads letters."
            )
        notes.append(cause)
    return notes


def _review_language(config: Config, clips: Sequence[Clip], family: str) -> list[str]:
    language = language_for(config, clips)
    if not config.init_from:
        phonemes = reads_phonemes(config, clips, family)
        return check_transcripts(config, clips, language, phonemes, read_lexicon(config.speech.lexicon))
    if _stated_language(config, clips):  # The rest depends on the base model, and is checked once that is loaded.
        _refuse_other_language(config, clips, language)
    return []


def _refuse_other_language(config: Config, clips: Sequence[Clip], language: str) -> None:
    check_language(language)
    is_stated = bool(_stated_language(config, clips))
    if is_stated and not config.datasource.guess.language:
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
    if config.speech.language:
        origin = "speech.language is"
    elif is_stated:
        origin = "the data's language column says"
    elif config.init_from:
        origin = f"no language is given, and that of {config.init_from} is"
    else:
        origin = "no language is given, and the default is"
    fix = f"speech.language={found['code']}" if found["code"] else "speech.language to their language's code"
    raise UserError(
        f"The transcripts {found['evidence']}, but {origin} {language}, so they would be mispronounced. Set {fix}.",
        f"If they really are in {language}, set speech.language={language} datasource.guess.language=false.",
    )


@disk_cached
def _other_language(clips: Sequence[Clip], language: str) -> dict[str, str] | None:
    found = checks.other_language(_sampled_texts(clips), language)
    return found._asdict() if found else None


@disk_cached
def _second_language(clips: Sequence[Clip], language: str) -> str:
    found = checks.second_language(_sampled_texts(clips), language)
    return found.evidence if found else ""


@disk_cached
def _tagged_languages(clips: Sequence[Clip]) -> list[str]:
    return sorted({clip.tags["language"].lower() for clip in clips if "language" in clip.tags})


def _stated_language(config: Config, clips: Sequence[Clip]) -> str:
    return config.speech.language or language_of(clips, otherwise="")


def _sampled_texts(clips: Sequence[Clip]) -> list[str]:
    return [clip.text for clip in clips[:: max(len(clips) // TEXTS_SAMPLED, 1)]]


# Alignments


def _without_misaligned_clips(config: Config, corpus: Corpus, old_run: bool) -> Corpus:
    """Leave out the clips whose words the aligner cannot find in their audio."""
    from audiotrain.labelling.alignments import align_corpus  # SciPy is slow to import.

    corpus = replace(corpus, clips=list(corpus.clips), problems=list(corpus.problems))  # All are aligned at once.
    # A test set is left whole, or a model would be judged only on the clips that its aligner accepts.
    clips = [clip for clip in corpus.clips if clip.split != "test"]
    if not clips:
        return corpus
    notes = [*corpus.notes, *([] if old_run else _review_language(config, clips, "voice"))]
    language = language_for(config, clips)
    phonemes = reads_phonemes(config, clips, "voice")
    symbols = transcript_symbols(config, clips, "voice", PUNCTUATION_RULES if old_run else RULES)
    symbols_of = dict(zip(map(id, clips), symbols, strict=True))

    # Why a clip is left out, by the clip's id.
    causes = {key: "the transcript has nothing to say" for key, text in symbols_of.items() if not phone_symbols(text)}
    if phonemes and not old_run and not config.init_from:
        lexicon = read_lexicon(config.speech.lexicon)
        unreadable = zip(clips, words_without_phonemes([clip.text for clip in clips], language, lexicon), strict=True)
        causes |= {id(clip): f"eSpeak cannot read {found[0]!r}" for clip, found in unreadable if found}
    spoken = [clip for clip in clips if id(clip) not in causes]
    cache = cache_folder(config.cache.path)
    from_base = bool(config.speech.base) and phonemes
    alignments = align_corpus(spoken, [symbols_of[id(clip)] for clip in spoken], cache, not old_run, from_base)
    causes |= {id(clip): aligned.misfit for clip, aligned in zip(spoken, alignments, strict=True) if aligned.misfit}

    is_from_scratch = not config.init_from and not starts_from_base_voice(config)
    if is_from_scratch and sum(clip.duration for clip in clips) < SCRATCH_VOICE_MINUTES * 60:
        notes.append(f"without the base voice, under {SCRATCH_VOICE_MINUTES} minutes seldom make a clear voice")
    if config.speech.phonemes and not phonemes:
        notes.append(f"eSpeak has no phonemes for {language}, so the voice reads letters")
    kept = [clip for clip in corpus.clips if id(clip) not in causes]
    problems = []
    for clip in clips:
        if id(clip) in causes:
            time = f"at {clip.start:.1f} s, " if clip.is_segment else ""
            detail = f"{time}{causes[id(clip)]}. Listen to it, and correct its transcript or speech.lexicon"
            ellipsis = "..." if len(clip.text) > QUOTED_CHARACTERS else ""
            detail += f". The transcript: {' '.join(clip.text[:QUOTED_CHARACTERS].split())}{ellipsis}"
            problems.append(Problem(clip.path, MISALIGNED, detail, clip=clip))
    return replace(corpus, clips=kept, notes=notes, reviewed=spoken).with_problems(problems)
