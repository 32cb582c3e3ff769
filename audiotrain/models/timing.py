"""Musical time in generation: from `bpm`, `bars`, `meter`, `chords` and `loop` to a grid and an exact length."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from audiotrain.audio.beats import BEAT_RECORD
from audiotrain.models.beat_grid import grid_at, steady_grid
from audiotrain.nn.decoding import whole_number
from audiotrain.text.captions import BPM_RANGE, Meter, meter_in_caption, parse_meter, tempo_in_caption
from audiotrain.text.chords import Bar, parse_chords
from audiotrain.utils.errors import UserError

DEFAULT_BPM = 120.0  # For bars or chords with no tempo.
DEFAULT_METER = Meter(4, 4)
FITTED_BEATS = 32  # A recording's tempo is that of so many last beats.
LONGEST_SILENT_END = 4.0  # Seconds without a beat at the end of a recording, across which its grid still goes on.
WHOLE_BPM_TOLERANCE = 0.2  # A measured tempo this near to a whole number is taken as that number.


class Tempo(NamedTuple):
    """A steady tempo. As in a DAW, `bpm` counts quarter notes whatever the meter."""

    bpm: float
    meter: Meter = DEFAULT_METER
    first_beat: float = 0.0  # The place in the bar at which the audio starts. Only a continuation starts inside a bar.

    @property
    def bar_seconds(self) -> float:
        return self.meter.quarters * 60 / self.bpm

    def grid(self, times: np.ndarray) -> np.ndarray:
        return steady_grid(times, self.bpm, self.meter.quarters, self.first_beat)

    def bars_at(self, times: np.ndarray) -> np.ndarray:
        """How many bars have passed at these times, since the downbeat of the first."""
        return times / self.bar_seconds + self.first_beat / self.meter.quarters


@dataclass(frozen=True, eq=False)
class Timing:
    """What a caller asked of musical time. A text may add its tempo and meter."""

    bpm: float | None = None
    bars: int | None = None
    meter: Meter | None = None
    chords: tuple[Bar, ...] = ()
    loop: bool = False
    seconds: float | None = None  # The duration, if that was given.
    heard: np.ndarray = field(default_factory=lambda: np.zeros(0, BEAT_RECORD))  # A prompt's beats, before time 0.

    @classmethod
    def checked(cls, bpm: Any, bars: Any, meter: Any, chords: Any, loop: Any, seconds: float | None) -> Self:
        slowest, fastest = BPM_RANGE
        if bpm is not None and not (isinstance(bpm, Real) and slowest <= float(bpm) <= fastest):
            raise UserError(f"bpm must be a number from {slowest} to {fastest}, not {bpm!r}.")
        if bars is not None:
            bars = whole_number("bars", bars)
            if bars < 1:
                raise UserError(f"bars must be 1 or more, not {bars}.")
            if seconds is not None:
                raise UserError("bars and duration both set the length. Give only one of them.")
        if not isinstance(loop, bool | np.bool_):
            raise UserError(f"loop must be True or False, not {loop!r}.")
        return cls(
            bpm=None if bpm is None else float(bpm),
            bars=bars,
            meter=None if meter is None else parse_meter(meter),
            chords=() if chords is None else parse_chords(chords),
            loop=bool(loop),
            seconds=seconds,
        )

    @property
    def needs_tempo(self) -> bool:
        return bool(self.bpm or self.bars or self.meter or self.chords)

    def tempo_for(self, text: str) -> Tempo | None:
        """The options decide first, then a prompt's own beat, and then the text. None leaves the time free."""
        own = self._tempo_of_prompt()
        if own:
            return Tempo(self.bpm or own.bpm, self.meter or own.meter, own.first_beat)
        bpm = self.bpm or tempo_in_caption(text) or (DEFAULT_BPM if self.needs_tempo else None)
        return Tempo(bpm, self.meter or meter_in_caption(text) or DEFAULT_METER) if bpm else None

    def bars_for(self, tempo: Tempo, default_seconds: float) -> int | None:
        """The length in bars, unless it is in seconds. A loop has whole bars, or it would stumble at its seam."""
        if self.bars or (self.chords and self.seconds is None):
            return self.bars or len(self.chords)
        return max(1, round((self.seconds or default_seconds) / tempo.bar_seconds)) if self.loop else None

    def grid_of_prompt(self, times: np.ndarray) -> np.ndarray:
        """The grid at these negative times. After the last beat that was heard it goes on steadily."""
        grid = grid_at(self.heard, times)
        own = self._tempo_of_prompt()
        if own:
            is_past = times >= self.heard["time"][-1]
            grid[is_past] = own.grid(times[is_past])
        return grid

    def _tempo_of_prompt(self) -> Tempo | None:
        beats = self.heard[-FITTED_BEATS:]
        if not len(beats) or beats["time"][-1] < -LONGEST_SILENT_END:
            return None
        # Only the last beats that follow each other at about the final tempo.
        steps = np.diff(beats["time"]) / beats["period"][-1]
        breaks = np.flatnonzero(np.abs(steps - 1) > 0.1)
        times = beats["time"][breaks[-1] + 1 if len(breaks) else 0 :]
        period, last_time = np.polyfit(np.arange(len(times)) - (len(times) - 1), times, 1)
        bpm = 60 / float(period)
        bpm = float(round(bpm)) if math.isclose(bpm, round(bpm), abs_tol=WHOLE_BPM_TOLERANCE) else round(bpm, 2)
        count = int(beats["meter"][-1])
        return Tempo(bpm, Meter(count, 4), float(beats["place"][-1] - last_time / period) % count)
