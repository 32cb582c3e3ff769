"""The pauses and intonation that a text's layout and punctuation ask for, over those that a model predicts."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from audiotrain.text.phones import COMMA, QUESTION, STOP, Phone

# Within a sentence, a pause is kept from the shortest to the longest of these, in seconds.
PAUSE_SECONDS = {COMMA: (0.16, 0.35), STOP: (0.35, 0.6), QUESTION: (0.35, 0.6)}
WRAPPED_CHARACTERS = 55
LEADING_SECONDS = 0.06
TRAILING_SECONDS = 0.12
QUESTION_RISE = 8.0  # Semitones.
QUESTION_SECONDS = 0.25  # The least time that the rise takes.


def with_full_stops(text: str) -> str:
    """Headings, items and paragraphs often end with no mark. A long line that ends so has only been wrapped."""
    lines = [line.strip() for line in text.splitlines()]
    for index, (line, next_line) in enumerate(pairwise(lines)):
        is_wrapped = len(line) >= WRAPPED_CHARACTERS and next_line
        if line[-1:].isalnum() and not is_wrapped:
            lines[index] = f"{line}."
    return "\n".join(lines)


def with_pauses(phones: Sequence[Phone], seconds: Tensor) -> Tensor:
    """[S] durations in which every mark is heard, although a speaker may have read past many."""
    seconds = seconds.clone()
    for index, phone in enumerate(phones):
        if phone.is_pause:
            seconds[index] = seconds[index].clamp(*PAUSE_SECONDS[phone.symbol])
    seconds[0] = LEADING_SECONDS
    seconds[-1] = TRAILING_SECONDS
    return seconds


def with_questions(phones: Sequence[Phone], seconds: Tensor, semitones: Tensor) -> Tensor:
    """[S] pitches that rise before each question mark, from the last stressed vowel on.

    Half an hour of reading holds too few questions to learn that from.
    """
    semitones = semitones.clone()
    phrase_start = 1
    for index, phone in enumerate(phones):
        if phone.symbol == QUESTION:
            level = semitones[phrase_start:index].median()
            first = _start_of_rise(phones, seconds, phrase_start, index)
            lengths = seconds[first:index]
            progress = (lengths.cumsum(0) - lengths / 2) / lengths.sum()
            semitones[first:index] = level + QUESTION_RISE * (progress / progress[-1] - 0.15)
            semitones[index] = semitones[index - 1]
        if phone.is_pause:
            phrase_start = index + 1
    return semitones


def _start_of_rise(phones: Sequence[Phone], seconds: Tensor, phrase_start: int, end: int) -> int:
    """Letters have no stress, so there it is only the time that counts."""
    has_stress = any(phone.stress for phone in phones[phrase_start:end])
    is_past_stress = not has_stress
    for first in range(end - 1, phrase_start, -1):
        is_past_stress = is_past_stress or phones[first].stress > 0
        if is_past_stress and torch.sum(seconds[first:end]) >= QUESTION_SECONDS:
            return first
    return phrase_start
