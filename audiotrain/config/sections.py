"""The sections of the settings, with the types of their keys. Meanings and defaults are in conf/config.yaml."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from audiotrain.config.keys import Config, as_list
from audiotrain.config.values import (
    BelowOne,
    Betas,
    EmaDevice,
    Encoding,
    Flag,
    MelodyPlace,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Probability,
    Scheduler,
    Speeds,
    Text,
    TextList,
    Texts,
    Variants,
    Weights,
    WholeFrom2,
    WholeFrom4,
    must_be,
    whole_between,
)


class Section(BaseModel):
    """Settings that read as attributes, `optim.lr`, or by their keys, `optim["lr"]`."""

    # Extra keys are the user's own or a plug-in's. `config.checks` has refused any other.
    model_config = ConfigDict(strict=True, frozen=True, extra="allow", allow_inf_nan=False, defer_build=True)

    @classmethod
    def field_names(cls) -> dict[str, str]:
        """The attribute for each key. They differ only for `_target_`, which pydantic would take as private."""
        return {field.alias or name: name for name, field in cls.model_fields.items()}

    def keys(self) -> list[str]:
        return [*self.field_names(), *(self.model_extra or {})]

    def __contains__(self, key: str) -> bool:
        return key in self.keys()

    def __getitem__(self, key: str) -> Any:
        names = self.field_names()
        if key in names:
            return getattr(self, names[key])
        return (self.model_extra or {})[key]

    def as_dict(self) -> Config:
        return self.model_dump(by_alias=True)


def checked_arguments(types: dict[str, Any]) -> AfterValidator:
    """For a dict of another class's arguments: check those named in `types`, and keep all in their order."""
    fields: dict[str, Any] = {name: (annotation, None) for name, annotation in types.items()}
    model = create_model("Arguments", __base__=Section, **fields)

    def check(arguments: Config) -> Config:
        checked = model.model_validate(arguments)
        return {name: checked[name] for name in arguments}

    return AfterValidator(check)


# The upper bounds are far past any use. They stop a slip of the finger from filling the memory.
CODEC_ARGUMENTS: dict[str, Any] = {
    "checkpoint": Text,
    "sample_rate": whole_between(1000, 768_000),
    "hop": WholeFrom2,
    "window": whole_between(16, 262_144),
    "mels": whole_between(1, 16_384),
    "dimensions": PositiveInt,
    "codebooks": whole_between(1, 1024),
    "codebook_size": whole_between(2, 65535),
    "bandwidth": Positive,
    "formant_emphasis": NonNegative,
}
TrainerArguments = Annotated[Config, checked_arguments({"max_steps": PositiveInt | None})]
Node = Annotated[Config, must_be("a section with a _target_, or null to leave it out")]
Transform = Annotated[Config, checked_arguments({"p": Probability})]


class Lora(Section):
    rank: NonNegativeInt
    alpha: Positive | None
    base_dtype: Annotated[Literal["float32", "bfloat16"], must_be("float32 or bfloat16")]


class Guess(Section):
    files: Flag
    tables: Flag
    splits: Flag
    speakers: Flag | None
    language: Flag


class Labelling(Section):
    use: Flag
    asr: Text | None
    script: Text | None


class Datasource(Section):
    train: Texts | None
    valid: Texts | None
    evaluate: Texts | None
    generate: Texts | None
    weights: Weights | None
    valid_fraction: BelowOne
    layout: Text | None
    columns: TextList | None
    text_column: Text | None
    default_caption: Text | None
    encoding: Encoding | None
    guess: Guess
    label: Labelling
    trim_silence: Flag
    min_duration: NonNegative
    max_duration: Positive | None
    max_dropped: Probability
    allow_change: Flag
    minutes: Positive | None
    max_sample_rate: PositiveInt | None
    max_channels: PositiveInt | None

    def paths(self, split: str) -> list[str]:
        """The sources of train, valid, evaluate or generate, as a list however they were given."""
        return as_list(self[split])

    def all_paths(self) -> list[str]:
        return [path for split in ("train", "valid", "evaluate", "generate") for path in self.paths(split)]


class TrainingCaptions(Section):
    merge_text_p: Probability
    drop_desc_p: Probability
    drop_other_p: Probability
    other_p_keeps: Flag


