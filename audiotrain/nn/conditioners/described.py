"""Parler-TTS's conditions: the words to say as a prefix, and a description of the voice by cross-attention."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from audiotrain.nn.conditioners.conditioner import Conditioner, encode_text
from audiotrain.nn.conditioners.fuser import Condition
from audiotrain.nn.conditioners.prompts import Prompt, PromptEncoder
from audiotrain.nn.conditioners.t5 import T5Encoder
from audiotrain.nn.conditioners.text_encoder import TextEncoder
from audiotrain.text.tokenizers import SubwordTokenizer

DESCRIPTION = "description"  # Its name among a prompt's labels.


class DescribedConditions(NamedTuple):
    text: Tensor
    labels: Tensor
    frames: Tensor
    description: Tensor  # [B, S]


class SubwordEmbedding(TextEncoder):
    """A vector for each token of a pretrained tokenizer, whose JSON is `tokenizer`."""

    kind = "subwords"
    builds_on_meta = True
    place = "prefix"
    max_tokens = None

    def __init__(self, tokenizer: str, tokens: int, dim: int) -> None:
        super().__init__()
        self.tokenizer = SubwordTokenizer(tokenizer)
        self.dim = dim
        self.embedding = nn.Embedding(tokens, dim)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.embedding(ids)


class DescriptionEncoder(PromptEncoder):
    def __init__(self, text: TextEncoder | None, labels: Mapping[str, Sequence[str]], t5: T5Encoder) -> None:
        super().__init__(text, labels)
        self._describe = PromptEncoder(t5, {})

    def __call__(self, prompts: Sequence[Prompt]) -> DescribedConditions:
        descriptions = [Prompt(prompt.labels.get(DESCRIPTION, "")) for prompt in prompts]
        return DescribedConditions._make([*super().__call__(prompts), self._describe(descriptions).text])


class DescribedConditioner(Conditioner):
    def __init__(
        self,
        dim: int,
        text: TextEncoder | None,
        labels: Mapping[str, Sequence[str]],
        projected: bool = False,
        *,
        t5: T5Encoder | Mapping[str, Any],
    ) -> None:
        """`t5` is the description's encoder, or the settings of an empty one."""
        super().__init__(dim, text, labels, projected)
        self.t5 = t5 if isinstance(t5, T5Encoder) else T5Encoder(**t5)
        self.project_description = nn.Identity() if self.t5.dim == dim else nn.Linear(self.t5.dim, dim)

    def prompt_encoder(self) -> PromptEncoder:
        return DescriptionEncoder(self.text, self.labels, self.t5)

    def settings(self) -> dict[str, Any]:
        return {"t5": self.t5.settings()}

    @property
    def needs_cross_attention(self) -> bool:
        return True

    def _encode(self, conditions: DescribedConditions) -> list[Condition]:
        return [*super()._encode(conditions), encode_text(self.t5, self.project_description, conditions.description)]
