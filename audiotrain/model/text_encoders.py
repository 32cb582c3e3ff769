"""Text encoders: a frozen T5, or small ones that train with the model."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from audiotrain.errors import UserError
from audiotrain.model.transformer import Transformer, TransformerConfig
from audiotrain.pretrained import load_pretrained, public_name, quiet_transformers
from audiotrain.text.tokenizers import CharacterTokenizer, SubwordTokenizer, Tokenizer, WordTokenizer

# Only these pass from a stored model to transformers, whose other options can fetch code.
T5_ARCHITECTURE = (
    *("vocab_size", "d_model", "d_kv", "d_ff", "num_layers", "num_heads", "feed_forward_proj"),
    *("relative_attention_num_buckets", "relative_attention_max_distance", "layer_norm_epsilon"),
)
T5_ADVICE = (
    "Set conditioners.description.t5.name=FOLDER to a saved copy of T5, "
    "or use conditioners.description.model=builtin, which needs no download."
)


class TextEncoder(nn.Module, ABC):
    """`type(encoder)(**encoder.settings())` builds its shape and tokenizer again, without weights."""

    kind: ClassVar[str]  # Its name in stored models.
    dim: int
    tokenizer: Tokenizer
    max_tokens: int | None = 512  # What T5 was trained on. It also bounds a batch's memory.

    @abstractmethod
    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        """[B, S] ids to [B, S, dim] states. Every row of `mask` has at least one True."""

    @abstractmethod
    def settings(self) -> dict[str, Any]: ...


class TrainedEncoder(TextEncoder):
    def __init__(self, tokens: int, config: TransformerConfig) -> None:
        super().__init__()
        self.config, self.dim = config, config.dim
        self.embedding = nn.Embedding(tokens, config.dim)
        self.transformer = Transformer(config, cross_attention=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.transformer(self.embedding(ids), mask=mask)


class BuiltinEncoder(TrainedEncoder):
    """For captions, word by word."""

    kind = "builtin"
    tokenizer: WordTokenizer

    def __init__(self, vocabulary: list[str], **transformer: Any) -> None:
        tokenizer = WordTokenizer(vocabulary)
        super().__init__(len(tokenizer), TransformerConfig(**transformer))
        self.tokenizer = tokenizer

    @classmethod
    def for_captions(cls, captions: Iterable[str], max_words: int, **transformer: Any) -> "BuiltinEncoder":
        return cls(WordTokenizer.fit(captions, max_words).vocabulary, **transformer)

    def settings(self) -> dict[str, Any]:
        return asdict(self.config) | {"vocabulary": self.tokenizer.vocabulary}


class TranscriptEncoder(TrainedEncoder):
    """For speech, symbol by symbol."""

    kind = "transcript"
    tokenizer: CharacterTokenizer
    max_tokens = None  # Audio under a cut transcript would teach the model to make up words.

    def __init__(self, symbols: list[str], **transformer: Any) -> None:
        tokenizer = CharacterTokenizer(symbols)
        super().__init__(len(tokenizer), TransformerConfig(**transformer))
        self.tokenizer = tokenizer

    @classmethod
    def for_captions(cls, captions: Iterable[str], **transformer: Any) -> "TranscriptEncoder":
        return cls(sorted({symbol for text in captions for symbol in text}), rotary=True, **transformer)

    def settings(self) -> dict[str, Any]:
        return asdict(self.config) | {"symbols": self.tokenizer.symbols}


class T5Encoder(TextEncoder):
    kind = "t5"

    def __init__(self, name: str, tokenizer: str, model: Any = None, **architecture: Any) -> None:
        """Wrap a loaded `T5EncoderModel`, or build an empty one. `tokenizer` is the tokenizer's JSON."""
        super().__init__()
        if model is None:
            from transformers import T5Config, T5EncoderModel

            quiet_transformers()
            model = T5EncoderModel(T5Config(**{key: architecture[key] for key in T5_ARCHITECTURE}))
        self.name, self._definition = name, tokenizer
        self.tokenizer = SubwordTokenizer(tokenizer)
        self.encoder = model.encoder.requires_grad_(False).eval()
        self.dim = model.config.d_model

    @classmethod
    def for_captions(cls, captions: Iterable[str], name: str) -> "T5Encoder":
        """Load a hub name or a folder; T5's vocabulary does not depend on the captions."""
        from transformers import T5EncoderModel

        if name in ("t5-small", "t5-base", "t5-large", "t5-3b", "t5-11b") and not os.path.exists(name):
            name = f"google-t5/{name}"  # AudioCraft's short names.
        return cls.around(load_pretrained(T5EncoderModel, name, advice=T5_ADVICE), name)

    @classmethod
    def around(cls, model: Any, name: str) -> "T5Encoder":
        """Wrap a loaded `T5EncoderModel`, with the tokenizer of the hub name or folder that it came from."""
        from transformers import T5Tokenizer

        tokenizer = T5Tokenizer.from_pretrained(os.path.expanduser(name)).backend_tokenizer
        # Without its files transformers makes a tokenizer that knows only the special tokens.
        if tokenizer.get_vocab_size() < model.config.vocab_size // 2:
            raise UserError(f"{name} has no tokenizer. Save T5's tokenizer into the same folder.")
        return cls(public_name(name), tokenizer.to_str(), model)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        with torch.autocast(ids.device.type, enabled=False):  # T5 overflows in float16.
            return self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state

    def settings(self) -> dict[str, Any]:
        architecture = {key: getattr(self.encoder.config, key) for key in T5_ARCHITECTURE}
        return architecture | {"name": self.name, "tokenizer": self._definition}
