"""The types of what our own callbacks and transforms take, which a config may also set directly."""

from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from audiotrain.config.keys import Config
from audiotrain.config.values import (
    AutocastDtype,
    BelowOne,
    EmaDevice,
    Flag,
    NonNegative,
    NonNegativeInt,
    Number,
    Positive,
    PositiveInt,
    Probability,
    Scheduler,
    Seed,
    Text,
    TextList,
    WholeFrom2,
    must_be,
)
from audiotrain.utils.errors import UserError

Decibels = Annotated[Number, Field(ge=-200, le=200), must_be("a number of decibels from -200 to 200")]

TRANSFORMS: dict[str, Any] = {
    "db": Annotated[Number, Field(ge=0, le=200), must_be("a number of decibels from 0 to 200")],
    "seconds": NonNegative,
    "min_snr_db": Decibels,
    "max_snr_db": Decibels,
    "max_highpass_hz": NonNegative,
    "min_lowpass_hz": NonNegative,
}
CALLBACKS: dict[str, Any] = {
    "asr": Text,
    "autocast": Flag,
    "clips": WholeFrom2,
    "cycle_length": Positive,
    "decay": BelowOne | None,
    "device": EmaDevice,
    "dtype": AutocastDtype,
    "duration": Positive | None,
    "every_minutes": NonNegative,
    "every_steps": NonNegativeInt,
    "keep_last": PositiveInt | None,
    "lr": Positive,
    "lr_min_ratio": Probability,
    "max_norm": NonNegative | None,
    "max_skipped": PositiveInt,
    "metrics": TextList | None,
    "scheduler": Scheduler | None,
    "scorer": Text,
    "seed": Seed,
    "start": NonNegativeInt,
    "timeout": Positive,
    "updates": PositiveInt,
    "use": Flag,
    "validations": NonNegativeInt | None,
    "warmup": NonNegativeInt | None,
}


def checked_nodes(key: str, nodes: Config, types: dict[str, Any]) -> Config:
    """A section of `_target_` nodes. Only ours are checked, as another class may mean anything by the same name."""
    checked = dict(nodes)
    for name, node in nodes.items():
        if node is not None and str(node.get("_target_")).startswith("audiotrain."):
            checked[name] = node | {
                argument: _checked(f"{key}.{name}.{argument}", value, types[argument])
                for argument, value in node.items()
                if argument in types
            }
    return checked


def _checked(key: str, value: Any, annotation: Any) -> Any:
    try:
        return TypeAdapter(annotation, config={"strict": True, "allow_inf_nan": False}).validate_python(value)
    except ValidationError as error:
        shown = "null" if value is None else value
        raise UserError(f"{key}={shown} cannot work: it must be {error.errors()[0]['msg']}.") from None
