"""Phonemes from eSpeak NG, through phonemizer. Both are GPL, so they are an extra."""

import logging
import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from audiotrain import console
from audiotrain.cache_store import Store, key_of
from audiotrain.errors import UserError, suggest
from audiotrain.text.language import check_language, language_named

USUAL_VARIETY = {"en": "en-us", "fr": "fr-fr", "zh": "cmn", "no": "nb"}
RULES_VERSION = 2  # In the cache's keys. Raise it when a text would get other symbols.

# Every script's marks as the Latin ones, so that a voice has one symbol for each kind of pause.
MARKS = str.maketrans(
    {"。": ". ", "！": "! ", "？": "? ", "，": ", ", "、": ", ", "；": "; ", "：": ": ", "।": ".", "॥": ".", "։": "."}
    | {"؟": "?", "،": ",", "؛": ";", "۔": ".", "…": "...", "（": " (", "）": ") "}
    | dict.fromkeys("「」『』", '"')
)
DASH = re.compile(r"\s*(?:[—–―]+|--+|(?<!\S)-(?!\S))\s*")
PUNCTUATION = re.compile(r"""([.,?!;:—¿¡"«»()\[\]{}]+)""")
# eSpeak marks retroflex and centralised sounds, and a clitic's end, with characters that would pass for punctuation.
ESPEAK_MARKS = str.maketrans({".": "\u0322", '"': "\u0308", ":": "ː"} | dict.fromkeys("-?!,;"))
# Among single letters, as in "a m" and "u s a", English's "a" is no article.
LETTER_A = re.compile(
    r"(?<![\w'])(?:a(?= [b-z](?![\w'-]))|(?<=(?<![\w'])[b-z] [b-z] )a(?![\w'])|(?<=\b[b-z] )a(?= *$))"
)
THIRD_TONE_AS_VOWEL = ("cmn", "yue", "vi")  # eSpeak writes the 3 as ɜ.
VOWELS = "aeiouyæøœɐɑɒɔəɘɚɛɜɝɞɤɨɪɯɵɶʉʊʌʏᵻ"
# Other ways to type IPA, as eSpeak has them.
IPA_SPELLINGS = str.maketrans(
    {"'": "ˈ", "’": "ˈ", ",": "ˌ", ":": "ː", "g": "ɡ", "ʧ": "tʃ", "ʤ": "dʒ", "ʦ": "ts", "ʣ": "dz"}
    | dict.fromkeys(".·-‿()\u0361\u035c\u032f")
)
ENGLISH_IPA_SPELLINGS = str.maketrans({"r": "ɹ", "ɝ": "ɜː", "ɫ": "l"})


class _UnknownLanguage(UserError):
    pass


def phonemize(texts: Sequence[str], language: str, cache_folder: Path | None = None, raw: bool = False) -> list[str]:
    """IPA with stress, and with punctuation in place. With a cache, each text is only ever done once.

    `raw` is phonemizer's output as it comes, which the first release's voices were trained on.
    """
    backend = _backend(language)
    convert = _raw_phonemes if raw else _phonemes_with_punctuation
    if cache_folder is None:
        return [convert(text, backend) for text in texts]

    store = Store(cache_folder / "phonemes")
    version = backend.version()
    rules = () if raw else (RULES_VERSION,)
    keys = [key_of(version, backend.language, text, *rules) for text in texts]
    places = store.locate(keys)
    uncached_rows = np.flatnonzero(places["shard"] < 0).tolist()
    uncached = {keys[row]: texts[row] for row in uncached_rows}
    if uncached:
        with store.appending() as put, console.progress("Making phonemes", len(uncached)) as advance:
            for key, text in uncached.items():
                put({key: convert(text, backend).encode()})
                advance(1)
        places = store.locate(keys)
    return [str(store.read(place), "utf-8") for place in places]


def has_phonemes(language: str) -> bool:
    """Whether eSpeak knows a language. It raises if eSpeak is not installed, or if this is no language."""
    try:
        _backend(language)
    except _UnknownLanguage:
        check_language(language)
        return False
    return True


