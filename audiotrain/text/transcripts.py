"""From what people write to the symbols that a speech model reads, alike in training and in generating."""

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
from audiotrain.text.lexicon import LexiconSource, Speller, Spoken, read_lexicon, refuse_ipa
from audiotrain.text.phonemes import RULES, VOWELS, as_espeak_writes, is_ipa, phonemize, tidy_ipa, unreadable_words
from audiotrain.utils.errors import UserError

# Where a long text may be cut, best first: sentences, clauses, words, and at last anywhere but before a mark.
BREAKS = [
    re.compile(r"""(?<=[.!?।؟])\s+|(?<=[.!?]["')])\s+|(?<=[。！？])"""),
    re.compile(r"(?<=[,;:،])\s+|(?<=[，；、])"),
    re.compile(r"\s+"),
    re.compile(r"(?<=.)(?=\w)"),
]


@disk_cached
def language_of(clips: Sequence[Clip], otherwise: str = "en") -> str:
    """The commonest value of the clips' language or locale column."""
    stated = (clip.tags.get("language") or clip.tags.get("locale") for clip in clips)
    counts = Counter(language.lower() if language.isupper() else language for language in stated if language)
    language = max(counts, key=lambda language: counts[language], default=otherwise)
    if language.lower() == "english":
        return "en"
    return language


def spell_out(text: str, language: str = "en", lexicon: LexiconSource | None = None) -> str:
    """The words that a voice is given for a text. `lexicon` is a file or a dict, and its IPA shows between slashes."""
    if not isinstance(text, str):
        raise UserError(f"spell_out takes one text, not a {type(text).__name__}. For several, call it for each.")
    stretches = Speller(language, read_lexicon(lexicon))(text)
    return "".join(f"/{stretch.text}/" if stretch.is_ipa else stretch.text for stretch in stretches)


@disk_cached_texts
def to_symbols(
    texts: Sequence[str],
    language: str,
    phonemes: bool,
    cache: Path | None = None,
    lexicon: Mapping[str, str] | None = None,
    rules: int = RULES,
) -> list[str]:
    """Each text spelled out, as letters or as phonemes. `rules` is the version of the phoneme rules."""
    lexicon = lexicon or {}
    speller = Speller(language, lexicon)
    scripts = [speller(text) for text in texts]
    if not phonemes:
        refuse_ipa(lexicon, language)
        return [stretches[0].text for stretches in scripts]

    if language_named(language).code == "en":
        scripts = [_with_possessives_in_ipa(stretches) for stretches in scripts]
    all_words = [words for stretches in scripts for words in _words_in_context(stretches)]
    all_phonemes = iter(phonemize(all_words, language, cache, rules))
    symbols = [_joined(stretches, all_phonemes, language) for stretches in scripts]
    if rules < RULES:
        return symbols
    return [tidy_ipa(text) if is_ipa(text) else made for text, made in zip(texts, symbols, strict=True)]


def words_without_phonemes(texts: Iterable[str], language: str, lexicon: Mapping[str, str]) -> list[list[str]]:
    """For each text, the words that eSpeak cannot read and that the lexicon does not respell."""
    speller = Speller(language, lexicon)
    spelled = ([] if is_ipa(text) else speller(text) for text in texts)
    return [unreadable_words(" ".join(part.text for part in parts if not part.is_ipa), language) for parts in spelled]


@disk_cached_texts
def as_prose(texts: Sequence[str], language: str, lexicon: Mapping[str, str]) -> list[str]:
    """Each text spelled out, with its capitals, for a model that has read books."""
    refuse_ipa(lexicon, language)
    speller = Speller(language, lexicon, keep_case=True)
    return [speller(text)[0].text for text in texts]


def _with_possessives_in_ipa(stretches: list[Spoken]) -> list[Spoken]:
    """Alone, the "'s" after an entry's IPA would be read as the letter."""
    stretches = list(stretches)
    for index in range(1, len(stretches), 2):
        ipa = stretches[index].text
        after = stretches[index + 1].text
        if not re.match(r"'s\b", after):
            continue
        if ipa.endswith(tuple("szʃʒʧʤ")):
            ending = "ɪz"
        elif ipa.endswith(tuple("ptkfθ")):
            ending = "s"
        else:
            ending = "z"
        stretches[index] = Spoken(ipa + ending, is_ipa=True)
        stretches[index + 1] = Spoken(after.removeprefix("'s"))
    return stretches


def _words_in_context(stretches: list[Spoken]) -> Iterator[str]:
    """Each stretch of words. One before IPA ends in a stand-in for that, or its "the" or "a" would be stressed."""
    for words, ipa in zip(stretches[:-1:2], stretches[1::2], strict=True):
        starts_with_vowel = ipa.text.lstrip("ˈˌ'").startswith(tuple(VOWELS))
        yield words.text + (" ata" if starts_with_vowel else " tata")
    yield stretches[-1].text


def _joined(stretches: list[Spoken], phonemes: Iterator[str], language: str) -> str:
    """A text's symbols. `phonemes` gives those of `_words_in_context`."""
    parts = []
    for index, stretch in enumerate(stretches):
        if stretch.is_ipa:
            parts.append(as_espeak_writes(stretch.text, language))
            continue
        symbols = next(phonemes)
        if index < len(stretches) - 1:
            symbols = symbols.rpartition(" ")[0]
        space_before = " " if not re.match(r"[.,?!;:)\"]", stretch.text) else ""
        space_after = " " if not stretch.text.endswith(("(", '"', "¿", "¡")) else ""
        parts.append(space_before + symbols + space_after)
    return unicodedata.normalize("NFC", " ".join("".join(parts).split()))


def split_text(text: str, max_symbols: int, level: int = 0) -> list[str]:
    """Pieces of at most `max_symbols` that hold all of a text, cut at the best of `BREAKS[level:]` there are."""
    if len(text) <= max_symbols or level == len(BREAKS):
        return [text]
    # Pieces of even length, so that the last is not a stray word.
    fewest_pieces = math.ceil(len(text) / max_symbols)
    even_length = len(text) / fewest_pieces

    breaks = {match.end() for match in BREAKS[level].finditer(text)}
    ends = sorted((breaks - {0}) | {len(text)})
    spans = []
    start = 0
    for end, next_end in pairwise(ends):
        next_would_overflow = len(text[start:next_end].strip()) > max_symbols
        if end - start >= even_length or next_would_overflow:
            spans.append(text[start:end])
            start = end
    spans.append(text[start:])

    pieces = []
    for span in spans:
        pieces += split_text(span.strip(), max_symbols, level + 1)
    return [piece for piece in pieces if piece]
