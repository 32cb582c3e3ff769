"""Phonemes from eSpeak NG, through phonemizer. Both are GPL, so they are an extra."""

import logging
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from audiotrain import console
from audiotrain.cache_store import Store, key_of
from audiotrain.errors import UserError, suggest

USUAL_VARIETY = {"en": "en-us", "fr": "fr-fr", "zh": "cmn"}


def phonemize(texts: Sequence[str], language: str, cache_folder: Path | None = None) -> list[str]:
    """IPA with stress and punctuation. With a cache, each text is only ever done once."""
    backend = _backend(language)
    if cache_folder is None:
        return [_phonemes_of(text, backend) for text in texts]

    store = Store(cache_folder / "phonemes")
    version = backend.version()
    keys = [key_of(version, backend.language, text) for text in texts]
    places = store.locate(keys)
    uncached_rows = np.flatnonzero(places["shard"] < 0).tolist()
    uncached = {keys[row]: texts[row] for row in uncached_rows}
    if uncached:
        with store.appending() as put, console.progress("Making phonemes", len(uncached)) as advance:
            for key, text in uncached.items():
                put({key: _phonemes_of(text, backend).encode()})
                advance(1)
        places = store.locate(keys)
    return [str(store.read(place), "utf-8") for place in places]


def _phonemes_of(text: str, backend: Any) -> str:
    # One text at a time, since phonemizer drops or splits lines that are only punctuation.
    lines = backend.phonemize([text], strip=True)
    words = " ".join(lines).split()
    return " ".join(words) or text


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
    return EspeakBackend(
        _espeak_voice(language, EspeakBackend.supported_languages()),
        preserve_punctuation=True,
        with_stress=True,
        language_switch="remove-flags",
        logger=logging.Logger("phonemizer", logging.ERROR),
    )


def _espeak_voice(language: str, voices: Collection[str]) -> str:
    """eSpeak's name for a language such as `pt_BR`, or for the language alone if it lacks that region."""
    with_region = language.lower().replace("_", "-")
    without_region = with_region.partition("-")[0]
    for name in (with_region, without_region):
        if USUAL_VARIETY.get(name) in voices:
            return USUAL_VARIETY[name]
        if name in voices:
            return name
    raise UserError(f"eSpeak has no language {language}.{suggest(with_region, voices)} Set speech.language.")