class ValidationSet(Section):
    num_samples: PositiveInt | None


class SampleSet(Section):
    num_samples: NonNegativeInt


class Dataset(Section):
    batch_size: PositiveInt
    micro_batch_size: Annotated[PositiveInt | Literal["auto"], must_be("a whole number from 1 up, or auto")]
    segment_duration: Positive
    num_workers: NonNegativeInt | None
    sample_on_duration: Flag
    sample_on_weight: Flag
    train: TrainingCaptions
    valid: ValidationSet
    generate: SampleSet


class Cache(Section):
    use: Flag
    path: Text | None
    variants: Variants


class Augment(Section):
    speeds: Speeds
    transforms: dict[str, Transform | None]


class TransformerSize(Section):
    target: Text = Field(alias="_target_")
    dim: WholeFrom4
    num_layers: PositiveInt
    num_heads: PositiveInt


class TransformerLM(TransformerSize):
    hidden_scale: PositiveInt
    dropout: BelowOne
    checkpointing: Annotated[bool | Literal["none", "torch"], must_be("true or false, or one of none, torch")]
    rotary: Flag
    progress: Flag


class Delay(Section):
    delays: Annotated[list[NonNegativeInt], must_be("a list [a,b] with each a whole number from 0 up")] | None


class CodebooksPattern(Section):
    modeling: Annotated[Literal["delay", "parallel"], must_be("delay or parallel")] | None
    delay: Delay


class T5(Section):
    target: Text = Field(alias="_target_")
    name: Text
    word_dropout: BelowOne


class BuiltinEncoder(TransformerSize):
    max_words: NonNegativeInt
    word_dropout: BelowOne


class PhoneEncoder(Section):
    target: Text = Field(alias="_target_")
    dim: WholeFrom4
    num_layers: PositiveInt
    dropout: BelowOne


class Description(Section):
    model: Text | None
    t5: T5
    builtin: BuiltinEncoder
    transcript: TransformerSize
    phones: PhoneEncoder


class Labels(Section):
    names: Texts | None
    dropout: BelowOne


class Melody(Section):
    use: Flag
    place: MelodyPlace
    dropout: BelowOne


class Conditioners(Section):
    description: Description
    labels: Labels
    melody: Melody


class Speech(Section):
    language: Text | None
    phonemes: Flag
    lexicon: Text | None
    end_token: Flag
    length_jitter: Probability
    ctc_weight: NonNegative
    input_noise: NonNegative


class Guidance(Section):
    training_dropout: BelowOne
    inference_coef: NonNegative


class Adam(Section):
    betas: Betas
    eps: Positive
    weight_decay: NonNegative


class Ema(Section):
    use: Flag
    decay: BelowOne | None
    updates: PositiveInt
    device: EmaDevice


class Optim(Section):
    steps: PositiveInt | None
    epochs: PositiveInt
    updates_per_epoch: PositiveInt
    patience: PositiveInt | None
    optimizer: Annotated[Literal["adamw", "dadam", "muon"], must_be("one of adamw, dadam, muon")]
    lr: Positive
    max_norm: NonNegative | None
    max_skipped: PositiveInt
    adam: Adam
    ema: Ema


class Cosine(Section):
    warmup: NonNegativeInt | None
    lr_min_ratio: Probability
    cycle_length: Positive
    start: NonNegativeInt


class Schedule(Section):
    lr_scheduler: Scheduler | None
    cosine: Cosine


class Periodic(Section):
    every_steps: NonNegativeInt


class Checkpoint(Periodic):
    every_minutes: NonNegative
    keep_last: PositiveInt | None
    check_disk: Flag


class Logging(Periodic):
    log_tensorboard: Flag


class Evaluate(Periodic):
    num_samples: WholeFrom2
    metrics: TextList | None
    scorer: Text
    asr: Text


class Sampling(Section):
    use_sampling: Flag
    temp: NonNegative
    top_k: NonNegativeInt
    top_p: Probability
    gen_duration: Positive | None


class Generate(Periodic):
    prompts: Texts | None
    lm: Sampling


class Deadlock(Section):
    use: Flag
    timeout: Positive


class Fsdp(Section):
    use: Flag
