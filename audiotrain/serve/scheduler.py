"""Generating for many clients at once: the scheduler's thread, and the responses that stream its audio.

One thread generates everything. It always works for the client whose audio will run out first, and adds other
requests to that batch.
"""

import asyncio
import base64
import json
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from audiotrain import audio
from audiotrain.audio.tempo import TempoChanger
from audiotrain.audio.writing import FORMATS, Encoder
from audiotrain.models.base import AudioLM
from audiotrain.models.generation import GenerationRequest
from audiotrain.serve.protocol import APIError, to_api_error
from audiotrain.utils import console
from audiotrain.utils.destinations import AUDIO_COMMENT
from audiotrain.utils.errors import UserError, without_local_paths

BATCHING_DELAY = 0.01  # Seconds that the first request to an idle server waits for others to batch with.
MAX_BATCH_WAIT = 1.0  # Seconds that a client without audio waits for a running batch to end.
SIGNAL_POLL_SECONDS = 0.5
SILENCE_SECONDS = 0.25  # The audio of a text with nothing to say.
MAX_NOTES = 4  # In the X-Notes header.
MAX_NOTE_CHARACTERS = 200

Output = bytes | Exception | None  # Encoded audio, a failure, or None for the end.


class Work(NamedTuple):
    """What a client asks for. `make_request` runs in the scheduler's thread, as eSpeak is not thread-safe."""

    model: AudioLM
    make_request: Callable[[], GenerationRequest | None]  # None stands for a short silence.
    tempo: float = 1.0  # Applied to the model's audio.


class Job:
    """Work in progress. Make it in the event loop that will read its `outputs`.

    `format`, `whole` and `comment` are those of its `Encoder`.
    """

    def __init__(self, work: Work, format: str, whole: bool = False, comment: str = "") -> None:
        self.model, self._make_request, tempo = work
        self.sample_rate = self.model.sample_rate
        self.channels = self.model.channels
        self.encoder: Encoder | None = None  # From `start` on.
        self._new_encoder = partial(Encoder, format, whole=whole, comment=comment)
        self.warnings: list[str] = []
        self.seconds_made = 0.0
        self.deadline = time.monotonic()  # When the client will have played all that it has.
        self.is_done = False  # Also once the client has disconnected.
        self.request: GenerationRequest | None = None
        self.batch: RunningBatch | None = None
        self._tempo_changer = TempoChanger(tempo, self.model.sample_rate) if tempo != 1 else None
        self._tempo = tempo
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Output] = asyncio.Queue()

    async def outputs(self) -> AsyncIterator[bytes]:
        """The encoded audio as it is made. Raises the error that ended the job, if one did."""
        while (output := await self._queue.get()) is not None:
            if isinstance(output, Exception):
                raise output
            yield output

    def start(self) -> None:
        """Make the request, and then the encoder, since the request decides the audio's rate, channels and tags."""
        with console.collect_warnings() as self.warnings:
            self.request = request = self._make_request()
        if request is None:
            self.encoder = self._new_encoder(self.sample_rate, self.channels)
            self.add(audio.silence(round(SILENCE_SECONDS * self.sample_rate), self.channels), is_last=True)
        else:
            self.sample_rate, self.channels = request.sample_rate, request.channels
            self.encoder = self._new_encoder(
                self.sample_rate, self.channels, tempo=request.tags, subtype=request.subtype
            )

    def add(self, samples: np.ndarray, is_last: bool) -> None:
        assert self.encoder
        seconds = samples.shape[-1] / self.sample_rate
        if seconds:
            self.seconds_made += seconds
            self.deadline = max(self.deadline, time.monotonic()) + seconds / self._tempo
        if self._tempo_changer:
            samples = self._tempo_changer.add(samples, is_last)
        if samples.size:
            self._deliver(self.encoder.add(samples))
        if is_last:
            self._deliver(self.encoder.finish())
            self.end(None)

    def end(self, error: Exception | None) -> None:
        if not self.is_done:
            self.is_done = True
            self._deliver(error)

    def release(self) -> None:
        """Free megabytes now, which reference cycles would keep until the garbage collector's rare full pass."""
        self.request = None
        self.batch = None
        if self.encoder:
            self.encoder.close()

    def _deliver(self, output: Output) -> None:
        if output != b"":  # The encoder may still be filling its first packet.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, output)


@dataclass
class RunningBatch:
    steps: Iterator[tuple[GenerationRequest, np.ndarray]]
    jobs: dict[GenerationRequest, Job]


