"""Checks on a dataset's transcripts: whether they are in the stated language, and which phones they lack.

The language is checked first by script, and then with py3langid's byte n-gram model.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import regex
from babel import Locale
from babel.dates import get_day_names, get_month_names

from audiotrain.text.language import Language, any_of, is_written_in, language_named, script_of, scripts_of_language
from audiotrain.text.numbers import in_words
from audiotrain.text.phonemes import is_ipa, phones_of_word
from audiotrain.utils import console

WORD = regex.compile(r"[\p{L}\p{M}]+")
MIN_DISTINCT_WORDS = 10  # Fewer are not enough evidence.
PASSAGE_WORDS = 40
# A passage contradicts a language below this probability. Close relatives of the true language score higher.
MAX_PROBABILITY = 1e-4
CONTRADICTING_SHARE = 0.75  # The share of the passages that must contradict the language.
ROMANISED_PROBABILITY = 0.99  # Latin text must be this clearly another language, or it may only be romanised.
MIN_TEXT_WORDS = 4  # Shorter texts are not classified one by one.
MIN_FOREIGN_TEXTS = 5
MIN_FOREIGN_SHARE = 0.1  # Of the texts that are classified.
READ_FROM_STANDARD_CHINESE = ("yue", "wuu")
NO_LANGUAGE = "zxx"
ENGLISH = Locale("en")
MODEL_CODES = {"nb": "no", "fil": "tl", "kok": "gom", "gn": "gug", "ki": "kik"}  # py3langid's codes, where not CLDR's.


class Mismatch(NamedTuple):
    evidence: str  # Completes the sentence "The transcripts ...".
    code: str  # The transcripts' likely language, or "" if that is unclear.


def other_language(texts: Sequence[str], language: str) -> Mismatch | None:
    """Evidence that the texts are not in `language`. None if they may be, or if that cannot be decided."""
    texts = [text for text in dict.fromkeys(texts) if not is_ipa(text)]
    script = script_of(texts)
    if script is None:
        return None
    # Classify passages of equal length. Capitalised words are left out, since they may be names.
    words = [word.lower() for text in texts for word in WORD.findall(text) if text.isupper() or not word[0].isupper()]
    rankings = []
    if len(set(words)) >= MIN_DISTINCT_WORDS:
        length = math.ceil(len(words) / math.ceil(len(words) / PASSAGE_WORDS))
        rankings = [_identifier().rank(" ".join(words[at : at + length])) for at in range(0, len(words), length)]
    totals: Counter[str] = Counter()
    for ranking in rankings:
        totals.update(dict(ranking[:1]))
    likeliest = next((code for code, total in totals.items() if 2 * total > len(rankings) and code != NO_LANGUAGE), "")
    if not is_written_in(language, script):
        return Mismatch(f"are in {script.name} script", likeliest or script.language or "")

    code = _model_code(language)
    if not rankings or code in READ_FROM_STANDARD_CHINESE or code not in _identifier().labels:
        return None
    is_usual_script = not set(scripts_of_language(language)[:1]).isdisjoint(script.codes)
    if not is_usual_script and script.name != "Latin":
        return None  # The model has seen the language only in its usual script.
    contradicting = [
        ranking
        for ranking in rankings
        if dict(ranking)[code] < MAX_PROBABILITY
        and ranking[0][0] != NO_LANGUAGE
        and (is_usual_script or ranking[0][1] > ROMANISED_PROBABILITY)
    ]
    if len(contradicting) < CONTRADICTING_SHARE * len(rankings):
        return None
    return Mismatch(f"look like {ENGLISH.languages.get(likeliest, likeliest) or 'another language'}", likeliest)


def second_language(texts: Sequence[str], language: str) -> Mismatch | None:
    """Evidence that a sizeable minority of the texts are in one other language, or None."""
    code = _model_code(language)
    judged = [text for text in dict.fromkeys(texts) if len(WORD.findall(text)) >= MIN_TEXT_WORDS and not is_ipa(text)]
    foreign = defaultdict(list)
    for text in judged:
        ranking = _identifier().rank(text.lower())
        if dict(ranking).get(code, 1) < MAX_PROBABILITY:
            foreign[ranking[0][0]].append(text)
    other, examples = max(foreign.items(), key=lambda item: len(item[1]), default=("", []))
    if other == NO_LANGUAGE or len(examples) < max(MIN_FOREIGN_TEXTS, MIN_FOREIGN_SHARE * len(judged)):
        return None
    return Mismatch(f"look like {ENGLISH.languages.get(other, other)}, such as {examples[0]!r}", other)


def _model_code(language: str) -> str:
    code = language_named(language).code
    return MODEL_CODES.get(code, code)


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


MIN_PHONE_COUNT = 5  # A phone that occurs fewer times is rare.
MIN_EXAMPLE_WORDS = 3  # A phone in fewer of CLDR's words may occur only in foreign names.


class PhoneCount(NamedTuple):
    phone: str  # In IPA, as eSpeak writes it.
    times: int  # Occurrences in the transcripts.
    example: str  # A word with this phone.


def rare_sounds(transcripts: Sequence[str], language: str) -> list[PhoneCount] | None:
    """The language's phones that are rare in IPA transcripts, rarest first. None if its phones are unknown."""
    examples = inventory(language)
    if not examples:
        console.warn(f"there is no list of words in language {language}, so its sounds are not checked.")
        return None
    counts = Counter(chain.from_iterable(sounds_in(transcripts, language)))
    rare = sorted((counts[phone], phone) for phone in examples if counts[phone] < MIN_PHONE_COUNT)
    return [PhoneCount(phone, times, examples[phone]) for times, phone in rare]


def sounds_in(transcripts: Iterable[str], language: str) -> Iterator[list[str]]:
    """For each IPA transcript, its phones that are in the language's `inventory`, in order."""
    return map(re.compile(any_of(inventory(language))).findall, transcripts)


@cache
def inventory(language: str) -> dict[str, str]:
    """Map each phone of a language to an example word. The words are CLDR's, so some languages have none."""
    known = language_named(language)
    if known.locale.language != known.code:
        return {}
    # Where CLDR has no translation, it has the English word.
    untranslated = set() if known.code == "en" else set(_words(language_named("en")))
    words_by_phone = defaultdict(list)
    for word in _words(known):
        if word in untranslated:
            continue
        for phone in dict.fromkeys(phones_of_word(word, language)):
            words_by_phone[phone].append(word)
    # Related words, such as Kyrgyzstan and Kyrgyzstani, count once.
    stems = {phone: {word[:4].lower() for word in words} for phone, words in words_by_phone.items()}
    return {phone: words[0] for phone, words in words_by_phone.items() if len(stems[phone]) >= MIN_EXAMPLE_WORDS}


def _words(language: Language) -> list[str]:
    """CLDR's words in a language. Everyday words come first, because the first word with a phone is its example."""
    locale = language.locale
    numbers = [*range(21), *range(30, 101, 10), 1000] if language.rules else []
    phrases = chain(
        (in_words(number, language) for number in numbers),
        get_day_names("wide", "stand-alone", locale).values(),
        get_month_names("wide", "stand-alone", locale).values(),
        (names.get("long", "") for names in locale.unit_display_names.values()),
        *(names.values() for names in (locale.territories, locale.scripts, locale.currencies)),
    )
    words = dict.fromkeys(re.findall(r"[^\s,()/-]+", " ".join(phrases)))
    shortest = 3 if language.space else 1  # Shorter words, and those in capitals, are abbreviations.
    return [word for word in words if len(word) >= shortest and not (word.isupper() or re.search(r"[\d.{&'’]", word))]
