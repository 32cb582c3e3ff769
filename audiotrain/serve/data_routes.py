"""What the Data view shows and changes."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from audiotrain import audio
from audiotrain.audio.encoding import encoded
from audiotrain.serve.options import MAX_CHARACTERS
from audiotrain.serve.refusals import Refusal
from audiotrain.serve.shelf import ModelRegistry, named
from audiotrain.utils.errors import printable

RATE = 32000
MAX_SECONDS = 60  # Of a clip that is played.
PAGE = 25
MAX_PAGE = 200


class Edit(BaseModel):
    model_config = ConfigDict(extra="forbid")

    revision: str = Field(description="Of the clip as it was shown. If it has changed since, the answer is 409.")
    text: str | None = Field(None, max_length=MAX_CHARACTERS)
    left_out: bool | None = None


def data_routes(shelf: ModelRegistry) -> APIRouter:
    router = APIRouter(prefix="/api/data/{name}/clips")

    @router.get("")
    def list_clips(
        name: str,
        search: Annotated[str, Query(max_length=200)] = "",
        problems: bool = False,
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = PAGE,
    ) -> dict[str, Any]:
        dataset = named("dataset", name, shelf.datasets)
        if not dataset.is_ready:
            return {"ready": False}
        found = dataset.search(search, problems)
        clips = [entry.as_json() for entry in found[offset : offset + limit]]
        failure = "\n".join(map(printable, dataset.failure.splitlines()))
        return {"ready": True, "failure": failure, "editable": dataset.is_editable, "total": len(found), "clips": clips}

    @router.get("/{id}")
    def get_clip(name: str, id: str) -> dict[str, Any]:
        return named("dataset", name, shelf.datasets).entry(id).as_json()

    @router.patch("/{id}")
    def edit_clip(name: str, id: str, edit: Edit) -> dict[str, Any]:
        return named("dataset", name, shelf.datasets).edit(id, edit.revision, edit.text, edit.left_out).as_json()

    @router.get("/{id}/audio")
    def get_audio(name: str, id: str) -> Response:
        entry = named("dataset", name, shelf.datasets).entry(id)
        if entry.source is None:
            raise Refusal(404, "This entry has no audio.")
        seconds = min(entry.seconds or MAX_SECONDS, MAX_SECONDS)
        samples = audio.read(entry.source, RATE, entry.start, round(seconds * RATE), channels=2)
        return Response(encoded(audio.within_full_scale(samples), RATE, "wav"), media_type="audio/wav")

    return router
