"""Checking what was stored, before any of it is used."""

import reprlib
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, Self, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, ValidationError, create_model
from pydantic_core import core_schema

Probability = Annotated[float, Field(ge=0, le=1)]


class Schema(BaseModel):
    """What a stored dictionary must hold. It may hold more, and no value is converted to another type."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True, defer_build=True)

    @classmethod
    def check(cls, stored: Any, within: str = "") -> Self:
        """Parse, or raise a ValueError that names the first key at fault. `within` is the key of `stored` itself."""
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, [within, *fault["loc"]])).strip(".") or "its content"
            if fault["type"] == "missing":
                raise ValueError(f"{key} is missing") from None
            requirement = "should be a dictionary" if fault["type"] == "model_type" else fault["msg"]
            requirement = requirement.removeprefix("Input ").removeprefix("Value error, ")
            raise ValueError(f"{key} is {reprlib.repr(fault['input'])}: {requirement}") from None


@cache
def schema_of(cls: Any) -> type[Schema]:
    """A schema from a constructor's annotations. No argument may be missing, even if it has a default."""
    arguments = get_type_hints(cls.__init__, include_extras=True)
    del arguments["return"]
    return create_model(cls.__name__, __base__=Schema, **arguments)


def from_dict(cls: Any) -> GetPydanticSchema:
    """Annotates a dataclass that is stored as a dictionary. No field may be missing, even if it has a default."""

    def check_complete(stored: Any) -> Any:
        missing = [field.name for field in fields(cls) if isinstance(stored, dict) and field.name not in stored]
        if missing:
            raise ValueError(f"{missing[0]} is missing")
        return stored

    def schema(source: Any, handler: Any) -> Any:
        of_instances = handler.resolve_ref_schema(handler(source))
        of_dictionaries = {name: value for name, value in of_instances.items() if name != "ref"} | {"strict": False}
        return core_schema.no_info_before_validator_function(check_complete, of_dictionaries)

    return GetPydanticSchema(schema)
