"""The types of single settings. Each states its requirement in words, for the message about a value that fails it.

They also annotate the arguments of our callbacks and transforms, which `targets.build` then checks.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

# The type of the pydantic errors whose message completes "it must be ...".
REQUIREMENT = "requirement"


class Requirement(WrapValidator):
    """What `must_be` adds to a type."""


def must_be(requirement: str, condition: Callable[[Any], object] = lambda value: True) -> Requirement:
    """Report a value that has the wrong type, or fails `condition`, as one error that states the requirement."""

    def validate(value: Any, handler: Any) -> Any:
        with suppress(ValidationError):
            checked = handler(value)
            if condition(checked):
                return checked
        raise PydanticCustomError(REQUIREMENT, requirement)

    return Requirement(validate)


def between(least: int, most: int, noun: str = "a whole number") -> Requirement:
    """Bounds for a number, as in `Annotated[Whole, between(1, 8)]`."""
    return must_be(f"{noun} from {least} to {most}", lambda value: least <= value <= most)


def _integer_if_whole(value: Any) -> Any:
    """YAML and Hydra read 1e3 as a float."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _is_encoding(name: str) -> bool:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        return False
    return True


# A number keeps the type that it was written with, because cache keys hold some settings by their repr.
Number = int | float
Whole = Annotated[int, BeforeValidator(_integer_if_whole)]

Flag = Annotated[bool, must_be("true or false")]
# Not `min_length`, which refuses the surrogates that stand for a file name's undecodable bytes.
Text = Annotated[str, must_be("text", bool)]
TextList = Annotated[list[Text], must_be("a list [a,b] with each text")]
Texts = Annotated[Text | list[Text], must_be("text, or a list [a,b] with each text")]
Encoding = Annotated[str, must_be("an encoding such as cp1250", _is_encoding)]

Positive = Annotated[Number, Field(gt=0), must_be("a number above 0")]
NonNegative = Annotated[Number, Field(ge=0), must_be("a number from 0 up")]
Probability = Annotated[Number, Field(ge=0, le=1), must_be("a number from 0 to 1")]
BelowOne = Annotated[Number, Field(ge=0, lt=1), must_be("a number from 0 to just under 1")]

NonNegativeInt = Annotated[Whole, Field(ge=0), must_be("a whole number from 0 up")]
PositiveInt = Annotated[Whole, Field(ge=1), must_be("a whole number from 1 up")]
AtLeast2 = Annotated[Whole, Field(ge=2), must_be("a whole number from 2 up")]
AtLeast4 = Annotated[Whole, Field(ge=4), must_be("a whole number from 4 up")]

Seed = Annotated[Whole, between(0, 2**32 - 1)]
Decibels = Annotated[Number, between(-200, 200, "a number of decibels")]
Channels = Annotated[Whole, Field(ge=1, le=2), must_be("1 for a mono model or 2 for a stereo one")]
CheckpointChoice = Annotated[Literal["best", "last"] | NonNegativeInt, must_be("best, last or a step")]
AutocastDtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"], must_be("one of auto, bfloat16, float16, float32")
]
EmaDevice = Annotated[Literal["auto", "cpu", "cuda"], must_be("one of auto, cpu, cuda")]
Scheduler = Annotated[Literal["cosine"], must_be("cosine")]

Speed = Annotated[Number, Field(ge=0.5, le=2)]
Speeds = Annotated[list[Speed], must_be("a list [a,b] with each a number from 0.5 to 2")]
Weights = Annotated[list[NonNegative], must_be("a list [a,b] with each a number from 0 up")]
Delays = Annotated[list[NonNegativeInt], must_be("a list [a,b] with each a whole number from 0 up")]
Betas = Annotated[
    list[BelowOne], Field(min_length=2, max_length=2), must_be("a list [a,b] of two numbers from 0 to just under 1")
]
