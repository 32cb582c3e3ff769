"""Checking what was stored, before any of it is used."""

import reprlib
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError


class Schema(BaseModel):
    """What a stored dictionary must hold. It may hold more, and it is only checked, never converted."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True, defer_build=True)

    @classmethod
    def check(cls, stored: Any, within: str = "") -> None:
        """Raise a ValueError that names the first key at fault. `within` is the key of `stored` itself."""
        try:
            cls.model_validate(stored)
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, [within, *fault["loc"]])).strip(".") or "its content"
            if fault["type"] == "missing":
                raise ValueError(f"{key} is missing") from None
            requirement = "should be a dictionary" if fault["type"] == "model_type" else fault["msg"]
            requirement = requirement.removeprefix("Input ").removeprefix("Value error, ")
            raise ValueError(f"{key} is {reprlib.repr(fault['input'])}: {requirement}") from None
