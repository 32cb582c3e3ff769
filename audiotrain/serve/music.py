"""The work for one request for music: its uploads, the limit on its length, and messages in the API's own terms."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from audiotrain import audio
from audiotrain.audio import beats
from audiotrain.audio.writing import encoded
from audiotrain.codec import chroma
from audiotrain.models.base import AudioLM
from audiotrain.models.beat_grid import has_beat_grid
from audiotrain.models.generation import GenerationRequest
from audiotrain.models.timing import Tempo, Timing
from audiotrain.serve.options import MAX_RECORDING_RATE, MAX_UPLOAD_BYTES
from audiotrain.serve.protocol import APIError
from audiotrain.serve.scheduler import Work
from audiotrain.text.captions import Meter
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import write_bytes

# The option of `generate` for each field of a request. In the API, `input` is the text.
OPTION_OF_FIELD = {
    name: name for name in ("duration", "bpm", "bars", "meter", "loop", "chords", "melody", "inpaint", "vary")
} | {"recording": "input"}
FIELD_OF_OPTION = {option: field for field, option in OPTION_OF_FIELD.items()}
UPLOADS = ("melody", "recording")
FLAG = re.compile(rf"(?<![\w-])--({'|'.join(FIELD_OF_OPTION)})\b")
FIELD = re.compile(rf"\b({'|'.join(OPTION_OF_FIELD)})\b")

NO_GRID = "This model has no beat grid"
NOT_MASKED = "Only a masked model, such as MAGNeT, can change a recording"
WHY_NOT_TAKEN = (
    dict.fromkeys(("melody", "chords"), "This model follows no tune")
    | dict.fromkeys(("bpm", "bars", "meter"), NO_GRID)
    | dict.fromkeys(("recording", "inpaint", "vary"), NOT_MASKED)
)


def music_work(model: AudioLM, text: str, fields: dict[str, Any], options: dict[str, Any], limit: float) -> Work:
    """`fields` are those of `OPTION_OF_FIELD` that the request gives, and `options` are any others of `generate`.

    Call this in the request's own thread, where decoding an upload holds up no other client.
    """
    _check_fields(model, fields)
    fields = dict(fields)
    with _in_the_apis_terms():
        _check_stated_length(text, fields, limit)
    has_frames = any(not isinstance(value, str) for value in options.get("conditions", {}).values())
    has_length = has_frames or fields.keys() & {"duration", "bars", "chords", *UPLOADS}
    if not has_length and model.window / model.codec.frame_rate > limit:
        fields["duration"] = limit
    if "melody" in fields:
        has_own_length = bool(fields.keys() & {"duration", "bars"})
        fields["melody"] = _read_melody(fields["melody"], fields.get("duration", limit), has_own_length)
    if "recording" in fields:
        _check_recording(fields["recording"], limit)
        if has_beat_grid(model.conditioner):
            _start_beat_tracker()

    def make_request() -> GenerationRequest:
        with tempfile.TemporaryDirectory() as folder:
            paths = {name: Path(folder, name) for name in UPLOADS if name in fields}
            for name, path in paths.items():
                write_bytes(path, fields[name])
            with _in_the_apis_terms(paths):
                given = {OPTION_OF_FIELD[name]: value for name, value in (fields | paths).items()}
                request = model.take(text, **options, **given)
        tags = request.tags  # Only now is a loop's length known, since it is rounded to whole bars.
        if tags and tags.bpm and tags.meter and tags.bars and "recording" not in fields:
            _check_bars(tags.bars, Tempo(tags.bpm, Meter(*tags.meter)), limit, "loop")
        return request

    return Work(model, make_request)


def _check_fields(model: AudioLM, fields: Mapping[str, Any]) -> None:
    """The model refuses these requests too, but with advice for the command line."""
    for name in fields:
        if OPTION_OF_FIELD[name] not in model.option_names():
            reason = WHY_NOT_TAKEN.get(name, f"This model takes no {name}")
            raise APIError(400, f"{reason}. Leave out {name}.", param=name)
        if name in ("inpaint", "vary") and "recording" not in fields:
            raise APIError(400, f"{name} needs a recording: an audio file's content, in base64.", param="recording")
        if name in ("duration", "bars") and "recording" in fields:
            raise APIError(400, f"A recording keeps its own length. Leave out {name}.", param=name)
    if "recording" in fields and not fields.keys() & {"inpaint", "vary"}:
        raise APIError(400, 'Say how to change the recording, as in "inpaint": "4-6" or "vary": 0.3.', param="inpaint")


@cache
def _start_beat_tracker() -> None:
    """The first tracking imports and compiles librosa, for seconds. In the scheduler it would stall every stream."""
    clicks = np.zeros(beats.PULSE_SECONDS * beats.RATE, np.float32)
    clicks[:: beats.RATE // 2] = 1
    beats.track_beats([clicks])


@contextmanager
def _in_the_apis_terms(uploads: Mapping[str, Path] | None = None) -> Iterator[None]:
    """The block's errors and warnings name a request's fields, in place of command-line flags and temporary files."""

    def reworded(message: str) -> str:
        for name, path in (uploads or {}).items():
            message = message.replace(str(path), f"The {name}" if message.startswith(str(path)) else f"the {name}")
        return FLAG.sub(lambda flag: FIELD_OF_OPTION[flag[1]], message)

    try:
        with console.collect_warnings() as warnings:
            yield
    except UserError as error:
        message = reworded(" ".join(map(str, error.args)))
        field = FIELD.search(message)
        raise APIError(400, message, param=field[0] if field else None) from error
    for warning in warnings:
        console.warn(reworded(warning))


# Length


def _check_stated_length(text: str, fields: Mapping[str, Any], limit: float) -> None:
    """This comes before the model sees the request, since even planning a day of music takes time and memory."""
    if fields.get("duration", 0) > limit:
        raise APIError(400, f"duration is over this server's limit of {limit:g} s.", param="duration")
    bpm, bars, meter, chords, duration = map(fields.get, ("bpm", "bars", "meter", "chords", "duration"))
    timing = Timing.checked(bpm, bars, meter, chords, False, duration)
    tempo = timing.tempo_for(text)
    if tempo and "recording" not in fields and (length := timing.bars_for(tempo, limit)):
        _check_bars(length, tempo, limit, "bars" if bars else "chords")


def _check_bars(bars: int, tempo: Tempo, limit: float, field: str) -> None:
    seconds = bars * tempo.bar_seconds
    if round(seconds, 6) > limit:
        most = int(round(limit / tempo.bar_seconds, 6))
        advice = f"Set bars to {most} or fewer." if most else "Give a faster bpm or a shorter meter."
        length = f"{console.count(bars, 'bar')} at {tempo.bpm:g} bpm would last {seconds:.5g} s"
        raise APIError(400, f"{length}, which is over this server's limit of {limit:g} s. {advice}", param=field)


# Uploads. Only as much as is needed is decoded, since a small file can unpack to hours.


@contextmanager
def _uploaded(content: bytes, field: str) -> Iterator[audio.Member]:
    """Read as an archive's member, an uploaded playlist cannot make the decoder open other files."""
    if len(content) > MAX_UPLOAD_BYTES:
        message = f"The {field} is over the limit of {MAX_UPLOAD_BYTES:,} bytes. Send a FLAC or an MP3 file."
        raise APIError(413, message, param=field)
    with tempfile.TemporaryDirectory() as folder:
        write_bytes(Path(folder, field), content)
        try:
            yield audio.Member(str(Path(folder, field)), field, 0, len(content))
        except audio.AudioError as error:
            raise APIError(400, f"The {field} is not an audio file that can be read.", param=field) from error


