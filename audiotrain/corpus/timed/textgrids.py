"""Praat's TextGrids, as people write them and as forced aligners do."""

import re

from audiotrain.corpus.reading import Reading
from audiotrain.corpus.textfiles import BadText
from audiotrain.corpus.timed.cues import Cue, as_phrases
from audiotrain.utils.errors import first_line, listing

# A tier's name may start with its speaker's, as in "Ana - words". A tier of any other name is a speaker's sentences.
TIER_NAME = re.compile(r"(?:(.*?)(?: - |[-_@ ]))??([a-z]+?)s?", re.IGNORECASE)
SENTENCES = ("sentence", "utterance", "phrase", "transcript", "transcription", "text", "ortho", "orthography", "ipu")
WORDS = ("word", "token")
NOT_SPEECH = ("phone", "phoneme", "segment", "syllable", "tone", "note", "comment", "translation", "gloss", "silence")
SILENCES = {"", "sil", "sp", "#", "<eps>", "<sil>", "<p:>"}
UNKNOWN_WORDS = {"<unk>", "spn"}


def read_textgrid(path: str, reading: Reading) -> list[Cue]:
    tiers = {name: (*_meaning_of(name), cues) for name, cues in _interval_tiers(path, reading).items()}
    for kind in ("sentences", "speaker", "words"):
        chosen = {name: (speaker, cues) for name, (its_kind, speaker, cues) in tiers.items() if its_kind == kind}
        if chosen:
            break
    else:
        raise BadText(path, "it has no tier of sentences or words with any text")
    reading.note(f"TextGrids are read from tiers such as {listing(chosen)}", topic="tiers")

    all_cues = []
    for speaker, cues in chosen.values():
        is_named = kind != "speaker" or len(chosen) > 1
        named = [cue._replace(speaker=speaker if is_named else "") for cue in cues]
        all_cues += as_phrases(named) if kind == "words" else named
    for cue in all_cues:
        if _lacks_a_word(cue):
            reading.drop(path, "bad row", f"the aligner did not know a word of the phrase at {cue.start:g} s")
    return [cue for cue in all_cues if not _lacks_a_word(cue)]


def _lacks_a_word(cue: Cue) -> bool:
    return not UNKNOWN_WORDS.isdisjoint(cue.text.split())


def _interval_tiers(path: str, reading: Reading) -> dict[str, list[Cue]]:
    from praatio.utilities.errors import PraatioException
    from praatio.utilities.textgrid_io import parseTextgridStr

    tiers = {}
    try:
        for tier in parseTextgridStr(reading.text(path))["tiers"]:
            intervals = tier["entries"] if tier["class"] == "IntervalTier" else []
            cues = [Cue(float(start), float(end), text) for start, end, text in intervals if text not in SILENCES]
            if cues:
                tiers[tier["name"]] = cues
    except (PraatioException, ValueError, LookupError, AttributeError, TypeError) as error:
        raise BadText(path, f"it is not a whole TextGrid ({first_line(error)}). Save it again as text") from error
    return tiers


def _meaning_of(name: str) -> tuple[str, str]:
    """What a tier holds, and whose speech that is."""
    match = TIER_NAME.fullmatch(name.strip())
    kinds = {"sentences": SENTENCES, "words": WORDS, "other": NOT_SPEECH}
    for kind, names in kinds.items():
        if match and match[2].lower() in names:
            return kind, match[1] or ""
    return "speaker", name
