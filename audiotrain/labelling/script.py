"""Matching transcripts to the script that was read aloud, although the reader skips, repeats and adds things.

A beam search goes through a recording's segments in order, and gives each a run of the script's words, or none.
Costs are edit distances in letters.
"""

import os
import re
import statistics
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from audiotrain.corpus.fields import clean
from audiotrain.corpus.textfiles import read_text_noting_guess
from audiotrain.text.normalisation import normalise
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han, where each character counts as a word.
# A word, with the marks that open and close it. French sets some of those apart with a space.
WORD = re.compile(
    r"""(?:«[ \u00a0\u202f]|[«„“"‘'(\[¿¡$£€「『（])*"""
    rf"(?:[{UNSPACED}]|[^\W_][^\s{UNSPACED}—「『（]*)"
    rf"(?:[^\w\s「『（]|[ \u00a0\u202f][!?;:»–—%&-](?!\w))*"
)
UNSPACED_END = re.compile(rf"[{UNSPACED}]\W*$")
# Markup that is not read aloud, with its replacement. These are applied in order.
UNSPOKEN = [
    (re.compile(r"^\d+\n[\d:,.]+ --> .*|^[\w.-]+[|\t](?=\S)", re.MULTILINE), ""),  # A subtitle's times; a line's id.
    (re.compile(r"!\[[^\]]*\]\([^)]*\)|<!--.*?-->|</?[A-Za-z][^<>]*>", re.DOTALL), ""),  # Pictures and HTML.
    (re.compile(r"\[([^\]]*)\]\([^)]*\)"), r"\1"),  # A link.
    (re.compile(r" ?\[[^\]\n]*\]"), ""),  # A footnote's mark, or a direction.
    (re.compile(r"^ *(#+|>+) |[_`]+", re.MULTILINE), ""),
    (re.compile(r"(?!(?<=\w )\*[\s,.;:!?]|(?<=\d)\*\d)\*+"), ""),  # Stars, except as in "press *" and "2*3".
    (re.compile(r"(?<=[^\W\d])-\n(?=[^\W\dA-Z])|\u00ad\n?"), ""),  # A word that is broken across lines.
]
LINE_END = re.compile(r" *\n(?=[^\Wa-z])")
LINE_END_SCORE = 0.7
SENTENCE_END = re.compile(r"""[.!?…。！？।؟]["'”’“»)\]」』 ]*$""")
CLAUSE_END = re.compile(r"""[,;:–—，、；：،]["'”’“»)\] ]*$""")
PARAGRAPH_END = re.compile(r"[^\w\n]*\n\s*\n")


class ScriptFile(NamedTuple):
    path: str
    text: str


def read_script(path: StrPath) -> ScriptFile:
    text = read_text_noting_guess(path)
    if text.startswith("{\\rtf"):
        raise UserError(f"{path} is rich text. Save it as plain text: in TextEdit, with Format > Make Plain Text.")
    if not any(map(str.isalnum, text)):
        raise UserError(f"{path} has no words. Give the text that was read, or leave out the script.")
    return ScriptFile(os.fspath(path), text)


