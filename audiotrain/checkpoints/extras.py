"""What another library's format has no place for. It is kept under a key of the config that the library ignores."""

from pathlib import Path
from typing import Any

from pydantic import Field

from audiotrain.models.base import AudioLM
from audiotrain.models.description import opening
from audiotrain.models.parler import ParlerTTS
from audiotrain.utils.schemas import Schema

EXTRAS = "audiotrain"


class _Extras(Schema):
    default_caption: str = ""
    descriptions: dict[str, str] = Field(default_factory=dict)


def extras_of(model: AudioLM) -> dict[str, Any]:
    descriptions = model.descriptions if isinstance(model, ParlerTTS) else {}
    return _Extras(default_caption=model.default_caption, descriptions=descriptions).model_dump()


def restore_extras(model: AudioLM, stored: Any, source: str) -> None:
    with opening(Path(source)):
        extras = _Extras.model_validate(stored or {})
    model.default_caption = extras.default_caption or model.default_caption
    if isinstance(model, ParlerTTS):
        model.descriptions = extras.descriptions
