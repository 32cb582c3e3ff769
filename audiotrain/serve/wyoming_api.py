"""Speech for Home Assistant, by the Wyoming protocol: events of JSON and raw audio over TCP.

A client sends either one `synthesize`, or `synthesize-start`, its text in `synthesize-chunk`s and `synthesize-stop`.
"""

import asyncio
import socket
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.error import Error
from wyoming.event import Event, Eventable, async_read_event, async_write_event
from wyoming.info import Attribution, Describe, Info, TtsProgram, TtsVoice, TtsVoiceSpeaker
from wyoming.ping import Ping, Pong
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop, SynthesizeStopped

from audiotrain import __version__
from audiotrain.audio.writing import PCM_RATE, SAMPLE_BYTES
from audiotrain.models.tts import TTSModel
from audiotrain.serve.options import MAX_BODY_BYTES
from audiotrain.serve.protocol import SHUTDOWN_SECONDS, APIError, IdleTimeout, to_api_error
from audiotrain.serve.registry import ModelRegistry
from audiotrain.serve.scheduler import Job, Scheduler
from audiotrain.serve.speech import UNREADABLE, choose_voice, speech_work
from audiotrain.serve.text_stream import Passage, TextStream
from audiotrain.text.language import language_named
from audiotrain.utils import console
from audiotrain.utils.errors import UserError

AUDIO_FORMAT = (PCM_RATE, SAMPLE_BYTES, 1)  # The rate, the width and the channels.
CHUNK_BYTES = 4096
WRITER_PAUSE_SECONDS = 0.5  # A sentence that no more text follows for this long is taken to be whole.
LINGER_SECONDS = 1.0
EXIT_POLL_SECONDS = 0.1

Name = Annotated[str, Field(max_length=256)]


class _VoiceChoice(BaseModel):
    name: Name | None = None
    speaker: Name | None = None
    language: Name | None = None


class _Start(BaseModel):
    voice: _VoiceChoice | None = None


class _Text(BaseModel):
    text: Annotated[str, Field(max_length=MAX_BODY_BYTES)]


class _BoundedReader(asyncio.StreamReader):
    """The wyoming package would read as many bytes into memory as an event's header claims."""

    async def readexactly(self, n: int) -> bytes:
        if n > MAX_BODY_BYTES:
            raise APIError(413, f"The event is over the limit of {MAX_BODY_BYTES:,} bytes.", "too_large")
        return await super().readexactly(n)


class WyomingServer:
    def __init__(self, registry: ModelRegistry, scheduler: Scheduler, idle_timeout: float) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._idle_timeout = idle_timeout
        self._connections: dict[_Connection, asyncio.Task[None]] = {}

    async def serve(self, listening: socket.socket, should_exit: Callable[[], bool]) -> None:
        """Answer clients until `should_exit`. After that, finish the speech in progress."""

        class Protocol(IdleTimeout, asyncio.StreamReaderProtocol):
            idle_timeout = self._idle_timeout

        def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            connection = _Connection(reader, writer, self._registry, self._scheduler, self._idle_timeout)
            task = self._connections[connection] = asyncio.create_task(connection.run(should_exit))
            task.add_done_callback(lambda _: self._connections.pop(connection))

        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: Protocol(_BoundedReader(MAX_BODY_BYTES), connect), sock=listening)
        while not should_exit():
            await asyncio.sleep(EXIT_POLL_SECONDS)
        server.close()
        for connection, task in self._connections.items():
            if connection.is_idle:
                task.cancel()
        if self._connections:
            await asyncio.wait(self._connections.values(), timeout=SHUTDOWN_SECONDS)


