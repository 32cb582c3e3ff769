"""The types of single settings. Each says in words what it must be, for the message when it is not."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

# The type of the pydantic errors whose message completes "it must be ...".
REQUIREMENT = "requirement"


def must_be(requirement: str) -> WrapValidator:
    """Report whatever is wrong with a value as one error that states the requirement."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError(REQUIREMENT, requirement) from None

    return WrapValidator(validate)


def whole_between(least: int, most: int) -> Any:
    return Annotated[Whole, Field(ge=least, le=most), must_be(f"a whole number from {least} to {most}")]


def _integer_if_whole(value: Any) -> Any:
    """YAML and Hydra read 1e3 as a float."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _not_empty(text: str) -> str:
    """Pydantic's own `min_length` refuses the surrogates that stand for a file name's undecodable bytes."""
    if not text:
        raise ValueError("empty")
    return text


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError(name) from error
    return name


# A number keeps the type that it was written with, because cache keys hold some settings by their repr.
Number = int | float
Whole = Annotated[int, BeforeValidator(_integer_if_whole)]

Flag = Annotated[bool, must_be("true or false")]
Text = Annotated[str, AfterValidator(_not_empty), must_be("text")]
TextList = Annotated[list[Text], must_be("a list [a,b] with each text")]
Texts = Annotated[Text | list[Text], must_be("text, or a list [a,b] with each text")]
Encoding = Annotated[str, AfterValidator(_known_encoding), must_be("an encoding such as cp1250")]

Positive = Annotated[Number, Field(gt=0), must_be("a number above 0")]
NonNegative = Annotated[Number, Field(ge=0), must_be("a number from 0 up")]
Probability = Annotated[Number, Field(ge=0, le=1), must_be("a number from 0 to 1")]
BelowOne = Annotated[Number, Field(ge=0, lt=1), must_be("a number from 0 to just under 1")]

NonNegativeInt = Annotated[Whole, Field(ge=0), must_be("a whole number from 0 up")]
PositiveInt = Annotated[Whole, Field(ge=1), must_be("a whole number from 1 up")]
WholeFrom2 = Annotated[Whole, Field(ge=2), must_be("a whole number from 2 up")]
WholeFrom4 = Annotated[Whole, Field(ge=4), must_be("a whole number from 4 up")]

Seed = Annotated[Whole, Field(ge=0, lt=2**32), must_be(f"a whole number from 0 to {2**32 - 1}")]
Variants = Annotated[Whole, Field(ge=1, le=10_000), must_be("a whole number from 1 to 10000")]
Channels = Annotated[Whole, Field(ge=1, le=2), must_be("1 for a mono model or 2 for a stereo one")]
MelodyPlace = Annotated[Literal["auto", "prefix", "sum"], must_be("one of auto, prefix, sum")]
CheckpointChoice = Annotated[Literal["best", "last"] | NonNegativeInt, must_be("best, last or a step")]
AutocastDtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"], must_be("one of auto, bfloat16, float16, float32")
]
EmaDevice = Annotated[Literal["auto", "cpu", "cuda"], must_be("one of auto, cpu, cuda")]
Scheduler = Annotated[Literal["cosine"], must_be("cosine")]

Speed = Annotated[Number, Field(ge=0.5, le=2)]
Speeds = Annotated[list[Speed], must_be("a list [a,b] with each a number from 0.5 to 2")]
Weights = Annotated[list[NonNegative], must_be("a list [a,b] with each a number from 0 up")]
Betas = Annotated[
    list[BelowOne], Field(min_length=2, max_length=2), must_be("a list [a,b] of two numbers from 0 to just under 1")
]
