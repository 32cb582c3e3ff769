"""Checking a language against transcripts: by their script, and then by py3langid's model of byte n-grams."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import regex
from babel import Locale

from audiotrain.text.language import language_named
from audiotrain.text.phonemes import is_ipa
from audiotrain.text.scripts import is_written_in, script_of, scripts_of_language

WORD = regex.compile(r"[\p{L}\p{M}]+")
MIN_WORDS = 10  # Distinct words. Fewer are no evidence.
PASSAGE_WORDS = 40
# A passage contradicts a language that is less likely than this. A close relative of the true language is likelier.
MAX_PROBABILITY = 1e-4
CONTRADICTING_SHARE = 0.75  # Of the passages.
SURE = 0.99  # For Latin letters, where the language has another script and may only be romanised.
MIN_TEXT_WORDS = 4  # For the language of a single text to be judged.
MIN_FOREIGN_TEXTS = 5
MIN_FOREIGN_SHARE = 0.1  # Of the texts that are judged.
READ_FROM_STANDARD_CHINESE = ("yue", "wuu")
NO_LANGUAGE = "zxx"
MODEL_CODES = {"nb": "no", "fil": "tl", "kok": "gom", "gn": "gug", "ki": "kik"}  # Where they differ from CLDR's.


class Mismatch(NamedTuple):
    evidence: str  # It follows "The transcripts".
    code: str  # Of their likely language, or empty if that is unclear.


def other_language(texts: Sequence[str], language: str) -> Mismatch | None:
    """Why the texts cannot be in this language. None if they may be, or if there is no telling."""
    texts = [text for text in dict.fromkeys(texts) if not is_ipa(text)]
    script = script_of(texts)
    if script is None:
        return None
    rankings = [_identifier().rank(passage) for passage in _passages(texts)]
    likeliest = _agreed_language(rankings)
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
        and (is_usual_script or ranking[0][1] > SURE)
    ]
    if len(contradicting) < CONTRADICTING_SHARE * len(rankings):
        return None
    if not likeliest:
        return Mismatch("look like another language", "")
    return Mismatch(f"look like {_english_name(likeliest)}", likeliest)


def second_language(texts: Sequence[str], language: str) -> Mismatch | None:
    """Another language that many of the texts are surely in, though most are not."""
    code = _model_code(language)
    judged = [text for text in dict.fromkeys(texts) if len(WORD.findall(text)) >= MIN_TEXT_WORDS and not is_ipa(text)]
    foreign = defaultdict(list)
    for text in judged:
        ranking = _identifier().rank(text.lower())
        if dict(ranking).get(code, 1) < MAX_PROBABILITY:
            foreign[ranking[0][0]].append(text)
    other, its_texts = max(foreign.items(), key=lambda item: len(item[1]), default=("", []))
    if other == NO_LANGUAGE or len(its_texts) < max(MIN_FOREIGN_TEXTS, MIN_FOREIGN_SHARE * len(judged)):
        return None
    return Mismatch(f"look like {_english_name(other)}, such as {its_texts[0]!r}", other)


def _model_code(language: str) -> str:
    code = language_named(language).code
    return MODEL_CODES.get(code, code)


def _english_name(code: str) -> str:
    return Locale("en").languages.get(code, code)


def _passages(texts: Sequence[str]) -> list[str]:
    """The texts' words in passages of equal length. Capitalised words are left out, since they may be names."""
    words = [word.lower() for text in texts for word in WORD.findall(text) if text.isupper() or not word[0].isupper()]
    if len(set(words)) < MIN_WORDS:
        return []
    length = math.ceil(len(words) / math.ceil(len(words) / PASSAGE_WORDS))
    return [" ".join(words[start : start + length]) for start in range(0, len(words), length)]


def _agreed_language(rankings: list[list[tuple[str, float]]]) -> str:
    """The language that has most of the probability over all passages, if there is one."""
    totals: Counter[str] = Counter()
    for ranking in rankings:
        totals.update(dict(ranking[:1]))
    return next((code for code, total in totals.items() if 2 * total > len(rankings) and code != NO_LANGUAGE), "")


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