def without_markup(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    for pattern, replacement in UNSPOKEN:
        text = pattern.sub(replacement, text)
    return text


class Script:
    """A script as a sequence of words, addressed by index. `letters` is the whole text as `letters_of` gives it."""

    def __init__(self, text: str, language: str) -> None:
        self.language = language
        self._text = without_markup(text)
        self._words = list(WORD.finditer(self._text))
        spellings = [letters_of(word[0], language) for word in self._words]
        self.letters = "".join(spellings)
        self.offsets = [0, *accumulate(map(len, spellings))]  # Each word's start in `letters`, and then the end.

    def __len__(self) -> int:
        return len(self._words)

    def spelling(self, first: int, stop: int) -> str:
        return self.letters[self.offsets[first] : self.offsets[stop]]

    def text(self, first: int, stop: int) -> str:
        """The original text of a run of words, with its punctuation."""
        return clean(self._text[self._words[first].start() : self._words[stop - 1].end()])

    def word_at(self, letter: int) -> int:
        return min(bisect_right(self.offsets, letter) - 1, len(self))

    def boundary_score(self, stop: int) -> float:
        """`boundary_score_of` for the text before word `stop`. A paragraph's end counts as a sentence's end."""
        if stop in (0, len(self)) or PARAGRAPH_END.match(self._text, self._words[stop - 1].end()):
            return 1.0
        word = self._words[stop - 1]
        ends_line = LINE_END.match(self._text, word.end())  # As in a list of prompts with no full stops.
        return max(boundary_score_of(word[0]), LINE_END_SCORE if ends_line else 0.0)


def boundary_score_of(text: str) -> float:
    """How good a place to cut the end of a text is: 1 after a sentence, 0.5 after a clause, and otherwise 0."""
    if SENTENCE_END.search(text):
        return 1.0
    return 0.5 if CLAUSE_END.search(text) else 0.0


def letters_of(text: str, language: str) -> str:
    """The letters alone, without the case, accents and punctuation in which ASR differs. Numbers become words."""
    spoken = [normalise(word, language) if any(map(str.isdigit, word)) else word for word in text.split()]
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", "".join(spoken).casefold())))


BEAM_WIDTH = 12
NEARBY_LETTERS = 3000
MIN_LETTERS_TO_SEARCH = 6
NEARBY_WORDS = 2
# The cost per letter of an unmatched segment. Unrelated text costs about 0.8, and ASR errors about 0.3.
UNMATCHED_COST = 0.65
UNMATCHED_BASE_COST = 2
JUMP_COST = 7
SKIPPED_LETTER_COST = 0.5  # A few words are skipped more cheaply than by a jump.
MID_SENTENCE_COST = 1.5  # Readers mostly pause at punctuation.

MAX_ERROR_SHARE = 0.6
SPARE_ERRORS = 3  # ASR often gets a segment of one or two words entirely wrong.
MAX_INDEL_LETTERS = 14  # Inserted or deleted in one spot. More is a departure from the script, not an ASR error.
INDEL_WINDOW = 24
MAX_RETAKE_SEGMENTS = 12
MIN_SEGMENTS_TO_COMPARE = 5
LOOKALIKE_SHORTFALL = 0.08
MAX_LENGTH_SHARE = 0.3
MIN_AGREEMENT_IN_A_GAP = 0.3

NOT_IN_SCRIPT = "not in the script"
RETAKEN = "read again later"


class Match(NamedTuple):
    words: range  # Indices into the script. Empty if there is a fault.
    agreement: float = 0.0  # The share of letters in which the transcript and those words agree.
    fault: str = ""


UNMATCHED = Match(range(0), fault=NOT_IN_SCRIPT)


class _Path(NamedTuple):
    cost: float
    position: int  # The word that comes next.
    words: range  # The words of the path's last segment.
    before: "_Path | None"


def match_to_script(transcripts: Sequence[str], script: Script) -> list[Match]:
    """Match the transcripts of one recording's segments, given in order."""
    transcribed = [letters_of(text, script.language) for text in transcripts]
    beam = [_Path(0.0, 0, range(0), None)]
    for letters in transcribed:
        beam = _extend_beam(beam, letters, script)

    matches = [UNMATCHED] * len(transcribed)
    path = beam[0]
    for index in reversed(range(len(transcribed))):
        letters, written = transcribed[index], script.spelling(path.words.start, path.words.stop)
        errors = Levenshtein.distance(letters, written)
        length = max(len(letters), len(written), 1)
        if path.words and errors <= MAX_ERROR_SHARE * length + SPARE_ERRORS and not _has_long_indel(letters, written):
            matches[index] = Match(path.words, round(1 - errors / length, 3))
        path = path.before or path

    _reject_lookalikes(matches)
    # A reader goes back because something was wrong, so the last take is the one to keep.
    for index, (words, _, _) in enumerate(matches):
        later = matches[index + 1 : index + 1 + MAX_RETAKE_SEGMENTS]
        if any(max(words.start, other.words.start) < min(words.stop, other.words.stop) for other in later):
            matches[index] = Match(range(0), fault=RETAKEN)
    _fill_gaps(matches, transcribed, script)
    return matches


def _extend_beam(beam: list[_Path], letters: str, script: Script) -> list[_Path]:
    unmatched_cost = UNMATCHED_BASE_COST + UNMATCHED_COST * len(letters)
    best = {path.position: _Path(path.cost + unmatched_cost, path.position, range(0), path) for path in beam}
    for first in _starts(beam, letters, script):
        costs = [path.cost + _cost_of_moving(path.position, first, script) for path in beam]
        cost_so_far = min(costs)
        before = beam[costs.index(cost_so_far)]
        nearest = max(script.word_at(script.offsets[first] + len(letters) // 2), first + 1)
        furthest = script.word_at(script.offsets[first] + len(letters) * 3 // 2 + SPARE_ERRORS) + 1
        for stop in range(nearest, min(furthest, len(script)) + 1):
            errors = Levenshtein.distance(letters, script.spelling(first, stop))
            cost = cost_so_far + errors + MID_SENTENCE_COST * (1 - script.boundary_score(stop))
            if stop not in best or cost < best[stop].cost:
                best[stop] = _Path(cost, stop, range(first, stop), before)
    return sorted(best.values(), key=lambda path: path.cost)[:BEAM_WIDTH]


def _starts(beam: list[_Path], letters: str, script: Script) -> list[int]:
    """Candidate first words: where the beam's paths are, and where a fuzzy search finds the segment."""
    if not letters:
        return []
    starts = {path.position + skipped for path in beam for skipped in range(NEARBY_WORDS + 1)}
    if len(letters) >= MIN_LETTERS_TO_SEARCH:
        here = script.offsets[beam[0].position]
        ahead = (here, here + NEARBY_LETTERS)
        behind = (max(here - NEARBY_LETTERS // 4, 0), here + len(letters))
        for low, high in (ahead, behind, (0, len(script.letters))):
            if found := fuzz.partial_ratio_alignment(letters, script.letters[low:high]):
                word = script.word_at(low + found.dest_start)
                starts.update(range(word - NEARBY_WORDS, word + NEARBY_WORDS + 2))
    return sorted(start for start in starts if 0 <= start < len(script))


def _cost_of_moving(position: int, first: int, script: Script) -> float:
    if first == position:
        return 0
    skipped = script.offsets[first] - script.offsets[position]
    cost = min(SKIPPED_LETTER_COST * skipped, JUMP_COST) if first > position else JUMP_COST
    return cost + MID_SENTENCE_COST * (1 - script.boundary_score(first))


def _has_long_indel(transcribed: str, written: str) -> bool:
    """Whether several words in a row are added or missing."""
    edits = [edit for edit in Levenshtein.editops(written, transcribed) if edit.tag != "replace"]
    for index, edit in enumerate(edits):
        position = edit.src_pos + edit.dest_pos
        near = [other.tag for other in edits[index:] if other.src_pos + other.dest_pos < position + INDEL_WINDOW]
        if abs(near.count("insert") - near.count("delete")) > MAX_INDEL_LETTERS:
            return True
    return False


def _reject_lookalikes(matches: list[Match]) -> None:
    """Reject weak matches that continue neither neighbour, since an aside can resemble some sentence by chance."""
    found = [index for index, match in enumerate(matches) if not match.fault]
    if len(found) < MIN_SEGMENTS_TO_COMPARE:
        return
    least_agreement = statistics.median(matches[index].agreement for index in found) - LOOKALIKE_SHORTFALL
    runs = [matches[index].words for index in found]
    # For each run and then for the end, whether it starts where the one before it stopped.
    continues = [abs(after.start - before.stop) <= NEARBY_WORDS for before, after in pairwise(runs)]
    continues = [runs[0].start == 0, *continues, False]
    for number, index in enumerate(found):
        is_alone = not (continues[number] or continues[number + 1])
        if is_alone and matches[index].agreement < least_agreement:
            matches[index] = UNMATCHED


def _fill_gaps(matches: list[Match], transcribed: list[str], script: Script) -> None:
    """Give an unmatched segment the words between its neighbours' matches, if the lengths agree."""
    for index in range(1, len(matches) - 1):
        before, match, after = matches[index - 1 : index + 2]
        if match.fault != NOT_IN_SCRIPT or before.fault or after.fault or before.words.stop >= after.words.start:
            continue
        words = range(before.words.stop, after.words.start)
        written = script.spelling(words.start, words.stop)
        difference = abs(len(written) - len(transcribed[index]))
        is_as_long = difference <= min(MAX_LENGTH_SHARE * len(written) + SPARE_ERRORS, MAX_INDEL_LETTERS)
        agreement = Levenshtein.normalized_similarity(written, transcribed[index])
        if is_as_long and (agreement >= MIN_AGREEMENT_IN_A_GAP or len(words) <= NEARBY_WORDS):
            matches[index] = Match(words, round(agreement, 3))
