"""Parler-TTS's language model: MusicGen's, with a start token of its own and an end token in every stream."""

from collections.abc import Sequence
from typing import Any

from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.lm import LanguageModel


class ParlerLanguageModel(LanguageModel):
    """After the codes come the end token, the start token, and unused ones up to `vocabulary`."""

    def __init__(
        self, config: TransformerConfig, codebooks: int, codebook_size: int, conditioned: bool, vocabulary: int
    ) -> None:
        if vocabulary <= codebook_size:
            raise ValueError(f"a vocabulary of {vocabulary} has no end token after {codebook_size} codes")
        self.vocabulary = vocabulary
        super().__init__(config, codebooks, codebook_size, conditioned, end_token=True)

    @property
    def table_size(self) -> int:
        return self.vocabulary + 1

    @property
    def head_size(self) -> int:
        return self.vocabulary

    @property
    def start_token(self) -> int:
        return self.padding_token + 1

    @property
    def ending_streams(self) -> Sequence[int]:
        """Decoding here needs only the first, but Parler-TTS's own waits for each."""
        return range(self.codebooks)

    def settings(self) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary}