class _Connection:
    """One client. Its events are answered in order, so its text waits in the socket while a passage is spoken."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        registry: ModelRegistry,
        scheduler: Scheduler,
        idle_timeout: float,
    ) -> None:
        self.is_idle = True  # Between requests.
        self._reader = reader
        self._writer = writer
        self._registry = registry
        self._scheduler = scheduler
        self._idle_timeout = idle_timeout

    async def run(self, should_exit: Callable[[], bool]) -> None:
        try:
            while not should_exit() and (event := await self._read()):
                self.is_idle = False
                await self._answer(event)
                self.is_idle = True
        except OSError:  # The client has gone.
            pass
        except Exception as error:
            await self._refuse(error)
        finally:
            self._writer.close()
            # The event loop may end next, which would lose any audio that is not yet sent.
            with suppress(OSError):
                await self._writer.wait_closed()

    async def _read(self) -> Event | None:
        """The next event, or None once the client has stopped sending.

        Anything else ends the connection. So a web page cannot post events here, as its request starts with HTTP.
        """
        try:
            event = await async_read_event(self._reader)
        except asyncio.IncompleteReadError:
            return None
        except (AttributeError, KeyError, TypeError, RecursionError):  # Valid JSON of another shape.
            event = None
        if event is None and self._reader.at_eof():
            return None
        if event is None or not isinstance(event.type, str) or not isinstance(event.data, dict):
            raise APIError(400, "That is not a Wyoming event. The HTTP API is on another port.", "invalid_event")
        return event

    async def _answer(self, event: Event) -> None:
        if Synthesize.is_type(event.type) or SynthesizeStart.is_type(event.type):
            with self._scheduler.admitted():
                await self._synthesize(event)
        elif SynthesizeChunk.is_type(event.type) or SynthesizeStop.is_type(event.type):
            raise APIError(400, f"{event.type} must come after synthesize-start.", "invalid_event")
        else:
            await self._answer_query(event)

    async def _answer_query(self, event: Event) -> None:
        """The protocol asks a server to ignore the events that it does not know."""
        if Describe.is_type(event.type):
            await self._write(_describe(await asyncio.to_thread(self._registry.speech_models)))
        elif Ping.is_type(event.type):
            await self._write(Pong(Ping.from_event(event).text))

    async def _synthesize(self, event: Event) -> None:
        choice = _Start.model_validate(event.data).voice or _VoiceChoice()
        model, speaker = await asyncio.to_thread(_choose, self._registry, choice)
        utterance = _Utterance(self._scheduler, model, speaker, self._write)
        if Synthesize.is_type(event.type):
            await utterance.say(_Text.model_validate(event.data).text, is_finished=True)
        else:
            await self._follow_stream(utterance)
            await self._write(SynthesizeStopped())

    async def _follow_stream(self, utterance: "_Utterance") -> None:
        whole_text = ""  # For servers that cannot stream, clients also send all the text as a `synthesize`.
        has_chunks = False
        while not SynthesizeStop.is_type((event := await self._read_in_stream(utterance)).type):
            if SynthesizeChunk.is_type(event.type):
                has_chunks = True
                await utterance.say(_Text.model_validate(event.data).text)
            elif Synthesize.is_type(event.type):
                whole_text = _Text.model_validate(event.data).text
            elif SynthesizeStart.is_type(event.type):
                raise APIError(400, "A stream is already open. End it with synthesize-stop.", "invalid_event")
            else:
                await self._answer_query(event)
        await utterance.say("" if has_chunks else whole_text, is_finished=True)

    async def _read_in_stream(self, utterance: "_Utterance") -> Event:
        reading = asyncio.create_task(self._read())
        try:
            await asyncio.wait([reading], timeout=WRITER_PAUSE_SECONDS)
            if not reading.done():
                await utterance.say("", is_paused=True)
                await asyncio.wait([reading], timeout=self._idle_timeout)
            if not reading.done():
                message = f"The stream sent nothing for {self._idle_timeout:g} s, the server's --idle-timeout."
                raise APIError(408, message, "timeout")
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
        event = reading.result()
        if event is None:
            raise ConnectionResetError
        return event

    async def _write(self, message: Eventable) -> None:
        await async_write_event(message.event(), self._writer)

    async def _refuse(self, error: Exception) -> None:
        """Home Assistant ignores an error event, so the connection also ends, and the terminal says why."""
        if isinstance(error, ValidationError):
            fault = error.errors()[0]
            error = APIError(400, f"{'.'.join(map(str, fault['loc'])) or 'data'}: {fault['msg']}.", "invalid_event")
        elif not isinstance(error, APIError | UserError):
            traceback.print_exception(error)
        details = to_api_error(error).body.error
        console.warn(f"a Wyoming client was refused. {details.message}")
        with suppress(OSError):  # Which includes the timeout.
            await self._write(Error(details.message, details.code or details.type))
            # Closing with unread input would reset the connection, and the client might never see the error.
            self._writer.write_eof()
            async with asyncio.timeout(LINGER_SECONDS):
                while await self._reader.read(MAX_BODY_BYTES):
                    pass


class _Utterance:
    """One request's text and audio. Each passage is a job of its own, and all lie between one start and one stop."""

    def __init__(
        self, scheduler: Scheduler, model: TTSModel, speaker: str | None, write: Callable[[Eventable], Awaitable[None]]
    ) -> None:
        self._scheduler = scheduler
        self._model = model
        self._speaker = speaker
        self._write = write
        self._text = TextStream(model.speaking.language, model.speaking.lexicon)
        self._has_started = False
        self._deadline = 0.0
        self._unreadable: APIError | None = None

    async def say(self, text: str, is_paused: bool = False, is_finished: bool = False) -> None:
        """Add to the text, and speak the sentences that are now whole."""
        self._text.add(text)
        while passage := await asyncio.to_thread(self._text.take, is_paused, is_finished):
            try:
                await self._speak(passage)
            except APIError as error:
                if error.body.error.code != UNREADABLE:
                    raise
                self._unreadable = error  # One sentence in another script must not end the rest.
        if is_finished:
            if self._unreadable and not self._has_started:
                raise self._unreadable
            if not self._has_started:
                await self._speak(Passage("", 0.0))
            await self._write(AudioStop())

    async def _speak(self, passage: Passage) -> None:
        model = self._model
        work = speech_work(model, passage.text, speaker=self._speaker)
        job = Job(work, "pcm")
        job.deadline = max(job.deadline, self._deadline)
        pause = bytes(SAMPLE_BYTES * round(passage.pause * PCM_RATE))
        with self._scheduler.running(job):
            async for output in job.outputs():
                if not self._has_started:
                    self._has_started = True
                    await self._write(AudioStart(*AUDIO_FORMAT))
                pcm, pause = pause + output, b""
                for start in range(0, len(pcm), CHUNK_BYTES):
                    await self._write(AudioChunk(*AUDIO_FORMAT, pcm[start : start + CHUNK_BYTES]))
        self._deadline = job.deadline


