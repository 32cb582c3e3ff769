"""Phonemes from eSpeak NG, through phonemizer. Both are GPL, so they are an extra."""

import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from audiotrain import console
from audiotrain.cache_store import Store, key_of
from audiotrain.errors import UserError, suggest

USUAL_VARIETY = {"en": "en-us", "fr": "fr-fr", "zh": "cmn"}


def phonemize(texts: Sequence[str], language: str, cache_folder: Path | None = None) -> list[str]:
    """IPA with stress and punctuation. With a cache, each text is only ever done once."""
    backend = _backend(language)

    def one(text: str) -> str:
        # One at a time, since phonemizer drops or splits lines that are only punctuation.
        return " ".join(" ".join(backend.phonemize([text], strip=True)).split()) or text

    if cache_folder is None:
        return [one(text) for text in texts]
    store, version = Store(cache_folder / "phonemes"), backend.version()
    keys = [key_of(version, backend.language, text) for text in texts]
    places = store.locate(keys)
    if lacking := {key: text for key, text, place in zip(keys, texts, places, strict=True) if place["shard"] < 0}:
        with store.appending() as put, console.progress("Making phonemes", len(lacking)) as advance:
            for key, text in lacking.items():
                put({key: one(text).encode()})
                advance(1)
        places = store.locate(keys)
    return [str(store.read(place), "utf-8") for place in places]


@cache
def _backend(language: str) -> Any:
    """One for each process: every new one loads another copy of the library. It never goes to a loader worker."""
    try:
        import espeakng_loader
        from phonemizer.backend import EspeakBackend
        from phonemizer.backend.espeak.wrapper import EspeakWrapper
    except ImportError as error:
        raise UserError("Phonemes need two GPL packages: pip install phonemizer espeakng-loader") from error
    EspeakWrapper.set_library(espeakng_loader.get_library_path())
    EspeakWrapper.set_data_path(espeakng_loader.get_data_path())
    known, name = EspeakBackend.supported_languages(), language.lower().replace("_", "-")
    general = name.partition("-")[0]
    voice = next((v for v in (USUAL_VARIETY.get(name), name, USUAL_VARIETY.get(general), general) if v in known), None)
    if voice is None:
        raise UserError(f"eSpeak has no language {language}.{suggest(name, known)} Set speech.language.")
    silent = logging.Logger("phonemizer", logging.ERROR)
    return EspeakBackend(
        voice, preserve_punctuation=True, with_stress=True, language_switch="remove-flags", logger=silent
    )
