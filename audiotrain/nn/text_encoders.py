"""Text encoders: the base class, small ones that train with the model, and a frozen T5."""

import os
import unicodedata
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from itertools import chain
from typing import Any, ClassVar, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from audiotrain.corpus.clip_table import disk_cached
from audiotrain.nn.context import FuseMethod
from audiotrain.nn.transformer import Transformer, TransformerConfig
from audiotrain.text.captions import MAX_CAPTION_TOKENS
from audiotrain.text.tokenizers import BYTES, CharacterTokenizer, SubwordTokenizer, Tokenizer, WordTokenizer
from audiotrain.utils.errors import UserError
from audiotrain.utils.hub import load_pretrained, public_name, transformers_quieted
from audiotrain.utils.rebuildable import Rebuildable


class ByteTokenizer:
    """A text as its UTF-8 bytes, so 256 ids."""

    def __len__(self) -> int:
        return BYTES

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="replace"))

    def unseen(self, text: str) -> list[str]:
        return []


class TextEncoder(Rebuildable):
    """From the ids of a text to the states that condition the language model.

    Choose a subclass with `conditioners.NAME._target_`. It sets `dim` and writes `forward`:

        class Bytes(audiotrain.TextEncoder):
            def __init__(self, dim: int = 64):
                super().__init__()
                self.dim = dim
                self.embedding = torch.nn.Embedding(256, dim)

            def forward(self, ids, mask):
                return self.embedding(ids)

    The ids are the text's bytes, unless it sets a `tokenizer` of its own. Parameters that require gradients train with
    the model.

    A stored model keeps the encoder's name, `settings()` and `state_dict()`. So the constructor takes plain values, a
    vocabulary among them, and builds only the shape and the tokenizer. Pretrained weights are loaded in `for_captions`.
    """

    dim: int  # The width of its states. They are projected where the language model's differs.
    tokenizer: Tokenizer = ByteTokenizer()  # It goes to loader workers, so it must pickle.
    max_tokens: int | None = MAX_CAPTION_TOKENS

    # Where its states go: "cross" to be attended to, "prefix" to come before the first frame, or "sum" to be added to
    # the frames.
    place: ClassVar[FuseMethod] = "cross"
    label_place: ClassVar[FuseMethod | None] = None  # Where labels go, if not with the text.

    # Whether loading may build it on the meta device, which skips drawing random weights but loses every tensor that
    # is not in the `state_dict`. A subclass does not inherit it.
    builds_on_meta: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.builds_on_meta = vars(cls).get("builds_on_meta", False)

    @classmethod
    def for_captions(cls, captions: Iterable[str], *arguments: Any, **options: Any) -> Self:
        """The encoder for a new run, from the config's options. Fit a vocabulary or load pretrained weights here."""
        return cls(*arguments, **options)

    @abstractmethod
    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        """[B, S] ids to [B, S, dim] states. `mask` is False on padding, and every row of it has at least one True.

        In the place "sum", state s is added to frame s. Return [B, dim] to add one vector to every frame.
        """

    def grow(self, texts: Iterable[str]) -> list[str]:
        """Optional: add these texts' new words or symbols to the vocabulary, for fine-tuning, and return them.

        Old ids must keep their meaning, and `settings()` must then describe the grown encoder.
        """
        return []


MAX_NEW_WORDS = 8192
BASE_LETTER_SHARE = 0.8  # Of a new accented letter's embedding. The rest is random.


