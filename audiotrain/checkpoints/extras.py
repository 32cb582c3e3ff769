"""What another library's format has no place for. It is kept under a key of the config that the library ignores."""

from pathlib import Path
from typing import Any

from pydantic import Field

from audiotrain.models.base import AudioLM
from audiotrain.models.described_voice import ParlerTTS
from audiotrain.models.description import opening
from audiotrain.utils.schemas import Schema

EXTRAS = "audiotrain"


class _Extras(Schema):
    default_caption: str = ""
    descriptions: dict[str, str] = Field(default_factory=dict)


def extras_of(bundle: AudioLM) -> dict[str, Any]:
    descriptions = bundle.descriptions if isinstance(bundle, ParlerTTS) else {}
    return _Extras(default_caption=bundle.default_caption, descriptions=descriptions).model_dump()


def restore_extras(bundle: AudioLM, stored: Any, source: str) -> None:
    with opening(Path(source)):
        extras = _Extras.model_validate(stored or {})
    bundle.default_caption = extras.default_caption or bundle.default_caption
    if isinstance(bundle, ParlerTTS):
        bundle.descriptions = extras.descriptions
