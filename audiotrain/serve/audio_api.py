"""/v1: speech in OpenAI's format, music, and the list of models."""

from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter
from pydantic import AfterValidator, AliasChoices, Base64Bytes, BaseModel, ConfigDict, Field, field_validator

from audiotrain.audio.writing import FORMATS
from audiotrain.models.base import AudioLM
from audiotrain.models.beat_grid import BEAT, has_beat_grid
from audiotrain.models.generation import GenerationRequest, typeable_seed
from audiotrain.models.tts import TTSModel
from audiotrain.serve.music import FIELD_OF_OPTION, OPTION_OF_FIELD, music_work
from audiotrain.serve.options import MAX_CHARACTERS, MAX_CONDITION_VALUES, ServerOptions
from audiotrain.serve.protocol import APIError, ErrorBody
from audiotrain.serve.registry import ModelRegistry
from audiotrain.serve.scheduler import AudioResponse, EventsResponse, Scheduler
from audiotrain.serve.speech import choose_voice, speech_work, voices_of
from audiotrain.utils import console
from audiotrain.utils.errors import listing

# What /v1/models calls each option of `generate` that only some models take.
CONTROLS = {"speed": "speed", "pitch": "pitch", "description": "description"} | {
    option: field for option, field in FIELD_OF_OPTION.items() if option != "duration"
}
RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "Audio, as it is made.", "content": {format.media_type: {} for format in FORMATS.values()}},
    "4XX": {"model": ErrorBody},
}

# A NUL would end the text for eSpeak.
Text = Annotated[str, Field(max_length=MAX_CHARACTERS), AfterValidator(lambda text: text.replace("\0", " "))]
Name = Annotated[str, Field(max_length=256)]
Frames = list[list[Annotated[float, Field(ge=-1e30, le=1e30)]]]  # [frames, dim], within the range of float32.


class _Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model: Name | None = Field(None, description="By default, and for OpenAI's names, the first of its kind.")
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] | None = Field(
        None, description="By default mp3, or wav for a loop or a recording."
    )
    seed: int | None = Field(None, ge=0, lt=2**53, description="By default a new one, which X-Seed gives.")
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    guidance: float | None = Field(None, ge=0)
    labels: dict[Name, Name] | None = None
    conditions: dict[Name, Frames | Text] | None = Field(
        None, description="By name: a frame conditioner's values as [frames][dim], or a text encoder's text."
    )

    @field_validator("response_format", mode="before")
    @classmethod
    def _empty_is_the_default(cls, format: Any) -> Any:
        return format or None

    def options(self, model: AudioLM, max_seconds: float) -> dict[str, Any]:
        """The options of `generate` that all families take. They always include a seed."""
        options = self.model_dump(include={"temperature", "top_k", "top_p", "guidance", "labels"}, exclude_none=True)
        if self.conditions:
            options["conditions"] = _checked_conditions(self.conditions, model, max_seconds)
        return options | {"seed": typeable_seed(self.seed)}


class VoiceId(BaseModel):
    id: Name


class SpeechBody(_Body):
    """Other fields are ignored, since apps send some of their own. X-Notes names them."""

    model_config = ConfigDict(extra="allow")

    input: Text = Field(description="What to say.")
    voice: Name | VoiceId | None = Field(
        None, description="From /v1/audio/voices. OpenAI's names mean the default one."
    )
    speed: float | None = Field(None, ge=0.25, le=4)
    pitch: float | None = Field(None, description="In semitones, for tts/voice.")
    instructions: Text | None = Field(None, description="Parler-TTS's description.")
    stream_format: Literal["audio", "sse"] = "audio"


class MusicBody(_Body):
    model_config = ConfigDict(extra="forbid")

    input: Text = Field("", validation_alias=AliasChoices("input", "prompt", "text"))
    duration: float | None = Field(
        None, gt=0, description="In seconds. By default that of the melody or the conditions, or the model's window."
    )
    bpm: float | None = Field(None, description="Quarter notes a minute. By default the tempo that the text states.")
    bars: int | None = Field(None, lt=2**53, description="The length, in place of duration. It is exact to the sample.")
    meter: Name | int | None = Field(None, description='A time signature such as "6/8", or the beats in a bar.')
    loop: bool | None = Field(None, description="Whether the end leads into the start.")
    chords: Text | list[Name] | None = Field(
        None, max_length=MAX_CHARACTERS, description='A progression such as "Am F C G", with a chord for each bar.'
    )
    melody: Base64Bytes | None = Field(None, description="An audio file's content, in base64.")
    recording: Base64Bytes | None = Field(None, description="The audio file to in-paint or vary, in base64.")
    inpaint: Name | tuple[float, float] | None = Field(
        None, description='The seconds of the recording to make anew, as "4-6" or [4, 6].'
    )
    vary: float | None = Field(None, description="How far a variation is from the recording, from 0 to 1.")

    def music_fields(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in OPTION_OF_FIELD}
        return {name: value for name, value in values.items() if value is not None and value is not False}

    @property
    def has_exact_length(self) -> bool:
        return bool(self.bars or self.loop or self.recording or (self.chords and not self.duration))

    def format(self) -> str:
        """The default for a loop or a recording is WAV, which keeps every sample and has loop points."""
        refusal = partial(APIError, 400, param="response_format")
        if self.loop and self.response_format in ("aac", "opus", "pcm"):
            raise refusal(f"In {self.response_format} a loop would click at its seam. Choose wav, flac or mp3.")
        if self.has_exact_length and self.response_format == "aac":
            raise refusal("aac adds silence at both ends, so the length would not be exact. Choose another format.")
        return self.response_format or ("wav" if self.loop or self.recording else "mp3")


