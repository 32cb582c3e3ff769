"""Which sounds of a language a set of transcripts lacks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from babel.dates import get_day_names, get_month_names

from audiotrain.text.language import Language, any_of, language_named
from audiotrain.text.numbers import in_words
from audiotrain.text.phonemes import phones_of_word
from audiotrain.utils import console

ENOUGH = 5  # A sound that is heard fewer times is rare.
MIN_WORDS = 3  # A sound in fewer of CLDR's words may belong only to a foreign name.


class Sound(NamedTuple):
    phone: str  # In IPA, as eSpeak writes it.
    times: int  # In the transcripts.
    example: str  # A word that has it.


def rare_sounds(transcripts: Sequence[str], language: str) -> list[Sound] | None:
    """The language's sounds that these phonemes have too few times, the rarest first. None if they are not known."""
    examples = inventory(language)
    if not examples:
        console.warn(f"there is no list of words in language {language}, so its sounds are not checked.")
        return None
    phone = re.compile(any_of(examples))
    counts: Counter[str] = Counter()
    for transcript in transcripts:
        counts.update(phone.findall(transcript))
    sounds = [Sound(phone, counts[phone], example) for phone, example in examples.items()]
    return sorted((sound for sound in sounds if sound.times < ENOUGH), key=lambda sound: (sound.times, sound.phone))


def inventory(language: str) -> dict[str, str]:
    """A language's sounds, each with an example: those of the words that CLDR has in it. Empty if it has none."""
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
    return {phone: words[0] for phone, words in words_by_phone.items() if _stems(words) >= MIN_WORDS}


def _stems(words: list[str]) -> int:
    """How many of the words are unrelated: Kyrgyzstan and Kyrgystani count once."""
    return len({word[:4].lower() for word in words})


def _words(language: Language) -> list[str]:
    """Everyday words come first, since the first that has a sound is its example."""
    words = []
    for phrase in _phrases(language):
        for word in re.split(r"[\s,()/-]+", phrase):
            is_abbreviation = word.isupper() or (len(word) < 3 and language.space)
            if word and not is_abbreviation and not re.search(r"[\d.{&'’]", word):
                words.append(word)
    return list(dict.fromkeys(words))


def _phrases(language: Language) -> Iterator[str]:
    locale = language.locale
    if language.rules:
        for number in [*range(21), *range(30, 101, 10), 1000]:
            yield in_words(number, language)
    yield from get_day_names("wide", "stand-alone", locale).values()
    yield from get_month_names("wide", "stand-alone", locale).values()
    for names in locale.unit_display_names.values():
        yield names.get("long", "")
    yield from locale.territories.values()
    yield from locale.scripts.values()
    yield from locale.currencies.values()
