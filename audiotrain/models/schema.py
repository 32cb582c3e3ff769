"""What a stored description must hold. Sizes that the weights also show are checked against those, by `rebuild`."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from audiotrain.models.pace import ANYONE
from audiotrain.nn.sampling import MAX_GUIDANCE
from audiotrain.text.phonemes import RAW_RULES, RULES
from audiotrain.utils.schemas import Schema

MAX_WINDOW = 2**31  # Frames.
MAX_DELAY = 1000  # Frames.
MAX_SYMBOL_SECONDS = 3600
MAX_CHROMA_STEPS = 1_000_000
MIN_STEPS_PER_FRAME = 1e-4

Probability = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(ge=-MAX_SYMBOL_SECONDS, le=MAX_SYMBOL_SECONDS)]


class _Transformer(Schema):
    dim: PositiveInt
    num_layers: PositiveInt
    num_heads: PositiveInt
    hidden_scale: PositiveInt
    dropout: Probability
    rotary: bool
    progress: bool

    @model_validator(mode="after")
    def _has_whole_heads(self) -> Self:
        if self.dim % (2 * self.num_heads):
            raise ValueError("dim should be a multiple of twice num_heads")
        return self


class _Sampling(Schema):
    temperature: NonNegativeFloat
    top_k: NonNegativeInt
    top_p: Probability
    guidance: float = Field(ge=0, le=MAX_GUIDANCE)


class _LanguageModel(Schema):
    end_token: bool = False
    ctc_symbols: NonNegativeInt = 0
    vocabulary: PositiveInt = 1
    code_width: PositiveInt = 1
    input_noise: NonNegativeFloat = 0.0
    delay_pattern: list[Annotated[int, Field(ge=0, le=MAX_DELAY)]] = Field(default_factory=list)


class _Pace(Schema):
    start: Annotated[Seconds, Field(ge=0)]
    each: Annotated[Seconds, Field(gt=0)]
    extra: dict[str, Seconds]


class _Speaking(Schema):
    language: str = Field(min_length=1)
    phonemes: bool
    paces: dict[str, _Pace]
    longest: PositiveInt
    lexicon: dict[str, str] = Field(default_factory=dict)
    phoneme_rules: Annotated[int, Field(ge=RAW_RULES, le=RULES)] | None = None
    raw_phonemes: bool = True  # Voices that have no phoneme_rules.

    @model_validator(mode="after")
    def _has_a_pace_for_anyone(self) -> Self:
        if ANYONE not in self.paces:
            raise ValueError(f"paces should have the speaker {ANYONE!r}, who stands for all")
        return self


class _Adapter(Schema):
    rank: PositiveInt
    alpha: PositiveFloat
    source: str
    frozen: list[str]
    fingerprint: str


class _Part(Schema):
    kind: str


class _Conditioner(Schema):
    place: Literal["prefix", "sum"] = "sum"
    steps: int = Field(default=1, gt=0, le=MAX_CHROMA_STEPS)
    steps_per_frame: float = Field(default=1.0, ge=MIN_STEPS_PER_FRAME)


class DataSizes(Schema):
    train: str
    valid: str
    labels: dict[str, int] | None = None  # How many clips each model labelled.


class Origin(Schema):
    """Where an export's weights came from."""

    model_config = ConfigDict(allow_inf_nan=True)  # A loss may be.

    step: NonNegativeInt = 0
    weights: str = ""
    metrics: dict[str, float] = Field(default_factory=dict)
    data: DataSizes | None = None


class _Description(Schema):
    transformer: _Transformer
    codec: _Part
    window: int = Field(gt=0, lt=MAX_WINDOW)
    sampling: _Sampling
    lm: _LanguageModel
    speaking: _Speaking | None
    labels: dict[str, list[str]]
    projected: bool
    sources: dict[str, str]
    adapter: _Adapter | None
    text_encoder: _Part | None
    channels: Literal[1, 2] = 1
    conditioner: _Conditioner = Field(default_factory=_Conditioner)
    default_caption: str = ""
    descriptions: dict[str, str] = Field(default_factory=dict)


class Versioned(Schema):
    audiotrain_format: PositiveInt


class _Spectral(Schema):
    sample_rate: int = Field(ge=1000, le=2**20)
    hop: int = Field(gt=0, multiple_of=2)
    window: PositiveInt
    mels: PositiveInt
    dimensions: PositiveInt
    codebooks: PositiveInt
    codebook_size: PositiveInt

    @model_validator(mode="after")
    def _has_no_gaps(self) -> Self:
        if self.hop > self.window:
            raise ValueError("hop should be at most window")
        return self


class _Vocoder(Schema):
    codebook_size: PositiveInt
    widths: list[PositiveInt]
    formant_emphasis: NonNegativeFloat


class _Words(_Transformer):
    vocabulary: list[str]


class _Characters(_Transformer):
    symbols: list[str]


class _Phones(Schema):
    symbols: list[str]
    spare: list[str]
    dim: PositiveInt
    num_layers: PositiveInt
    dropout: Probability


class _Subwords(Schema):
    tokenizer: str
    tokens: PositiveInt
    dim: PositiveInt


# transformers checks the settings of the kinds that it builds, and a plug-in checks its own.
SETTINGS_OF_KINDS: dict[str, dict[str, type[Schema]]] = {
    "codec": {"spectral": _Spectral, "vocoder": _Vocoder},
    "text_encoder": {"builtin": _Words, "transcript": _Characters, "phones": _Phones, "subwords": _Subwords},
}


def check_description(description: dict[str, Any]) -> None:
    """Raise a ValueError that names the first key at fault."""
    _Description.check(description)
    for group, schemas in SETTINGS_OF_KINDS.items():
        part = description[group]
        if part and part["kind"] in schemas:
            schemas[part["kind"]].check(part, within=group)
