"""Encoding an audiobook: AAC in an MP4 file, with chapters, a title, an author and a cover."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from audiotrain.audio.decoding import deferred_interrupts
from audiotrain.audio.tags import TempoTags, text_tags

BITS_PER_SECOND = 64_000  # For each channel. Shops sell audiobooks at this rate.
MAX_TITLE_BYTES = 255  # In the chapter list that most players outside Apple's read.
MAX_COVER_PIXELS = 2400  # On each side.
MAX_DECODED_PIXELS = 80_000_000
COVER_FORMATS = ("JPEG", "PNG", "GIF", "WEBP")  # Pillow would start another program for some formats.
AUDIOBOOK_MEDIA_TYPE = "2"
# With its index first, a file plays while it downloads.
CONTAINER_OPTIONS = {"brand": "M4B ", "movflags": "+faststart"}


class Cover(NamedTuple):
    content: bytes
    codec: str
    size: tuple[int, int]


class ChapterMark(NamedTuple):
    title: str
    start: int  # In samples.
    end: int


class BookTags(NamedTuple):
    title: str = ""
    author: str = ""
    cover: Cover | None = None
    chapters: Sequence[ChapterMark] = ()


def as_cover(picture: bytes) -> Cover | None:
    """A picture as a JPEG or PNG that players show, or None if it cannot be decoded."""
    from PIL import Image

    try:
        image = Image.open(BytesIO(picture), formats=COVER_FORMATS)
        if image.width * image.height > MAX_DECODED_PIXELS:
            return None
        image.load()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    if image.format in ("JPEG", "PNG") and image.mode != "CMYK" and max(image.size) <= MAX_COVER_PIXELS:
        return Cover(picture, "png" if image.format == "PNG" else "mjpeg", image.size)
    image.thumbnail((MAX_COVER_PIXELS, MAX_COVER_PIXELS))
    converted = BytesIO()
    image.convert("RGB").save(converted, "JPEG", quality=90)
    return Cover(converted.getvalue(), "mjpeg", image.size)


def encode_m4b(
    path: Path,
    blocks: Iterable[np.ndarray],
    rate: int,
    channels: int,
    comment: str,
    tags: BookTags,
    tempo: TempoTags | None,
) -> None:
    """Encode all the blocks as one stream, so that chapters have no joins. `path` is a temporary file."""
    rates = av.Codec("aac", "w").audio_rates or [rate]
    layout = "mono" if channels == 1 else "stereo"
    with av.open(path.absolute(), "w", format="mp4", container_options=CONTAINER_OPTIONS) as container:
        stream = container.add_stream(
            "aac", min((one for one in rates if one >= rate), default=max(rates)), layout=layout
        )
        stream.bit_rate = BITS_PER_SECOND * channels
        # Twice as fast as FFmpeg's default coder, which is made for lower rates.
        stream.codec_context.options = {"aac_coder": "fast"}
        _add_tags(container, tags, comment, rate)
        container.metadata.update(text_tags(tempo, "mp4"))
        samples_done = 0
        for block in blocks:
            planes = np.ascontiguousarray(np.atleast_2d(block), np.float32)
            frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=layout)
            frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), samples_done
            samples_done += frame.samples
            with deferred_interrupts():
                container.mux(stream.encode(frame))
        with deferred_interrupts():
            container.mux(stream.encode(None))


def _add_tags(container: Any, tags: BookTags, comment: str, rate: int) -> None:
    # Players show the album as the book's name.
    names = {"title": tags.title, "album": tags.title, "artist": tags.author, "album_artist": tags.author}
    container.metadata.update({key: _tag(text) for key, text in (names | {"comment": comment}).items() if text})
    container.metadata.update(genre="Audiobook", media_type=AUDIOBOOK_MEDIA_TYPE)
    container.set_chapters(
        [
            {
                "id": number,
                "start": start,
                "end": end,
                "time_base": Fraction(1, rate),
                "metadata": {"title": _tag(title).encode()[:MAX_TITLE_BYTES].decode(errors="ignore")},
            }
            for number, (title, start, end) in enumerate(tags.chapters)
        ]
    )
    if tags.cover:
        picture = container.add_mux_stream(tags.cover.codec, width=tags.cover.size[0], height=tags.cover.size[1])
        picture.disposition = av.stream.Disposition.attached_pic.value
        packet = av.Packet(tags.cover.content)
        packet.stream, packet.pts, packet.dts = picture, 0, 0
        container.mux(packet)


def _tag(text: str) -> str:
    """One line of valid Unicode. A title may come from a file name with undecodable bytes."""
    return " ".join(text.replace("\0", "").split()).encode(errors="replace").decode()
