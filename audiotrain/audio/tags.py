"""The tempo in an audio file's tags, as DAWs read it."""

from typing import NamedTuple


class TempoTags(NamedTuple):
    bpm: float  # Quarter notes a minute.
    meter: tuple[int, int]  # Such as (6, 8).
    bars: int | None  # The length, if that is a whole number of bars.
    loop: bool  # Whether the end leads into the start.
