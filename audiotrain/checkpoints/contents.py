"""What a checkpoint must hold for its model to be loaded. Resuming checks the rest."""

from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat
from torch import Tensor

from audiotrain.models.description import DataSizes, current_description, opening
from audiotrain.utils.schemas import Schema


class _Datasource(Schema):
    minutes: PositiveFloat | None = None


class _Cache(Schema):
    path: str | None


class _Config(Schema):
    """Only what is read before the whole config is checked."""

    resume_from: str | None
    from_checkpoint: str | int | None = None
    datasource: _Datasource
    cache: _Cache
    codec: dict[str, Any]


class _Data(DataSizes):
    digest: str
    files: str = ""


class _Provenance(Schema):
    model_config = ConfigDict(allow_inf_nan=True)  # A loss may be.

    model: dict[str, Any]
    metrics: dict[str, float]
    config: _Config
    defaults: dict[str, dict[str, Any]] = Field(default_factory=dict)
    data: _Data
    folder: str


class _Checkpoint(Schema):
    global_step: NonNegativeInt
    state_dict: dict[str, Tensor]
    ema: dict[str, Tensor] = Field(default_factory=dict)
    audiotrain: _Provenance


def check_contents(checkpoint: dict[str, Any], path: Path) -> None:
    """Raise if the checkpoint is damaged. Its model's description is upgraded to today's format, in place."""
    with opening(path):
        _Checkpoint.check(checkpoint)
        checkpoint["audiotrain"]["model"] = current_description(checkpoint["audiotrain"]["model"], path)
