"""What another library's format has no place for. It is kept under a key of the config that the library ignores."""

from pathlib import Path
from typing import Any

from pydantic import Field

from audiotrain.bundle.base import Bundle
from audiotrain.bundle.described_voice import DescribedVoice
from audiotrain.bundle.description import opening
from audiotrain.schemas import Schema

EXTRAS = "audiotrain"


class _Extras(Schema):
    default_caption: str = ""
    descriptions: dict[str, str] = Field(default_factory=dict)


def extras_of(bundle: Bundle) -> dict[str, Any]:
    descriptions = bundle.descriptions if isinstance(bundle, DescribedVoice) else {}
    return _Extras(default_caption=bundle.default_caption, descriptions=descriptions).model_dump()


def restore_extras(bundle: Bundle, stored: Any, source: str) -> None:
    with opening(Path(source)):
        extras = _Extras.model_validate(stored or {})
    bundle.default_caption = extras.default_caption or bundle.default_caption
    if isinstance(bundle, DescribedVoice):
        bundle.descriptions = extras.descriptions