def _read_melody(content: bytes, seconds: float, may_cut: bool) -> bytes:
    """The first `seconds` of an upload, as a plain WAV file."""
    wanted = round(seconds * chroma.RATE)
    with _uploaded(content, "melody") as upload:
        samples = audio.read(upload, chroma.RATE, samples=wanted + 1, channels=2)
    if samples.shape[1] > wanted and not may_cut:
        message = f"The melody is over this server's limit of {seconds:g} s. Give a duration."
        raise APIError(400, message, param="melody")
    return encoded(audio.within_full_scale(samples), chroma.RATE, "wav")


def _check_recording(content: bytes, limit: float) -> None:
    """The model is given the upload as it is, with its own bit depth and tags, once all of it has decoded here."""
    with _uploaded(content, "recording") as upload, audio.decode(upload) as source:
        if source.channels > 2 or source.rate > MAX_RECORDING_RATE:
            found = f"{console.count(source.channels, 'channel')} at {source.rate:,} Hz"
            message = f"The recording has {found}. Send mono or stereo, at no more than {MAX_RECORDING_RATE:,} Hz."
            raise APIError(400, message, param="recording")
        frames = 0
        for block in source.blocks:
            frames += len(block)
            if frames > round(limit * source.rate):
                message = f"The recording is over this server's limit of {limit:g} s. Send a shorter part of it."
                raise APIError(400, message, param="recording")