def _choose(registry: ModelRegistry, choice: _VoiceChoice) -> tuple[TTSModel, str | None]:
    """A request without a voice's name gets the first voice of its language, or else the first voice."""
    name = choice.name
    if not name and choice.language:
        wanted = choice.language.lower().replace("_", "-").partition("-")[0]
        name = next((one for one, model in registry.speech_models().items() if _language(model) == wanted), None)
    if not choice.speaker:
        return choose_voice(registry, None, name)
    return choose_voice(registry, name and name.partition("/")[0], choice.speaker)


def _describe(models: dict[str, TTSModel]) -> Info:
    """Home Assistant's menus list voices but not speakers, so each of several speakers is also a voice of its own."""
    about: dict[str, Any] = {"attribution": Attribution("audiotrain", ""), "installed": True, "version": __version__}
    voices = []
    for name, model in models.items():
        languages = [_language(model)]
        speakers = [TtsVoiceSpeaker(speaker) for speaker in model.speakers]
        voices.append(TtsVoice(name, description=name, languages=languages, speakers=speakers or None, **about))
        for speaker in model.speakers if len(speakers) > 1 else []:
            voices.append(TtsVoice(f"{name}/{speaker}", description=f"{name}: {speaker}", languages=languages, **about))
    description = "Voices trained with audiotrain"
    program = TtsProgram(
        "audiotrain", description=description, voices=voices, supports_synthesize_streaming=True, **about
    )
    return Info(tts=[program])


def _language(model: TTSModel) -> str:
    return language_named(model.speaking.language).code
