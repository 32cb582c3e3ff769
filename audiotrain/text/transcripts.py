"""From written text to the symbols that a speech model reads. Training and inference share this code."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import disk_cached, disk_cached_texts
from audiotrain.text.language import language_named
from audiotrain.text.lexicon import LexiconSource, Normaliser, TextSpan, read_lexicon, refuse_ipa
from audiotrain.text.markup import read_markup
from audiotrain.text.phonemes import RULES, VOWELS, as_espeak_writes, is_ipa, phonemize, tidy_ipa, unreadable_words
from audiotrain.utils.errors import UserError

# Where to split a long text, best first: sentences, clauses, words, and then before any letter.
BREAKS = [
    re.compile(r"""(?<=[.!?।؟])\s+|(?<=[.!?]["')])\s+|(?<=[。！？])"""),
    re.compile(r"(?<=[,;:،])\s+|(?<=[，；、])"),
    re.compile(r"\s+"),
    re.compile(r"(?<=.)(?=\w)"),
]


@disk_cached
def language_of(clips: Sequence[Clip], otherwise: str = "en") -> str:
    """The most frequent value of the clips' `language` or `locale` column."""
    stated = (clip.tags.get("language") or clip.tags.get("locale") for clip in clips)
    counts = Counter(language.lower() if language.isupper() else language for language in stated if language)
    language = max(counts, key=lambda language: counts[language], default=otherwise)
    return "en" if language.lower() == "english" else language


def spell_out(text: str, language: str = "en", lexicon: LexiconSource | None = None) -> str:
    """Return the words that a voice would speak for a text, with numbers written out and without its markup.

    `lexicon` is a file or a dict. The IPA of its entries appears between slashes.
    """
    if not isinstance(text, str):
        raise UserError(f"spell_out takes one text, not a {type(text).__name__}. For several, call it for each.")
    directed = read_markup(text, language)
    spans = Normaliser(language, {**read_lexicon(lexicon), **directed.lexicon})(directed.text)
    return "".join(f"/{span.text}/" if span.is_ipa else span.text for span in spans)


@disk_cached_texts
def to_symbols(
    texts: Sequence[str],
    language: str,
    phonemes: bool,
    cache: Path | None = None,
    lexicon: Mapping[str, str] | None = None,
    rules: int = RULES,
) -> list[str]:
    """Normalise each text, and convert it to IPA if `phonemes` is set. `rules` is the phoneme rules' version."""
    lexicon = lexicon or {}
    normaliser = Normaliser(language, lexicon)
    all_spans = [normaliser(text) for text in texts]
    if not phonemes:
        refuse_ipa(lexicon, language)
        return [spans[0].text for spans in all_spans]

    if language_named(language).code == "en":
        all_spans = [_with_possessives_in_ipa(spans) for spans in all_spans]
    all_words = [words for spans in all_spans for words in _words_in_context(spans)]
    all_phonemes = iter(phonemize(all_words, language, cache, rules))
    symbols = [_join_phonemes(spans, all_phonemes, language) for spans in all_spans]
    if rules < RULES:
        return symbols
    return [tidy_ipa(text) if is_ipa(text) else made for text, made in zip(texts, symbols, strict=True)]


def words_without_phonemes(texts: Iterable[str], language: str, lexicon: Mapping[str, str]) -> list[list[str]]:
    """For each text, the words that eSpeak cannot read and that the lexicon does not respell."""
    normaliser = Normaliser(language, lexicon)
    spelled = ([] if is_ipa(text) else normaliser(text) for text in texts)
    return [unreadable_words(" ".join(part.text for part in parts if not part.is_ipa), language) for parts in spelled]


@disk_cached_texts
def as_prose(texts: Sequence[str], language: str, lexicon: Mapping[str, str]) -> list[str]:
    """Normalise each text but keep its capitals, for models such as Parler-TTS that were trained on prose."""
    refuse_ipa(lexicon, language)
    normaliser = Normaliser(language, lexicon, keep_case=True)
    return [normaliser(text)[0].text for text in texts]


def _with_possessives_in_ipa(spans: list[TextSpan]) -> list[TextSpan]:
    """Move an English "'s" into the IPA before it. On its own, eSpeak would read "'s" as a letter."""
    spans = list(spans)
    for index in range(1, len(spans), 2):
        ipa, after = spans[index].text, spans[index + 1].text
        if re.match(r"'s\b", after):
            ending = "ɪz" if ipa.endswith(tuple("szʃʒʧʤ")) else "s" if ipa.endswith(tuple("ptkfθ")) else "z"
            spans[index : index + 2] = TextSpan(ipa + ending, is_ipa=True), TextSpan(after.removeprefix("'s"))
    return spans


def _words_in_context(spans: list[TextSpan]) -> Iterator[str]:
    """The word spans. Those before IPA get a dummy last word, or eSpeak would stress a final "the" or "a"."""
    for words, ipa in zip(spans[:-1:2], spans[1::2], strict=True):
        starts_with_vowel = ipa.text.lstrip("ˈˌ'").startswith(tuple(VOWELS))
        yield words.text + (" ata" if starts_with_vowel else " tata")
    yield spans[-1].text


def _join_phonemes(spans: list[TextSpan], phonemes: Iterator[str], language: str) -> str:
    """Join a text's IPA spans with `phonemes`, the phonemised `_words_in_context`, without the dummy words."""
    parts = []
    for index, span in enumerate(spans):
        if span.is_ipa:
            parts.append(as_espeak_writes(span.text, language))
            continue
        symbols = next(phonemes)
        if index < len(spans) - 1:
            symbols = symbols.rpartition(" ")[0]
        space_before = " " if not re.match(r"[.,?!;:)\"]", span.text) else ""
        space_after = " " if not span.text.endswith(("(", '"', "¿", "¡")) else ""
        parts.append(space_before + symbols + space_after)
    return unicodedata.normalize("NFC", " ".join("".join(parts).split()))


def split_text(text: str, max_symbols: int, level: int = 0) -> list[str]:
    """Split a text into chunks of at most `max_symbols`, at the best kind of break in `BREAKS[level:]`."""
    if len(text) <= max_symbols or level == len(BREAKS):
        return [text]
    even_length = len(text) / math.ceil(len(text) / max_symbols)  # So that the last chunk is not a stray word.
    breaks = {match.end() for match in BREAKS[level].finditer(text)}
    starts = [0]
    for end, next_end in pairwise(sorted((breaks - {0}) | {len(text)})):
        next_would_overflow = len(text[starts[-1] : next_end].strip()) > max_symbols
        if end - starts[-1] >= even_length or next_would_overflow:
            starts.append(end)
    parts = [text[start:end].strip() for start, end in pairwise([*starts, len(text)])]
    return [chunk for part in parts for chunk in split_text(part, max_symbols, level + 1) if chunk]
