"""Musical time in a recording that is edited: the beats that new audio follows, and the bars that chords count."""

import math

import numpy as np

from audiotrain.audio import beats as tracking
from audiotrain.audio.reading import in_blocks
from audiotrain.audio.recording import converted
from audiotrain.audio.tags import TempoTags
from audiotrain.models.inpainting import Edit
from audiotrain.models.timing import DEFAULT_METER, Timing
from audiotrain.text.captions import Meter
from audiotrain.utils import console
from audiotrain.utils.errors import UserError

BEATS_PER_BAR = range(1, 33)
SAME_TEMPO = 0.04  # As a share of the tempo.
NEAR_SECONDS = 4.0  # A beat that ends so long before a span still goes on through the span.
EARLY_BARS = 0.125  # A span that starts so little before a downbeat starts with that bar.


def beats_of_edit(edit: Edit, timing: Timing) -> np.ndarray:
    """The recording's own beats. A stated tempo settles the tracker's doubts, or stands in if it finds no beat."""
    recording, tags = edit.recording, edit.tags or TempoTags(None)
    if timing.meter and timing.meter.quarters not in BEATS_PER_BAR:
        raise UserError(f"A recording's beats are tracked in quarter notes, so --meter cannot be {timing.meter}.")
    bpm, meter = timing.bpm or tags.bpm, timing.meter or (tags.meter and Meter(*tags.meter))
    per_bar = int(meter.quarters) if meter and meter.quarters in BEATS_PER_BAR else None
    if bpm and per_bar and tags.bars and math.isclose(recording.seconds * bpm / 60, tags.bars * per_bar, abs_tol=0.01):
        return _steady_beats(0, 60 / bpm, tags.bars * per_bar, 0, per_bar)  # Whole bars, so every beat is known.

    blocks = converted(in_blocks(recording.samples), recording.rate, tracking.RATE, channels=1)
    beats = tracking.track_beats((block[0] for block in blocks), bpm, per_bar)
    start, stop = edit.span.start / recording.rate, edit.span.stop / recording.rate
    if len(beats):
        found = 60 / beats["period"][np.abs(beats["time"] - start).argmin()]
        if timing.bpm and not math.isclose(found, timing.bpm, rel_tol=SAME_TEMPO):
            console.warn(f"the recording is at about {found:.0f} bpm, and the new audio follows that and not --bpm.")
        return _bridged(beats, start, stop)
    if bpm:
        console.warn(f"the recording has no clear beat, so {bpm:g} bpm is counted from its start.")
        return _steady_beats(0, 60 / bpm, math.ceil(recording.seconds * bpm / 60), 0, per_bar or DEFAULT_METER.notes)
    if timing.needs_tempo:
        raise UserError("The recording has no clear beat for --chords or --meter to follow. Give its --bpm.")
    return beats


def bars_of_edit(edit: Edit, beats: np.ndarray, times: np.ndarray) -> np.ndarray:
    """How many bars have passed at these times, since the downbeat of the bar in which the span starts."""
    first, last = beats[0], beats[-1]
    bars = np.cumsum(np.diff(beats["place"] / beats["meter"], prepend=0) % 1)
    times = np.append(times, edit.span.start / edit.recording.rate)
    before = (times - first["time"]).clip(max=0) / (first["period"] * first["meter"])
    after = (times - last["time"]).clip(min=0) / (last["period"] * last["meter"])
    passed = np.interp(times, beats["time"], bars) + before + after
    return passed[:-1] - math.floor(passed[-1] + EARLY_BARS)


def _bridged(beats: np.ndarray, start: float, stop: float) -> np.ndarray:
    """The beats, continued steadily across a span that the tracker lost them in, such as a silent gap."""
    is_lost = np.diff(beats["time"], append=math.inf) > 2 * beats["period"]
    for index in reversed(np.flatnonzero(is_lost & (beats["time"] > start - NEAR_SECONDS) & (beats["time"] < stop))):
        time, period, place, meter = beats[index].tolist()
        end = beats["time"][index + 1] - period / 2 if index + 1 < len(beats) else math.inf
        count = math.ceil((min(end, stop + period) - time) / period)
        beats = np.insert(beats, index + 1, _steady_beats(time, period, count, place, meter)[1:])
    return beats


def _steady_beats(time: float, period: float, count: int, place: int, meter: int) -> np.ndarray:
    return np.array(
        [(time + n * period, period, (place + n) % meter, meter) for n in range(count)], tracking.BEAT_RECORD
    )
