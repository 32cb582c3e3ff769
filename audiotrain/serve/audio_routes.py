"""/v1: speech as OpenAI's API has it, music, and the list of models."""

import secrets
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import AfterValidator, AliasChoices, Base64Bytes, BaseModel, ConfigDict, Field

from audiotrain import audio
from audiotrain.audio.encoding import FORMATS, encoded
from audiotrain.codec import chroma
from audiotrain.commands.generate import SEED_LIMIT
from audiotrain.models.base import AudioLM
from audiotrain.models.takes import Take
from audiotrain.models.tts import TTSModel
from audiotrain.serve.options import MAX_CHARACTERS, MAX_MELODY_BYTES, ServerOptions
from audiotrain.serve.refusals import ErrorBody, Refusal
from audiotrain.serve.responses import AudioResponse, EventsResponse
from audiotrain.serve.scheduler import Scheduler
from audiotrain.serve.shelf import ModelRegistry, named
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, listing, suggest
from audiotrain.utils.files import write_bytes

STOCK_VOICES = (
    "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse",
    "default",
)  # fmt: skip
CONTROLS = ("speed", "pitch", "description", "melody")
RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "Audio, as it is made.", "content": {format.media_type: {} for format in FORMATS.values()}},
    "4XX": {"model": ErrorBody},
}

# A NUL would end the text for eSpeak.
Text = Annotated[str, Field(max_length=MAX_CHARACTERS), AfterValidator(lambda text: text.replace("\0", " "))]
Name = Annotated[str, Field(max_length=256)]


class _Request(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model: Name | None = Field(None, description="By default, and for OpenAI's names, the first that fits.")
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    seed: int | None = Field(None, ge=0, lt=2**53, description="By default a new one, which X-Seed gives.")
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    guidance: float | None = Field(None, ge=0)
    labels: dict[Name, Name] | None = None

    def options(self, *more: str) -> dict[str, Any]:
        """For the model, and always with a seed."""
        names = {"seed", "temperature", "top_k", "top_p", "guidance", "labels", *more}
        return {"seed": secrets.randbelow(SEED_LIMIT)} | self.model_dump(include=names, exclude_none=True)


class VoiceId(BaseModel):
    id: Name


class SpeechRequest(_Request):
    """Other fields are ignored, since apps send some of their own. X-Notes names them."""

    model_config = ConfigDict(extra="allow")

    input: Text = Field(description="What to say.")
    voice: Name | VoiceId | None = Field(None, description="A speaker. OpenAI's names mean the default one.")
    speed: float | None = Field(None, ge=0.25, le=4)
    pitch: float | None = Field(None, description="In semitones, for tts/voice.")
    instructions: Text | None = Field(None, description="Parler-TTS's description.")
    stream_format: Literal["audio", "sse"] = "audio"


class MusicRequest(_Request):
    model_config = ConfigDict(extra="forbid")

    input: Text = Field("", validation_alias=AliasChoices("input", "prompt", "text"))
    duration: float | None = Field(
        None, gt=0, description="In seconds. By default the model's window, or the melody's."
    )
    melody: Base64Bytes | None = Field(None, description="An audio file's content, in base64.")


def audio_routes(shelf: ModelRegistry, scheduler: Scheduler, server: ServerOptions) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.get("/models")
    def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [_describe(name, model, shelf) for name, model in shelf.models().items()]}

    @router.get("/models/{name}")
    def get_model(name: str) -> dict[str, Any]:
        return _describe(name, named("model", name, shelf.models()), shelf)

    @router.post("/audio/speech", response_class=AudioResponse, status_code=200, responses=RESPONSES)
    def make_speech(request: SpeechRequest) -> AudioResponse:
        scheduler.check_room()
        voice = shelf.model(request.model, "speech")
        assert isinstance(voice, TTSModel)
        options = _speech_options(request, voice)
        arguments = (scheduler, voice, partial(_take_speech, voice, request, options), request.response_format)
        if request.stream_format == "sse":
            return _with_seed(EventsResponse(*arguments, characters=len(request.input)), options)
        return _with_seed(AudioResponse(*arguments), options)

    @router.post("/audio/music", response_class=AudioResponse, status_code=200, responses=RESPONSES)
    def make_music(request: MusicRequest) -> AudioResponse:
        scheduler.check_room()
        model = shelf.model(request.model, "music")
        options = request.options("duration")
        limit = server.max_duration
        if options.get("duration", 0) > limit:
            raise Refusal(400, f"duration is over this server's limit of {limit:g} s.", param="duration")
        if request.melody is None:
            options.setdefault("duration", min(model.window / model.codec.frame_rate, limit))
            make_take = partial(model.take, request.input, **options)
        else:
            tune = _read_melody(request.melody, model, request.duration, limit)
            make_take = partial(_take_with_melody, model, request.input, tune, options)
        return _with_seed(AudioResponse(scheduler, model, make_take, request.response_format), options)

    return router


