"""Musical time in generation: from `bpm`, `bars`, `meter`, `chords` and `loop` to a grid and an exact length."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from audiotrain.audio.beats import BEAT_RECORD
from audiotrain.audio.tags import TempoTags
from audiotrain.models.beat_grid import beats_of_samples, grid_at, steady_grid
from audiotrain.nn.decoding import whole_number
from audiotrain.text.captions import BPM_RANGE, Meter, meter_in_caption, parse_meter, tempo_in_caption
from audiotrain.text.chords import Bar, parse_chords
from audiotrain.utils import console
from audiotrain.utils.errors import UserError

DEFAULT_BPM = 120.0  # For bars or chords with no tempo.
DEFAULT_METER = Meter(4, 4)
FITTED_BEATS = 32  # A recording's tempo is that of so many last beats.
LONGEST_SILENT_END = 4.0  # Seconds without a beat at the end of a recording, across which its grid still goes on.
DOWNBEAT_TOLERANCE = 0.05  # In beats.
STATED_BPM_TOLERANCE = 0.006  # A measured tempo within this share of a stated tempo is taken as that tempo.
WHOLE_BPM_TOLERANCE = 0.2  # A measured tempo this near to a whole number is taken as that number.


class Tempo(NamedTuple):
    """A steady tempo. As in a DAW, `bpm` counts quarter notes whatever the meter."""

    bpm: float
    meter: Meter = DEFAULT_METER
    first_beat: float = 0.0  # The place in the bar at which the audio starts. Only a continuation starts inside a bar.

    @property
    def bar_seconds(self) -> float:
        return self.meter.quarters * 60 / self.bpm

    @property
    def starts_on_downbeat(self) -> bool:
        return abs(math.remainder(self.first_beat, self.meter.quarters)) < DOWNBEAT_TOLERANCE

    def grid(self, times: np.ndarray) -> np.ndarray:
        return steady_grid(times, self.bpm, self.meter.quarters, self.first_beat)

    def bars_at(self, times: np.ndarray) -> np.ndarray:
        """How many bars have passed at these times, since the downbeat of the first."""
        return times / self.bar_seconds + self.first_beat / self.meter.quarters


@dataclass(frozen=True, eq=False)
class PromptAudio:
    """The end of a recording that is continued. Its times are negative, since it ends where the new audio starts."""

    samples: np.ndarray
    rate: int
    tags: TempoTags  # The file's. They have `bars` only if the file is that long.

    def beat(self, bpm: float | None, meter: Meter | None) -> tuple[Tempo | None, np.ndarray]:
        """The tempo at its end, if its beat is clear, and its beats. `bpm` and `meter` settle the tracker's doubts."""
        tagged_meter = self.tags.meter and Meter(*self.tags.meter)
        if self.tags.bpm and tagged_meter and self.tags.bars:  # It ends on a bar line, so it needs no tracking.
            return Tempo(self.tags.bpm, tagged_meter), np.zeros(0, BEAT_RECORD)
        bpm, meter = self.tags.bpm or bpm, tagged_meter or meter
        beats = beats_of_samples(self.samples, self.rate, bpm, meter.quarter_beats if meter else None)
        beats["time"] -= self.samples.shape[-1] / self.rate
        if not len(beats) or beats["time"][-1] < -LONGEST_SILENT_END:
            return None, beats

        # Only the last beats that follow each other at about the final tempo.
        last, times = beats[-1], beats["time"][-FITTED_BEATS:]
        breaks = np.flatnonzero(np.abs(np.diff(times) / last["period"] - 1) > 0.1)
        times = times[breaks[-1] + 1 if len(breaks) else 0 :]
        period, last_time = map(float, np.polyfit(np.arange(1 - len(times), 1), times, 1))
        measured = 60 / period
        if not (bpm and math.isclose(measured, bpm, rel_tol=STATED_BPM_TOLERANCE)):
            is_whole = math.isclose(measured, round(measured), abs_tol=WHOLE_BPM_TOLERANCE)
            bpm = round(measured, 0 if is_whole else 2)
        place = (int(last["place"]) - last_time / period) % int(last["meter"])
        return Tempo(bpm, meter or Meter(int(last["meter"]), 4), place), beats


@dataclass(frozen=True, eq=False)
class Timing:
    """What a caller asked of musical time. A text may add its tempo and meter."""

    bpm: float | None = None
    bars: int | None = None
    meter: Meter | None = None
    chords: tuple[Bar, ...] = ()
    loop: bool = False
    seconds: float | None = None  # The duration, if that was given.
    prompt: PromptAudio | None = None  # The recording to continue, if the model keeps time.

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
        """The tempo of the options, or else of the text. None leaves the time free."""
        bpm = self.bpm or tempo_in_caption(text) or (DEFAULT_BPM if self.needs_tempo else None)
        return Tempo(bpm, self.meter or meter_in_caption(text) or DEFAULT_METER) if bpm else None

    def tempo_after_prompt(self, text: str, times: np.ndarray) -> tuple[Tempo | None, np.ndarray]:
        """The tempo that continues the prompt, unless the options change it, and the prompt's grid at these times."""
        assert self.prompt
        own, beats = self.prompt.beat(self.bpm or tempo_in_caption(text), self.meter or meter_in_caption(text))
        grid = grid_at(beats, times)
        if not own:
            tempo = replace(self, bpm=self.bpm or self.prompt.tags.bpm).tempo_for(text)
            if tempo:
                console.warn(f"the prompt does not end with a clear beat, so {tempo.bpm:g} bpm starts at its end.")
            return tempo, grid
        is_after_beats = times >= beats["time"].max(initial=-math.inf)
        grid[is_after_beats] = own.grid(times[is_after_beats])
        return Tempo(self.bpm or own.bpm, self.meter or own.meter, own.first_beat), grid

    def bars_for(self, tempo: Tempo, default_seconds: float) -> int | None:
        """The length in bars, unless it is in seconds. A loop has whole bars, or it would stumble at its seam."""
        if self.bars or (self.chords and self.seconds is None):
            return self.bars or len(self.chords)
        if not self.loop:
            return None
        bars = max((self.seconds or default_seconds) / tempo.bar_seconds, 1)
        return round(bars) if self.seconds else 2 ** round(math.log2(bars))
