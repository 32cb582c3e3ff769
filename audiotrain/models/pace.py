"""How long a text takes to say. Progress positions follow this plan closely, so a poor one drops or repeats words."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveInt

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import disk_cached
from audiotrain.text.phonemes import RAW_RULES, RULES
from audiotrain.utils.schemas import from_dict

ANYONE = ""  # The name of the pace of all speakers together.
MAX_CLIPS = 5000  # Of each speaker, to fit on.
MAX_SYMBOLS = 200  # The commonest, which get lengths of their own.
MIN_LENGTHS_FOR_A_LINE = 5
SHRINKAGE = 20.0  # A symbol needs about this many sightings to have a length of its own.
USUAL_LENGTH_PERCENTILE = 95
MAX_SYMBOL_SECONDS = 3600

Seconds = Annotated[float, Field(ge=-MAX_SYMBOL_SECONDS, le=MAX_SYMBOL_SECONDS)]


@dataclass(frozen=True)
class Pace:
    """One speaker's timing, in seconds."""

    start: Annotated[Seconds, Field(ge=0)]  # The silence round a clip.
    each: Annotated[Seconds, Field(gt=0)]  # Every symbol.
    extra: dict[str, Seconds]  # More or less than `each`, for particular symbols.

    @classmethod
    def fit(cls, texts: Sequence[str], seconds: np.ndarray) -> Self:
        lengths = np.array([max(len(text), 1) for text in texts])
        start, each = _fit_line(lengths, seconds)
        residuals = seconds - start - each * lengths
        return cls(start, each, _fit_symbols(texts, residuals))

    def seconds(self, text: str) -> float:
        by_length = self.start + self.each * len(text)
        by_symbols = by_length + sum(self.extra.get(symbol, 0) for symbol in text)
        # Bounded, for a text unlike any that was measured.
        return float(np.clip(by_symbols, by_length / 2, by_length * 2))


def _fit_line(lengths: np.ndarray, seconds: np.ndarray) -> tuple[float, float]:
    """The intercept and slope. Where the data cannot show both to be positive, the line goes through the origin."""
    if len(set(lengths)) >= MIN_LENGTHS_FOR_A_LINE:
        slope, intercept = np.polyfit(lengths, seconds, 1)
        if slope > 0 and intercept > 0:
            return float(intercept), float(slope)
    return 0.0, float(seconds.sum() / lengths.sum())


def _fit_symbols(texts: Sequence[str], residuals: np.ndarray) -> dict[str, float]:
    """Ridge regression of the residual seconds on how often each symbol occurs."""
    symbols = [symbol for symbol, _ in Counter("".join(texts)).most_common(MAX_SYMBOLS)]
    counts = np.array([[text.count(symbol) for symbol in symbols] for text in texts], float)
    gram = counts.T @ counts + SHRINKAGE * np.eye(len(symbols))
    extra_seconds = np.linalg.solve(gram, counts.T @ residuals)
    return dict(zip(symbols, extra_seconds.round(4).tolist(), strict=True))


@dataclass(frozen=True)
class SpeechProfile:
    """How the training data was written and spoken."""

    language: Annotated[str, Field(min_length=1)]
    phonemes: bool
    paces: dict[str, Annotated[Pace, from_dict(Pace)]]  # By speaker, commonest first.
    longest: PositiveInt  # The most symbols to say in one chunk: a length that training saw often.
    lexicon: dict[str, str] = field(default_factory=dict)  # The user's own pronunciations.
    # The version of the rules that turned its transcripts into phonemes.
    phoneme_rules: Annotated[int, Field(ge=RAW_RULES, le=RULES)] = RULES

    def __post_init__(self) -> None:
        if ANYONE not in self.paces:
            raise ValueError(f"paces should have the speaker {ANYONE!r}, who stands for all")

    @classmethod
    def measure(cls, clips: Sequence[Clip], texts: Sequence[str], language: str, phonemes: bool) -> Self:
        """`texts` are the clips' transcripts, in the model's symbols."""
        paces = {speaker: Pace(**pace) for speaker, pace in _paces_of(clips, texts).items()}
        return cls(language, phonemes, paces, _usual_longest(texts))

    def seconds(self, text: str, speaker: str = ANYONE) -> float:
        return self.paces.get(speaker, self.paces[ANYONE]).seconds(text)


@disk_cached
def _paces_of(clips: Sequence[Clip], texts: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each speaker's pace, commonest speaker first, and that of all speakers under ANYONE."""
    rows_of_speaker = defaultdict(list)
    for row, clip in enumerate(clips):
        rows_of_speaker[clip.speaker].append(row)
    commonest_first: dict[str, Sequence[int]] = dict(sorted(rows_of_speaker.items(), key=lambda item: -len(item[1])))
    commonest_first[ANYONE] = range(len(clips))
    paces = {}
    for speaker, rows in commonest_first.items():
        measured = rows[:: math.ceil(len(rows) / MAX_CLIPS)]
        seconds = np.array([clips[row].duration for row in measured])
        paces[speaker] = asdict(Pace.fit([texts[row] for row in measured], seconds))
    return paces


@disk_cached
def _usual_longest(texts: Sequence[str]) -> int:
    return int(np.percentile([len(text) for text in texts], USUAL_LENGTH_PERCENTILE))
