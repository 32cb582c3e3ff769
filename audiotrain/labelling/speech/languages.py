"""Which language is spoken: in the recordings as a whole, and in each piece.

Given the wrong language, Whisper translates or invents, and is confident of the result. Its language identification
is often wrong on short or accented speech. So a piece counts as another language only on two signs: the expected
language is improbable, and Whisper transcribes the piece more confidently in the language that it identified.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from audiotrain.labelling.speech.pieces import TextChunk, languages_of, transcribe
from audiotrain.labelling.speech.recogniser import LOOP, NOT_SPEECH, Recogniser, Transcript
from audiotrain.utils import console
from audiotrain.utils.errors import UserError

NAMING_A_LANGUAGE = "--language overrides that, or in training speech.language."
PIECES_SAMPLED = 8
SURE_OF_LANGUAGE = 0.6
IMPROBABLE = 0.02
# Languages that sound so alike that Whisper takes one for another. None of a group is held against the rest.
CLOSE_LANGUAGES = (
    {"hi", "ur", "pa", "sd", "ne", "sa"}, {"bn", "as"}, {"id", "ms", "jw", "su"}, {"sr", "hr", "bs"}, {"no", "nn"},
    {"zh", "yue"}, {"th", "lo"}, {"fa", "tg"}, {"tr", "az", "tk"}, {"tt", "ba", "kk"}, {"bg", "mk"}, {"ru", "be"},
    {"nl", "af"}, {"de", "lb", "yi"}, {"is", "fo"}, {"es", "gl"}, {"pt", "gl"}, {"ca", "oc"}, {"fr", "ht"},
)  # fmt: skip


def detect_language(pieces: Sequence[TextChunk], recogniser: Recogniser, cache: Path) -> str:
    sample = _sample_of(pieces)
    totals: dict[str, float] = defaultdict(float)
    for probabilities in languages_of(sample, recogniser, cache):
        for code, probability in probabilities.items():
            totals[code] += probability / len(sample)
    code = _likeliest(totals)
    if totals[code] < SURE_OF_LANGUAGE:
        console.warn(f"the language is taken as {code}, but only at {totals[code]:.0%}. {NAMING_A_LANGUAGE}")
    else:
        console.info(f"The language is detected as {code}. {NAMING_A_LANGUAGE}")
    return code


def check_language(pieces: Sequence[TextChunk], recogniser: Recogniser, code: str, cache: Path) -> None:
    """Refuse a language that no piece of a sample is surely in, if at least half of the sample is in others."""
    sample = _sample_of(pieces)
    if any(_probability_of(code, found) >= SURE_OF_LANGUAGE for found in languages_of(sample, recogniser, cache)):
        return
    transcripts = transcribe(sample, recogniser, code, cache, "Checking the language")
    others = other_languages(sample, transcripts, recogniser, code, cache)
    if len(others) >= len(sample) / 2:
        ((heard, _),) = Counter(language for language, _ in others.values()).most_common(1)
        example = next(text for language, text in others.values() if language == heard)
        raise UserError(
            f'The language is given as {code}, but {recogniser.name} hears {heard} ("{example}"). The words '
            "would be invented. Correct --language (in training, speech.language), or leave it out.",
            f"If the speech really is {code}, run `label` with --language {code} --no-language-check.",
        )


def other_languages(
    pieces: Sequence[TextChunk], transcripts: Sequence[Transcript], recogniser: Recogniser, code: str, cache: Path
) -> dict[int, tuple[str, str]]:
    """By index, the language and the words of each piece that is not in the language of `transcripts`."""
    suspects = defaultdict(list)
    for index, transcript in enumerate(transcripts):
        if transcript.fault != NOT_SPEECH and _probability_of(code, transcript.languages) < IMPROBABLE:
            suspects[_likeliest(transcript.languages)].append(index)

    others = {}
    for language, indices in suspects.items():
        rivals = transcribe([pieces[index] for index in indices], recogniser, language, cache, f"Trying {language}")
        for index, rival in zip(indices, rivals, strict=True):
            first = transcripts[index]
            if not rival.fault and (first.fault == LOOP or rival.confidence > first.confidence):
                others[index] = (language, rival.text)
    return others


def _sample_of(pieces: Sequence[TextChunk]) -> list[TextChunk]:
    """The longest piece in each of several parts of the audio."""
    parts = np.array_split(np.arange(len(pieces)), min(PIECES_SAMPLED, len(pieces)))
    return [max((pieces[index] for index in part), key=lambda piece: piece.seconds) for part in parts]


def _likeliest(probabilities: dict[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


def _probability_of(code: str, probabilities: dict[str, float]) -> float:
    alike = {code}.union(*(group for group in CLOSE_LANGUAGES if code in group))
    return sum(probabilities.get(language, 0) for language in alike)
