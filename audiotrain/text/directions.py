"""Text with directions for the speaker, which follow their words through splitting, rewriting and phonemisation."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple, Self

from rapidfuzz.distance import Levenshtein

RISE = "rise"
FALL = "fall"
TRAIL = "trail"
# A pause is stored on the word after it, so it passes over spaces and the marks that close the word before it.
BEFORE_A_WORD = re.compile(r"""(?:[\s,;:!?…)\]”»。、，！？—–]|\.(?!\d)|["'’](?!\w))*""")
# The words of a one-off lexicon entry stand between two private-use characters, so that no other occurrence matches.
FIRST_ENTRY_MARK = 0xF0000
ENTRY_MARK = re.compile("[\U000f0000-\U000ffffd]")


class Direction(NamedTuple):
    """How a character of a text is spoken."""

    pause: float | None = None  # The silence before it, in seconds. None leaves that to the punctuation.
    emphasis: float = 0.0  # 1 is an ordinary stress, and a negative value plays the word down.
    rate: float = 1.0
    semitones: float = 0.0
    base_hertz: float = 0.0  # If not 0, the pitch to speak at in place of the speaker's own.
    added_hertz: float = 0.0
    decibels: float = 0.0
    tune: str = ""  # How the phrase ends: RISE, FALL, TRAIL, or as the model predicts.
    is_exclaimed: bool = False


PLAIN = Direction()
Run = tuple[str, Direction]  # Characters with one direction. The pause comes before the first word only.


@dataclass(frozen=True)
class DirectedText:
    text: str
    directions: tuple[Direction, ...]  # For each character. Those of whitespace mean nothing.
    lexicon: Mapping[str, str] = field(default_factory=dict)  # The one-off entries of sub, say-as and phoneme.
    last_pause: float | None = None  # After the last word.

    @classmethod
    def plain(cls, text: str) -> Self:
        return cls(text, (PLAIN,) * len(text))

    @classmethod
    def of_runs(cls, runs: Iterable[Run], lexicon: Mapping[str, str] | None = None) -> Self:
        """Join runs. Pauses with no word between them add up."""
        texts: list[str] = []
        directions: list[Direction] = []
        pause = None
        for text, direction in runs:
            if direction.pause is not None:
                pause = (pause or 0) + direction.pause
            of_run = [direction._replace(pause=None)] * len(text)
            if pause is not None and (word := BEFORE_A_WORD.sub("", text, count=1)):
                of_run[-len(word)], pause = direction._replace(pause=pause), None
            texts.append(text)
            directions += of_run
        return cls("".join(texts), tuple(directions), lexicon or {}, pause)

    @property
    def written(self) -> str:
        """The text as a subtitle shows it."""
        return ENTRY_MARK.sub("", self.text) if self.lexicon else self.text

    @property
    def first_pause(self) -> float | None:
        """The pause before the first word."""
        for character, direction in zip(self.text, self.directions, strict=True):
            if direction.pause is not None or character.isalnum():
                return direction.pause
        return None

    def runs(self) -> list[Run]:
        """The inverse of `of_runs`. The whitespace between two runs belongs to the second."""
        starts: dict[int, Direction] = {}
        current, end = None, 0
        for index, (character, direction) in enumerate(zip(self.text, self.directions, strict=True)):
            if not character.isspace():
                if direction != current:
                    starts[end], current = direction, direction._replace(pause=None)
                end = index + 1
        starts = starts or {0: PLAIN}
        runs = [(self.text[start:end], starts[start]) for start, end in pairwise([*starts, len(self.text)])]
        return runs if self.last_pause is None else [*runs, ("", Direction(pause=self.last_pause))]

    def split(self, parts: Iterable[str]) -> Iterator["DirectedText"]:
        """Direct the parts that the text was cut into. They may differ from the text only in their whitespace."""
        pairs = zip(self.text, self.directions, strict=True)
        remaining = (direction for character, direction in pairs if not character.isspace())
        for part in parts:
            directions = tuple(PLAIN if character.isspace() else next(remaining) for character in part)
            yield DirectedText(part, directions, {key: said for key, said in self.lexicon.items() if key in part})

    def rewritten(self, text: str) -> "DirectedText":
        """A similar text, in which each character has the direction of the character that it is aligned with."""
        return self if text == self.text else self._aligned(self.runs(), text)

    def converted(self, whole: str, convert: Callable[[list[str]], Sequence[str]]) -> "DirectedText":
        """Direct `whole`, which is what `convert` made of the text.

        A word's reading depends on its neighbours, so the runs are converted separately only to find them in `whole`.
        """
        texts, directions = zip(*self.runs(), strict=True)
        parts = [whole] if len(texts) == 1 else [f" {part}" for part in convert(list(texts))]
        return replace(self._aligned(list(zip(parts, directions, strict=True)), whole), lexicon={})

    def _aligned(self, runs: Sequence[Run], text: str) -> "DirectedText":
        moved = []  # For each offset in the runs, the offset in `text`.
        for edit in Levenshtein.opcodes("".join(part for part, _ in runs), text):
            moved += [min(edit.dest_start + step, edit.dest_end) for step in range(edit.src_end - edit.src_start)]
        moved = [0, *moved[1:], len(text)]
        aligned, offset = [], 0
        for part, direction in runs:
            aligned.append((text[moved[offset] : moved[offset + len(part)]], direction))
            offset += len(part)
        return self.of_runs(aligned, self.lexicon)