def phones_of_word(word: str, language: str) -> list[str]:
    """A word's sounds, without stress or tone. It has none if eSpeak takes it for another language's."""
    backend = _backend(language, language_switch="keep-flags")
    from phonemizer.separator import Separator

    phonemes = " ".join(backend.phonemize([word], Separator(phone="_", word=" "), strip=True))
    if "(" in phonemes:
        return []
    if backend.language in THIRD_TONE_AS_VOWEL:
        phonemes = phonemes.replace("ɜ", "")
    unmarked = re.sub(r"[ˈˌ\d]", "", phonemes.translate(ESPEAK_MARKS))
    return unicodedata.normalize("NFC", unmarked).replace("_", " ").split()


def as_espeak_writes(ipa: str, language: str) -> str:
    """A dictionary's IPA in the symbols that a voice knows: no syllable marks, and stress just before its vowel."""
    phones = ipa.split()
    if len(phones) > 2 and len("".join(phones)) <= 2 * len(phones):  # A space after every sound.
        ipa = "".join(phones)
    ipa = ipa.translate(IPA_SPELLINGS)
    if language_named(language).code == "en":
        ipa = re.sub("e(?![ɪə])", "ɛ", ipa.translate(ENGLISH_IPA_SPELLINGS))
        if _backend(language).language == "en-us":
            ipa = ipa.replace("əʊ", "oʊ").replace("ɒ", "ɑː")
    return re.sub(rf"([ˈˌ])([^{VOWELS}\sˈˌ]+)(?=[{VOWELS}])", r"\2\1", ipa)


def _phonemes_with_punctuation(text: str, backend: Any) -> str:
    """eSpeak is given only the words between marks, since it drops some marks and phonemizer moves others."""
    marked = DASH.sub(" — ", text.translate(MARKS))
    if backend.language == "el":
        marked = marked.replace(";", "?")
    parts = PUNCTUATION.split(marked)
    for index in range(0, len(parts), 2):
        words = parts[index].strip()
        if not words:
            continue
        spelled = LETTER_A.sub("eigh", words) if backend.language.startswith("en") else words
        phonemes = " ".join(backend.phonemize([spelled], strip=True))
        parts[index] = parts[index].replace(words, phonemes.translate(ESPEAK_MARKS))
    return " ".join("".join(parts).split()) or text


def _raw_phonemes(text: str, backend: Any) -> str:
    # One text at a time, since phonemizer drops or splits lines that are only punctuation.
    lines = backend.phonemize([text], strip=True)
    words = " ".join(lines).split()
    return " ".join(words) or text


@cache
def _backend(language: str, language_switch: str = "remove-flags") -> Any:
    """One for each process: every new one loads another copy of the library. It never goes to a loader worker."""
    try:
        import espeakng_loader
        from phonemizer.backend import EspeakBackend
        from phonemizer.backend.espeak.wrapper import EspeakWrapper
    except ImportError as error:
        raise UserError("Phonemes need two GPL packages: pip install phonemizer espeakng-loader") from error
    EspeakWrapper.set_library(espeakng_loader.get_library_path())
    EspeakWrapper.set_data_path(espeakng_loader.get_data_path())
    return EspeakBackend(
        _espeak_voice(language, EspeakBackend.supported_languages()),
        preserve_punctuation=True,
        with_stress=True,
        language_switch=language_switch,
        logger=logging.Logger("phonemizer", logging.ERROR),
    )


def _espeak_voice(language: str, voices: Collection[str]) -> str:
    """eSpeak's name for a language such as `pt_BR`, or for the language alone if it lacks that region."""
    with_region = language.lower().replace("_", "-")
    without_region = with_region.partition("-")[0]
    for name in (with_region, without_region, language_named(language).code):
        if USUAL_VARIETY.get(name) in voices:
            return USUAL_VARIETY[name]
        if name in voices:
            return name
    raise _UnknownLanguage(f"eSpeak has no language {language}.{suggest(with_region, voices)} Set speech.language.")