def _describe(name: str, model: AudioLM, shelf: ModelRegistry) -> dict[str, Any]:
    """OpenAI's fields, and then what a page needs to offer this model's own controls."""
    controls = [control for control in CONTROLS if control in model.option_names()]
    if "description" in controls:
        controls.remove("speed")
    return {
        "id": name,
        "object": "model",
        "created": shelf.opened_at,
        "owned_by": "audiotrain",
        "makes": model.makes,
        "sample_rate": model.sample_rate,
        "channels": model.channels,
        "window": model.window / model.codec.frame_rate,
        "controls": controls,
        "voices": model.speakers if isinstance(model, TTSModel) else [],
        "labels": {label: values for label, values in model.labels.items() if label != "speaker"},
        "default_caption": model.default_caption,
        "step": model.origin.get("step"),
        "checkpoints": shelf.runs[name].steps() if name in shelf.runs else [],
    }


def _with_seed(response: AudioResponse, options: dict[str, Any]) -> AudioResponse:
    response.headers["X-Seed"] = str(options["seed"])
    return response


def _speech_options(request: SpeechRequest, voice: TTSModel) -> dict[str, Any]:
    options = request.options("speed")
    if request.pitch:
        if "pitch" not in voice.option_names():
            raise Refusal(400, "Only a tts/voice model takes a pitch. Leave it out.", param="pitch")
        options["pitch"] = request.pitch
    if request.instructions and "description" in voice.option_names():  # Others ignore them, as tts-1 does.
        options["description"] = request.instructions

    name = request.voice.id if isinstance(request.voice, VoiceId) else request.voice
    if name in voice.speakers:
        options["speaker"] = name
    elif name and name.lower() not in STOCK_VOICES:
        known = [*voice.speakers, "default"]
        raise Refusal(400, f"There is no voice {name}.{suggest(name, known)} Voices: {listing(known)}.", param="voice")
    return options


def _take_speech(voice: TTSModel, request: SpeechRequest, options: dict[str, Any]) -> Take:
    if request.model_extra:
        console.warn(f"these fields are ignored: {listing(request.model_extra)}.")
    return voice.take(request.input, **options)


def _read_melody(content: bytes, model: AudioLM, duration: float | None, limit: float) -> bytes:
    """As a plain WAV file, of no more than is needed, however much a small upload unpacks to."""
    if "melody" not in model.option_names():
        raise Refusal(400, "This model follows no tune. Leave out the melody.", param="melody")
    if len(content) > MAX_MELODY_BYTES:
        raise Refusal(413, f"The melody is over the limit of {MAX_MELODY_BYTES:,} bytes. Send an MP3.", param="melody")
    wanted = round((duration or limit) * chroma.RATE)
    with tempfile.TemporaryDirectory() as folder:
        write_bytes(Path(folder, "melody"), content)
        # As a member, a playlist cannot name other files.
        upload = audio.Member(str(Path(folder, "melody")), "melody", 0, len(content))
        try:
            samples = audio.read(upload, chroma.RATE, samples=wanted + 1, channels=2)
        except audio.AudioError as error:
            raise Refusal(400, "The melody is not an audio file that can be read.", param="melody") from error
    if duration is None and samples.shape[1] > wanted:
        raise Refusal(400, f"The melody is over this server's limit of {limit:g} s. Give a duration.", param="melody")
    return encoded(audio.within_full_scale(samples), chroma.RATE, "wav")


def _take_with_melody(model: AudioLM, text: str, tune: bytes, options: dict[str, Any]) -> Take:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "melody.wav")
        write_bytes(path, tune)
        try:
            return model.take(text, melody=path, **options)
        except UserError as error:
            raise UserError(str(error).replace(str(path), "The melody")) from error