def audio_routes(registry: ModelRegistry, scheduler: Scheduler, server: ServerOptions) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.get("/models")
    def list_models() -> dict[str, Any]:
        models = [_describe(name, model, registry) for name, model in registry.models().items()]
        unavailable = [{"id": name, "reason": reason} for name, reason in registry.failures().items()]
        return {"object": "list", "data": models, "unavailable": unavailable}

    @router.get("/models/{name}")
    def get_model(name: str) -> dict[str, Any]:
        found = registry.resolve(name, "speech")
        return _describe(found, registry.model(found), registry)

    @router.get("/audio/models")
    def list_speech_models() -> dict[str, Any]:
        return {"models": [{"id": name, "name": name} for name in registry.speech_models()]}

    @router.get("/audio/voices")
    def list_voices(model: Name | None = None) -> dict[str, Any]:
        wanted = model and registry.resolve(model, "speech")
        voices = [voice for voice in voices_of(registry.speech_models()) if not wanted or voice.model == wanted]
        return {"voices": [{"id": voice.id, "name": voice.id, "model": voice.model} for voice in voices]}

    @router.post("/audio/speech", response_class=AudioResponse, status_code=200, responses=RESPONSES)
    def make_speech(body: SpeechBody) -> AudioResponse:
        scheduler.check_capacity()
        voice = body.voice.id if isinstance(body.voice, VoiceId) else body.voice
        model, speaker = choose_voice(registry, body.model, voice)
        options = body.options(model, server.max_duration) | _speech_options(body, model)
        work = speech_work(model, body.input, body.speed or 1.0, speaker=speaker, **options)

        def make_request() -> GenerationRequest | None:
            if body.model_extra:
                console.warn(f"these fields are ignored: {listing(body.model_extra)}.")
            return work.make_request()

        format = body.response_format or "mp3"
        arguments = (scheduler, work._replace(make_request=make_request), format, options["seed"])
        if body.stream_format == "sse":
            return EventsResponse(*arguments, characters=len(body.input))
        return AudioResponse(*arguments)

    @router.post("/audio/music", response_class=AudioResponse, status_code=200, responses=RESPONSES)
    def make_music(body: MusicBody) -> AudioResponse:
        scheduler.check_capacity()
        model = registry.model(body.model, "music")
        format = body.format()
        options = body.options(model, server.max_duration)
        work = music_work(model, body.input, body.music_fields(), options, server.max_duration)
        return AudioResponse(scheduler, work, format, options["seed"], whole=body.has_exact_length)

    return router


def _describe(name: str, model: AudioLM, registry: ModelRegistry) -> dict[str, Any]:
    """OpenAI's fields, and then what a page needs to offer this model's own controls."""
    controls = [control for option, control in CONTROLS.items() if option in model.option_names()]
    conditions = {name: reader.conditioner.dim for name, reader in model.feature_readers().items()}
    if has_beat_grid(model.conditioner):  # bpm and meter set the grid.
        del conditions[BEAT]
    return {
        "id": name,
        "object": "model",
        "created": registry.opened_at,
        "owned_by": "audiotrain",
        "makes": model.makes,
        "sample_rate": model.sample_rate,
        "channels": model.channels,
        "window": model.window / model.codec.frame_rate,
        "controls": controls,
        "voices": model.speakers if isinstance(model, TTSModel) else [],
        "labels": {label: values for label, values in model.labels.items() if label != "speaker"},
        "conditions": conditions,
        "default_caption": model.default_caption,
        "step": model.origin.get("step"),
        "checkpoints": registry.runs[name].steps() if name in registry.runs else [],
    }


def _checked_conditions(conditions: dict[str, Frames | str], model: AudioLM, max_seconds: float) -> dict[str, Any]:
    """The `conditions` of `generate`. There a frame conditioner's string is a path, so it must never get one here."""
    refusal = partial(APIError, param="conditions")
    checked: dict[str, Any] = {}
    numbers = 0
    for name, value in conditions.items():
        if isinstance(value, str):
            if name in model.feature_readers():
                raise refusal(400, f"The condition {name} must be a list of numbers for each frame, not a string.")
            checked[name] = value
            continue
        numbers += sum(map(len, value))
        if numbers > MAX_CONDITION_VALUES:
            raise refusal(413, f"The conditions are over the limit of {MAX_CONDITION_VALUES:,} numbers.")
        if len(value) > model.frames(max_seconds):
            raise refusal(400, f"The condition {name} is over this server's limit of {max_seconds:g} s.")
        if len(set(map(len, value))) > 1:
            raise refusal(400, f"Every frame of the condition {name} must have the same number of values.")
        checked[name] = np.array(value, np.float32)
    return checked


def _speech_options(body: SpeechBody, voice: TTSModel) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if body.pitch:
        if "pitch" not in voice.option_names():
            raise APIError(400, "Only a tts/voice model takes a pitch. Leave it out.", param="pitch")
        options["pitch"] = body.pitch
    if body.instructions and "description" in voice.option_names():  # Others ignore them, as tts-1 does.
        options["description"] = body.instructions
    return options
