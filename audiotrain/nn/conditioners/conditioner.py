"""A model's text encoder and label tables: from prompts' ids to the context that the language model reads."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from audiotrain.nn.conditioners.fuser import PLACES, Condition, Place, fuse, open_empty_rows
from audiotrain.nn.conditioners.prompts import ABSENT, Conditions, PromptEncoder
from audiotrain.nn.conditioners.text_encoder import TextEncoder
from audiotrain.nn.context import Context
from audiotrain.utils.errors import UserError, listing


class Conditioner(nn.Module):
    """Each label is one learned state. It follows the text's states, unless the text encoder names another place."""

    def __init__(
        self, dim: int, text: TextEncoder | None, labels: Mapping[str, Sequence[str]], projected: bool = False
    ) -> None:
        """The text's states are projected where their width differs from `dim`, or where `projected` says so."""
        super().__init__()
        if text is not None:
            _check_text_encoder(text)
        self.text = text
        self.dim = dim
        self.labels = {name: list(values) for name, values in labels.items()}
        self.projected = text is not None and (projected or text.dim != dim)
        self.project: nn.Module = nn.Identity()
        if text is not None and self.projected:
            self.project = nn.Linear(text.dim, dim)
        self.tables = nn.ModuleList(nn.Embedding(len(values), dim) for values in labels.values())

    @cached_property
    def encode_prompts(self) -> PromptEncoder:
        return self.prompt_encoder()

    def prompt_encoder(self) -> PromptEncoder:
        """For the vocabulary and the labels as they now are."""
        return PromptEncoder(self.text, self.labels)

    def settings(self) -> dict[str, Any]:
        """The further arguments of a subclass's constructor, as a stored model keeps them."""
        return {}

    @property
    def active(self) -> bool:
        """Whether there is any condition."""
        return self.text is not None or bool(self.labels)

    @property
    def needs_cross_attention(self) -> bool:
        """What `LanguageModel` takes as `conditioned`."""
        if self.text is None:
            return bool(self.labels)
        return "cross" in (self.text.place, self.label_place)

    @property
    def label_place(self) -> Place:
        if self.text is None:
            return "cross"
        return self.text.label_place or self.text.place

    def forward(self, conditions: Conditions) -> Context | None:
        if not self.active:
            return None
        return fuse(self._encode(conditions), conditions.frames)

    def _encode(self, conditions: Any) -> list[Condition]:
        # Absent inputs are encoded too, and then masked, so that every weight has a gradient on every rank.
        encoded = []
        if self.text is not None:
            encoded.append(encode_text(self.text, self.project, conditions.text))
        for table, ids in zip(self.tables, conditions.labels.T, strict=True):
            states = table(ids.clamp(min=0))
            encoded.append(_one_for_each_row(states, ids != ABSENT, self.label_place))
        return encoded


def encode_text(encoder: TextEncoder, project: nn.Module, ids: Tensor) -> Condition:
    mask = ids != ABSENT
    states = project(encoder(ids.clamp(min=0), open_empty_rows(mask)))
    if states.ndim == 2:
        return _one_for_each_row(states, mask.any(1), encoder.place)
    return Condition(states, mask, encoder.place)


def _one_for_each_row(states: Tensor, is_given: Tensor, place: Place) -> Condition:
    """[B, D] states: a vector for every frame in `sum`, and elsewhere a sequence of one."""
    if place == "sum":
        return Condition(states, is_given, place)
    return Condition(states[:, None], is_given[:, None], place)


def _check_text_encoder(encoder: TextEncoder) -> None:
    name = type(encoder).__name__
    if not hasattr(encoder, "dim"):
        raise UserError(f"The text encoder {name} has no dim. Set self.dim to the width of its states.")
    for place in (encoder.place, encoder.label_place or encoder.place):
        if place not in PLACES:
            raise UserError(f"The text encoder {name} names the place {place!r}. The places are {listing(PLACES)}.")
