"""Other names that people give to the fields of a clip. One counts only where no field has the usual name."""

import re
from collections.abc import Iterable
from functools import lru_cache

from audiotrain.corpus.fields import SPEAKER_FIELDS, TEXT_FIELDS

TEXT_WORD = (
    "(texts?|sentences?|transcripts?|transcriptions?|captions?|descriptions?|prompts?|utterance|script|words|desc"
    "|texte|texto|testo|tekst|текст|文本|テキスト|transkript|transcripción|beschreibung)"
)
NORMALISED = "(normali[sz]ed|norm|clean|cleaned)"
QUALIFIER = "(raw|original|full|spoken|audio|music|song|track|clip|text|english|en|1)"
# Each usual name, with those that already say the same, and its aliases from the best on.
ALIASES = {
    "text": (
        TEXT_FIELDS,
        [f"{NORMALISED}_{TEXT_WORD}|{TEXT_WORD}_{NORMALISED}", f"({QUALIFIER}_)?{TEXT_WORD}(_?{QUALIFIER})?"],
    ),
    "speaker": (SPEAKER_FIELDS, ["(speakers?|spk|spkr|voice|narrator|reader|talker|sprecher)(_?(id|name))?"]),
    "language": (("language", "locale"), ["(lang|language)(_?(id|code))?"]),
    "bpm": (("bpm",), ["tempo_bpm"]),
}


@lru_cache(1024)
def usual_names(names: tuple[str, ...]) -> dict[str, str]:
    """The usual name for each of these fields that goes by another."""
    renamed = {}
    for usual, (equivalents, patterns) in ALIASES.items():
        if set(names).isdisjoint(equivalents):
            alias = _first_match(names, patterns)
            if alias:
                renamed[alias] = usual
    return renamed


def _first_match(names: tuple[str, ...], patterns: Iterable[str]) -> str | None:
    return next((name for pattern in patterns for name in names if re.fullmatch(pattern, name)), None)