class Scheduler:
    def __init__(self, max_requests: int, batch_size: int) -> None:
        self._max_requests = max_requests
        self._batch_size = batch_size
        self._jobs: list[Job] = []
        self._to_release: list[Job] = []
        self._changed = threading.Condition()
        self._is_stopping = False
        self.requests = 0  # Each counts until its response ends, since unsent audio takes memory too.
        self.largest_batch = 0
        self.seconds_made = 0.0

    def check_capacity(self) -> None:
        if self.requests >= self._max_requests:
            message = f"The server is busy with its limit of {self._max_requests} requests. Try again in a moment."
            raise APIError(429, message, "rate_limit_exceeded")

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Count a request against the limit during the block. Only the event loop may call this."""
        self.check_capacity()
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Work on an admitted request's job during the block. Leaving the block early stops the job."""
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                job.is_done = True
                self._jobs.remove(job)
                self._to_release.append(job)

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def run(self) -> None:
        """Work until `stop`. Call it in the thread that loaded the models: a second pool of torch threads is slow."""
        while not self._is_stopping:
            while self._to_release:
                self._to_release.pop().release()
            if self._active_jobs():
                self._step()
                continue
            with self._changed:
                # Signals are handled only in this thread, and may not wake it.
                has_work = self._changed.wait_for(lambda: self._active_jobs() or self._is_stopping, SIGNAL_POLL_SECONDS)
            if has_work:
                time.sleep(BATCHING_DELAY)
        for job in self._to_release:  # Or soxr reports a leak when Python exits.
            job.release()

    def _active_jobs(self) -> list[Job]:
        with self._changed:
            return [job for job in self._jobs if not job.is_done]

    def _step(self) -> None:
        for job in self._active_jobs():
            if job.request is None:
                try:
                    job.start()
                except Exception as error:
                    _fail([job], error)
        by_deadline = sorted((job for job in self._active_jobs() if job.request), key=lambda job: job.deadline)
        if not by_deadline:
            return
        first = by_deadline[0]
        batch = first.batch
        if not batch and time.monotonic() <= first.deadline + MAX_BATCH_WAIT:
            # Eight rows cost little more than one, so it pays to let a running batch end and then batch with its jobs.
            batch = next((job.batch for job in by_deadline if job.batch and job.model is first.model), None)
        batch = batch or self._new_batch(by_deadline)
        try:
            self._advance(batch)
        except Exception as error:
            _fail(list(batch.jobs.values()), error)

    def _new_batch(self, by_deadline: list[Job]) -> RunningBatch:
        """The most urgent job, with as many others as fit in one batch with it."""
        idle = [(job.request, job) for job in by_deadline if job.request and not job.batch]
        first = idle[0][0]
        alike = [(one, job) for one, job in idle if one.model is first.model and one.batch_key == first.batch_key]
        jobs = dict(alike[: self._batch_size])
        batch = RunningBatch(first.model.perform(list(jobs)), jobs)
        for job in jobs.values():
            job.batch = batch
        self.largest_batch = max(self.largest_batch, len(jobs))
        return batch

    def _advance(self, batch: RunningBatch) -> None:
        step = next(batch.steps, None)
        if step is None:
            for job in batch.jobs.values():
                job.batch = None
            return
        request, samples = step
        job = batch.jobs[request]
        if not job.is_done:
            self.seconds_made += samples.shape[-1] / job.sample_rate
            job.add(samples, is_last=request.finished)


def _fail(jobs: list[Job], error: Exception) -> None:
    if not isinstance(error, UserError | APIError):
        traceback.print_exception(error)
    for job in jobs:
        job.end(to_api_error(error).with_traceback(None))


class AudioResponse(Response):
    """Streams a job's audio, and stops the job when the client disconnects.

    Nothing is sent before the first audio, so that a bad request still gets its own status.
    With `whole` the audio is sent as one finished file, whose header states its exact length.
    """

    def __init__(self, scheduler: Scheduler, work: Work, format: str, seed: int, whole: bool = False) -> None:
        self.background = None
        self.status_code = 200
        self.init_headers({"Content-Type": FORMATS[format].media_type, "X-Seed": str(seed)})
        self._scheduler = scheduler
        self._work = work
        self._format = format
        self._is_whole = whole or format == "flac"  # Few programs read a FLAC file whose header states no length.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Many clients skip exactly 44 bytes of a WAV stream, and would play a tag as a click.
        comment = "" if self._format == "wav" and not self._is_whole else AUDIO_COMMENT
        job = Job(self._work, self._format, self._is_whole, comment)
        with self._scheduler.admitted(), self._scheduler.running(job):
            tasks = [asyncio.create_task(work) for work in (self._send(job, send), _until_disconnected(receive))]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
            finally:
                for task in tasks:
                    task.cancel()

    async def _send(self, job: Job, send: Send) -> None:
        outputs = job.outputs()
        first = await anext(outputs, b"")
        assert job.encoder
        notes = [without_local_paths(line)[:MAX_NOTE_CHARACTERS] for line in job.warnings[:MAX_NOTES]]
        self.headers["X-Notes"] = json.dumps(notes)
        self.headers["X-Sample-Rate"] = str(job.encoder.rate)
        self.headers["X-Channels"] = str(job.channels)
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self._body_part(first), "more_body": True})
        # After a failure the body is left unfinished, so that no client takes it for complete.
        with suppress(APIError):
            async for output in outputs:
                await send({"type": "http.response.body", "body": self._body_part(output), "more_body": True})
            await send({"type": "http.response.body", "body": self._body_end(job)})

    def _body_part(self, encoded_audio: bytes) -> bytes:
        return encoded_audio

    def _body_end(self, job: Job) -> bytes:
        return b""


class EventsResponse(AudioResponse):
    """Streams the audio as server-sent events. The reported usage counts characters in, and codec frames out."""

    def __init__(self, *arguments: Any, characters: int) -> None:
        super().__init__(*arguments)
        self.headers["Content-Type"] = "text/event-stream"
        self._characters = characters

    def _body_part(self, encoded_audio: bytes) -> bytes:
        return _event(type="speech.audio.delta", audio=base64.b64encode(encoded_audio).decode())

    def _body_end(self, job: Job) -> bytes:
        frames = round(job.seconds_made * job.model.codec.frame_rate)
        usage = {"input_tokens": self._characters, "output_tokens": frames, "total_tokens": self._characters + frames}
        return _event(type="speech.audio.done", usage=usage)


def _event(**fields: Any) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
