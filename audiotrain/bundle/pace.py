"""How long a text takes to say. Progress positions follow this plan closely, so a poor one drops or repeats words."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from audiotrain.corpus.clip import Clip

ANYONE = ""
MOST_CLIPS, MOST_SYMBOLS = 5000, 200  # Of each speaker, to fit on.
SHRINKAGE = 20.0  # A symbol needs about this many sightings to have a length of its own.


@dataclass(frozen=True)
class Pace:
    """Seconds: for the silence round a clip, for each symbol, and more or less than that for particular symbols."""

    start: float
    each: float
    extra: dict[str, float]

    @classmethod
    def fit(cls, texts: Sequence[str], seconds: np.ndarray) -> "Pace":
        lengths = np.array([max(len(text), 1) for text in texts])
        start, each = 0.0, seconds.sum() / lengths.sum()
        if len(set(lengths)) >= 5 and min(line := np.polyfit(lengths, seconds, 1)) > 0:
            each, start = line
        symbols = [symbol for symbol, _ in Counter("".join(texts)).most_common(MOST_SYMBOLS)]
        counts = np.array([[text.count(symbol) for symbol in symbols] for text in texts], float)
        # Ridge regression on what the line leaves over.
        extra = np.linalg.solve(
            counts.T @ counts + SHRINKAGE * np.eye(len(symbols)), counts.T @ (seconds - start - each * lengths)
        )
        return cls(float(start), float(each), dict(zip(symbols, extra.round(4).tolist(), strict=True)))

    def seconds(self, text: str) -> float:
        plain = self.start + self.each * len(text)
        # Bounded, for a text unlike any that was measured.
        return float(np.clip(plain + sum(self.extra.get(symbol, 0) for symbol in text), plain / 2, plain * 2))


@dataclass(frozen=True)
class Speaking:
    """How the training data was written and spoken."""

    language: str
    phonemes: bool
    paces: dict[str, Pace]  # By speaker, commonest first.
    longest: int  # The most symbols to say in one piece: a length that training saw often.

    @classmethod
    def measure(cls, clips: Sequence[Clip], texts: Sequence[str], language: str, phonemes: bool) -> "Speaking":
        rows = defaultdict(list)
        for row, clip in enumerate(clips):
            rows[clip.speaker].append(row)
        paces = {}
        for name, own in (
            dict(sorted(rows.items(), key=lambda item: -len(item[1]))) | {ANYONE: range(len(clips))}
        ).items():
            some = own[:: -(-len(own) // MOST_CLIPS)]
            paces[name] = Pace.fit([texts[row] for row in some], np.array([clips[row].duration for row in some]))
        return cls(language, phonemes, paces, int(np.percentile([len(text) for text in texts], 95)))

    def seconds(self, text: str, speaker: str = ANYONE) -> float:
        return self.paces.get(speaker, self.paces[ANYONE]).seconds(text)
