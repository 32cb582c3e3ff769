"""Encoding audio as a stream of bytes that can be played while it arrives, for a pipe or an HTTP response."""

import struct
from io import BytesIO
from types import SimpleNamespace
from typing import Any, NamedTuple

import av
import numpy as np
import soxr

from audiotrain.audio.decoding import deferred_interrupts

PCM_RATE = 24000  # Raw samples say nothing of their rate, and this is what OpenAI's clients assume.
UNKNOWN_SIZE = 0xFFFFFFFF
BITS_PER_SECOND = 96_000  # For each channel.
SAMPLE_BYTES = 2


class Format(NamedTuple):
    media_type: str
    container: str = ""  # FFmpeg's names. Plain samples need neither.
    codec: str = ""


FORMATS = {
    "mp3": Format("audio/mpeg", "mp3", "libmp3lame"),
    "opus": Format("audio/ogg", "ogg", "libopus"),
    "aac": Format("audio/aac", "adts", "aac"),
    "flac": Format("audio/flac", "flac", "flac"),
    "wav": Format("audio/wav"),
    "pcm": Format("audio/pcm"),
}
# By default Ogg holds back a second of audio, and ADTS has no tags.
CONTAINER_OPTIONS = {"ogg": {"page_duration": "100000"}, "adts": {"write_id3v2": "1"}}


class Encoder:
    """Call `add` with each block of [samples] or [2, samples], and then `finish`. Each returns the bytes to send.

    With `whole`, only `finish` returns bytes, and the header then states the length.
    `comment` is a tag, which every format but pcm can hold.
    """

    def __init__(self, format: str, rate: int, channels: int, whole: bool = False, comment: str = "") -> None:
        self._format = FORMATS[format]
        self._channels = channels
        self._is_whole = whole
        self._comment = comment
        self._is_wav = format == "wav"
        self.rate = PCM_RATE if format == "pcm" else _nearest_rate(self._format.codec, rate)
        self._resampler = soxr.ResampleStream(rate, self.rate, channels) if rate != self.rate else None
        self._buffer: Any = BytesIO()
        self._samples_done = 0
        self._container: Any = None
        self._stream: Any = None
        if self._format.codec:
            self._open_container()
        elif self._is_wav:
            self._buffer.write(self._wav_header(UNKNOWN_SIZE))

    def add(self, samples: np.ndarray) -> bytes:
        self._encode(samples, is_last=False)
        return b"" if self._is_whole else self._drain()

    def finish(self) -> bytes:
        self._encode(np.zeros((self._channels, 0), np.float32), is_last=True)
        if self._container:
            with deferred_interrupts():
                self._container.mux(self._stream.encode(None))
                self._container.close()
        elif self._is_wav and self._is_whole:
            self._buffer.seek(0)
            self._buffer.write(self._wav_header(self._samples_done * self._channels * SAMPLE_BYTES))
        return self._drain()

    def close(self) -> None:
        """Free the codec's memory, whether or not it has finished."""
        if self._container:
            self._container.close()
        self._container = self._stream = self._buffer = None

    def _drain(self) -> bytes:
        content = bytes(self._buffer.getvalue())
        self._buffer.seek(0)
        self._buffer.truncate()
        return content

    def _open_container(self) -> None:
        # By default every format holds back a buffer's worth.
        options = {"flush_packets": "1", **CONTAINER_OPTIONS.get(self._format.container, {})}
        # A stream has no `seek`, so FFmpeg never goes back to what has been sent.
        file = self._buffer if self._is_whole else SimpleNamespace(write=self._buffer.write)
        self._container = av.open(file, "w", format=self._format.container, container_options=options)
        if self._comment:
            self._container.metadata["comment"] = self._comment
        self._layout = "mono" if self._channels == 1 else "stereo"
        self._stream = self._container.add_stream(self._format.codec, self.rate, layout=self._layout)
        self._stream.bit_rate = BITS_PER_SECOND * self._channels

    def _encode(self, samples: np.ndarray, is_last: bool) -> None:
        frames = np.ascontiguousarray(np.atleast_2d(samples).T, np.float32)
        if self._resampler:
            frames = self._resampler.resample_chunk(frames, last=is_last)
        interleaved = (frames.clip(-1, 1) * 32767).round().astype("<i2")
        if not self._container:
            self._buffer.write(interleaved.tobytes())
        elif len(frames):
            frame = av.AudioFrame.from_ndarray(interleaved.reshape(1, -1), format="s16", layout=self._layout)
            frame.sample_rate = self.rate
            frame.pts = self._samples_done
            with deferred_interrupts():
                self._container.mux(self._stream.encode(frame))
        self._samples_done += len(frames)

    def _wav_header(self, size: int) -> bytes:
        block = self._channels * SAMPLE_BYTES
        layout = struct.pack("<HHIIHH", 1, self._channels, self.rate, self.rate * block, block, 8 * SAMPLE_BYTES)
        tags = _chunk(b"LIST", b"INFO" + _chunk(b"ICMT", self._comment.encode() + b"\0")) if self._comment else b""
        chunks = b"WAVE" + _chunk(b"fmt ", layout) + tags + b"data" + struct.pack("<I", size)
        return b"RIFF" + struct.pack("<I", min(size + len(chunks), UNKNOWN_SIZE)) + chunks


def encoded(samples: np.ndarray, rate: int, format: str) -> bytes:
    encoder = Encoder(format, rate, len(np.atleast_2d(samples)), whole=True)
    return encoder.add(samples) + encoder.finish()


def _chunk(name: bytes, content: bytes) -> bytes:
    """A RIFF chunk, padded to an even length."""
    content += bytes(len(content) % 2)
    return name + struct.pack("<I", len(content)) + content


def _nearest_rate(codec: str, rate: int) -> int:
    """The codec's lowest sample rate that is at least `rate`, or else its highest."""
    rates = av.Codec(codec, "w").audio_rates if codec else None
    if not rates:
        return rate
    return min((other for other in rates if other >= rate), default=max(rates))
