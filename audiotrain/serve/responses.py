"""A response that plays while it is made, and stops the work when its listener leaves."""

import asyncio
import base64
import json
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from audiotrain.audio.encoding import FORMATS, Encoder
from audiotrain.models.base import AudioLM
from audiotrain.models.takes import Take
from audiotrain.serve.refusals import refusal_for
from audiotrain.serve.scheduler import EvaluationASR, Scheduler
from audiotrain.utils.destinations import AUDIO_COMMENT
from audiotrain.utils.errors import without_local_paths

MAX_NOTES = 4
MAX_NOTE_CHARACTERS = 200  # They go in a header.


class AudioResponse(Response):
    """Nothing is sent before the first sound, so that a mistake still gets its own status."""

    def __init__(self, scheduler: Scheduler, model: AudioLM, make_take: Callable[[], Take], format: str) -> None:
        self.background = None
        self.status_code = 200
        self.init_headers({"Content-Type": FORMATS[format].media_type})
        self._scheduler = scheduler
        self._model = model
        self._make_take = make_take
        self._format = format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()
        # Few programs read a FLAC file whose header states no length.
        whole = self._format == "flac"
        # Many clients skip exactly 44 bytes of a WAV stream, and would play a tag as a click.
        comment = "" if self._format == "wav" else AUDIO_COMMENT
        encoder = Encoder(self._format, self._model.sample_rate, self._model.channels, whole, comment)
        listener = EvaluationASR(
            self._model, self._make_take, encoder, lambda item: loop.call_soon_threadsafe(queue.put_nowait, item)
        )
        self._scheduler.add(listener)
        tasks = [asyncio.create_task(work) for work in (self._relay(listener, queue, send), _until_gone(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._scheduler.remove(listener)
            for task in tasks:
                task.cancel()

    async def _relay(
        self, listener: EvaluationASR, queue: "asyncio.Queue[bytes | Exception | None]", send: Send
    ) -> None:
        item = await _next_with_content(queue)
        if isinstance(item, Exception):
            raise refusal_for(item)
        notes = [without_local_paths(note)[:MAX_NOTE_CHARACTERS] for note in listener.notes[:MAX_NOTES]]
        self.headers["X-Notes"] = json.dumps(notes)
        self.headers["X-Sample-Rate"] = str(listener.encoder.rate)
        self.headers["X-Channels"] = str(self._model.channels)
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        while isinstance(item, bytes):
            await send({"type": "http.response.body", "body": self._framed(item), "more_body": True})
            item = await _next_with_content(queue)
        if item is None:  # After a failure the body is left unended, so that no client takes it for whole.
            await send({"type": "http.response.body", "body": self._ending(listener)})

    def _framed(self, content: bytes) -> bytes:
        return content

    def _ending(self, listener: EvaluationASR) -> bytes:
        return b""


class EventsResponse(AudioResponse):
    """The same as server-sent events. Its usage counts characters in, and the codec's frames out."""

    def __init__(self, *arguments: Any, characters: int) -> None:
        super().__init__(*arguments)
        self.headers["Content-Type"] = "text/event-stream"
        self._characters = characters

    def _framed(self, content: bytes) -> bytes:
        return _event(type="speech.audio.delta", audio=base64.b64encode(content).decode())

    def _ending(self, listener: EvaluationASR) -> bytes:
        frames = round(listener.seconds_made * listener.model.codec.frame_rate)
        usage = {"input_tokens": self._characters, "output_tokens": frames, "total_tokens": self._characters + frames}
        return _event(type="speech.audio.done", usage=usage)


def _event(**fields: Any) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


async def _next_with_content(queue: "asyncio.Queue[bytes | Exception | None]") -> bytes | Exception | None:
    while True:
        item = await queue.get()
        if item != b"":
            return item


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
