"""Other names that people give to the fields of a clip. One counts only where no field has the usual name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from audiotrain.corpus import roles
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
    "genre": (("genre",), ["genre_top|(top|main|primary)_genre"]),
}
CHECKS = {"text": roles.are_text, "speaker": roles.may_be_speakers, "genre": roles.are_text}
NOT_SPOKEN = re.compile("caption|desc|prompt|beschreibung")


def plausible_aliases(sample: Mapping[str, Sequence[str]], is_speech: bool) -> dict[str, str]:
    """As `usual_names`, without the fields whose values belie their name, such as a count called `words`."""
    renamed = usual_names(tuple(sample))
    if is_speech:  # A transcript under any name is better than a prompt or a description.
        spoken = usual_names(tuple(name for name in sample if not NOT_SPOKEN.search(name)))
        renamed = spoken if "text" in spoken.values() else renamed
    belied = {alias for alias, usual in renamed.items() if usual in CHECKS and not CHECKS[usual](sample[alias])}
    if belied:
        return plausible_aliases({name: values for name, values in sample.items() if name not in belied}, is_speech)
    return dict(renamed)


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