class TrainedEncoder(TextEncoder):
    """An embedding for each of `tokens` ids, and a bidirectional transformer."""

    def __init__(self, tokens: int, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.dim = config.dim
        self.embedding = nn.Embedding(tokens, config.dim)
        self.transformer = Transformer(config, cross_attention=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.transformer(self.embedding(ids), mask=mask)

    @torch.no_grad()
    def _add_embeddings(self, known: list[str], added: list[str]) -> None:
        """New rows are random, except that an accented letter starts near its base letter: č near c."""
        rows = torch.randn(len(added), self.dim)
        for row, entry in zip(rows, added, strict=True):
            base_letter = unicodedata.normalize("NFD", entry)[0]
            if len(entry) == 1 and base_letter in known:
                base_row = self.embedding.weight[BYTES + known.index(base_letter)]
                row.lerp_(base_row, BASE_LETTER_SHARE)
        table = torch.cat([self.embedding.weight, rows])
        self.embedding = nn.Embedding.from_pretrained(table, freeze=False)


class BuiltinEncoder(TrainedEncoder):
    """For captions, word by word."""

    kind = "builtin"
    builds_on_meta = True
    tokenizer: WordTokenizer

    def __init__(self, vocabulary: list[str], **transformer: Any) -> None:
        tokenizer = WordTokenizer(vocabulary)
        super().__init__(len(tokenizer), TransformerConfig(**transformer))
        self.tokenizer = tokenizer

    @classmethod
    def for_captions(cls, captions: Iterable[str], max_words: int, **transformer: Any) -> Self:
        return cls(WordTokenizer.fit(captions, max_words).vocabulary, **transformer)

    def grow(self, texts: Iterable[str]) -> list[str]:
        known = self.tokenizer.vocabulary
        known_set = set(known)
        commonest = WordTokenizer.fit(texts, MAX_NEW_WORDS).vocabulary
        added = [word for word in commonest if word not in known_set]
        self.tokenizer = WordTokenizer(known + added)
        self._add_embeddings(known, added)
        return added

    def settings(self) -> dict[str, Any]:
        return super().settings() | asdict(self.config) | {"vocabulary": self.tokenizer.vocabulary}


class TranscriptEncoder(TrainedEncoder):
    """For speech, symbol by symbol."""

    kind = "transcript"
    builds_on_meta = True
    tokenizer: CharacterTokenizer
    max_tokens = None  # Audio under a cut transcript would teach the model to make up words.
    label_place = "sum"  # A voice belongs to every frame, not to a place in the text.

    def __init__(self, symbols: list[str], **transformer: Any) -> None:
        tokenizer = CharacterTokenizer(symbols)
        super().__init__(len(tokenizer), TransformerConfig(**transformer))
        self.tokenizer = tokenizer

    @classmethod
    def for_captions(cls, captions: Iterable[str], **transformer: Any) -> Self:
        return cls(_symbols_in(captions), rotary=True, **transformer)

    def grow(self, texts: Iterable[str]) -> list[str]:
        known = self.tokenizer.symbols
        added = sorted(set(_symbols_in(texts)) - set(known))
        self.tokenizer = CharacterTokenizer(known + added)
        self._add_embeddings(known, added)
        return added

    def settings(self) -> dict[str, Any]:
        return super().settings() | asdict(self.config) | {"symbols": self.tokenizer.symbols}


@disk_cached
def _symbols_in(texts: Iterable[str]) -> list[str]:
    return sorted(set(chain.from_iterable(texts)))


MAX_CACHED_NUMBERS = 1 << 25  # 134 MB, or about 2,000 captions under T5-base.

Encode = Callable[[Tensor, Tensor], Tensor]  # From [B, S] ids and their mask to [B, S, D] states.
Caption = tuple[int, ...]


class StateCache:
    """A frozen encoder's states for recent captions. The least recently used ones make room for new ones."""

    def __init__(self) -> None:
        self._states: OrderedDict[Caption, Tensor] = OrderedDict()
        self._numbers = 0

    def __call__(self, encode: Encode, ids: Tensor, mask: Tensor) -> Tensor:
        """`encode(ids, mask)`, from the cache where possible. Padding comes last in each row, and gets zeros."""
        rows = zip(ids.tolist(), mask.sum(1).tolist(), strict=True)
        captions = [tuple(row[:length]) for row, length in rows]
        unknown = {caption: row for row, caption in enumerate(captions) if caption not in self._states}
        if ids.is_cpu:
            # One at a time, so that a resumed run gets the same bits whichever captions share a batch.
            for caption, row in unknown.items():
                alone = (slice(row, row + 1), slice(len(caption)))
                self._add(caption, encode(ids[alone], mask[alone])[0])
        elif unknown:
            encoded = encode(ids, mask)
            for caption, row in unknown.items():
                self._add(caption, encoded[row, : len(caption)].clone())

        states = pad_sequence([self._states[caption].to(ids.device) for caption in captions], batch_first=True)
        for caption in captions:
            self._states.move_to_end(caption)
        while self._numbers > MAX_CACHED_NUMBERS:
            self._numbers -= self._states.popitem(last=False)[1].numel()
        return torch.nn.functional.pad(states, (0, 0, 0, ids.shape[1] - states.shape[1]))

    def _add(self, caption: Caption, states: Tensor) -> None:
        self._states[caption] = states
        self._numbers += states.numel()


# Only these pass from a stored model to transformers, whose other options can fetch code.
T5_ARCHITECTURE = (
    "vocab_size",
    "d_model",
    "d_kv",
    "d_ff",
    "num_layers",
    "num_heads",
    "feed_forward_proj",
    "relative_attention_num_buckets",
    "relative_attention_max_distance",
    "layer_norm_epsilon",
)
T5_ADVICE = (
    "Set conditioners.description.t5.name=FOLDER to a saved copy of T5, "
    "or use conditioners.description.model=builtin, which needs no download."
)
AUDIOCRAFT_NAMES = ("t5-small", "t5-base", "t5-large", "t5-3b", "t5-11b")


class T5Encoder(TextEncoder):
    """A frozen T5, through transformers."""

    kind = "t5"
    builds_on_meta = True

    def __init__(self, name: str, tokenizer: str, model: Any = None, **architecture: Any) -> None:
        """Wrap a loaded `T5EncoderModel`, or build an empty one. `tokenizer` is the tokenizer's JSON."""
        super().__init__()
        if model is None:
            with transformers_quieted():
                from transformers import T5Config, T5EncoderModel

                model = T5EncoderModel(T5Config(**{key: architecture[key] for key in T5_ARCHITECTURE}))
        self.name = name
        self.tokenizer = SubwordTokenizer(tokenizer)
        self._tokenizer_json = tokenizer
        self.encoder = model.encoder.requires_grad_(False).eval()
        self.dim = model.config.d_model
        self._state_cache = StateCache()

    @classmethod
    def for_captions(cls, captions: Iterable[str], name: str) -> Self:
        """Load a hub name or a folder. T5's vocabulary does not depend on the captions."""
        from transformers import T5EncoderModel

        if name in AUDIOCRAFT_NAMES and not os.path.exists(name):
            name = f"google-t5/{name}"
        model = load_pretrained(T5EncoderModel, name, advice=T5_ADVICE)
        return cls.from_loaded(model, name)

    @classmethod
    @transformers_quieted()
    def from_loaded(cls, model: Any, name: str) -> Self:
        """Wrap a loaded `T5EncoderModel`, with the tokenizer of the hub name or folder that it came from."""
        from transformers import T5Tokenizer

        tokenizer = T5Tokenizer.from_pretrained(os.path.expanduser(name)).backend_tokenizer
        # Without its files transformers makes a tokenizer that knows only the special tokens.
        if tokenizer.get_vocab_size() < model.config.vocab_size // 2:
            raise UserError(f"{name} has no tokenizer. Save T5's tokenizer into the same folder.")
        return cls(public_name(name), tokenizer.to_str(), model)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # Training, which meets the same captions again and again.
            return self._state_cache(self._encode, ids, mask)
        return self._encode(ids, mask)

    @torch.no_grad()
    def _encode(self, ids: Tensor, mask: Tensor) -> Tensor:
        with torch.autocast(ids.device.type, enabled=False):  # T5 overflows in float16.
            return self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state

    def published_state(self, prefix: str) -> dict[str, Tensor]:
        """The weights under their names in a `T5EncoderModel`."""
        return {
            f"{prefix}shared.weight": self.encoder.embed_tokens.weight.detach(),
            **self.encoder.state_dict(prefix=f"{prefix}encoder."),
        }

    def settings(self) -> dict[str, Any]:
        architecture = {key: getattr(self.encoder.config, key) for key in T5_ARCHITECTURE}
        return architecture | {"name": self.name, "tokenizer": self._tokenizer_json}


class SubwordEmbedding(TextEncoder):
    """Parler-TTS's transcript encoder: a vector for each token of a pretrained tokenizer, whose JSON is `tokenizer`."""

    kind = "subwords"
    builds_on_meta = True
    place = "prefix"
    max_tokens = None

    def __init__(self, tokenizer: str, tokens: PositiveInt, dim: PositiveInt) -> None:
        super().__init__()
        self.tokenizer = SubwordTokenizer(tokenizer)
        self.dim = dim
        self.embedding = nn.Embedding(tokens, dim)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.embedding(ids)
