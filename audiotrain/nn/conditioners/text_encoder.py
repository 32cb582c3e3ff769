"""What the rest of audiotrain needs from a text encoder."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from torch import Tensor

from audiotrain.codec.rebuildable import Rebuildable
from audiotrain.nn.conditioners.fuser import Place
from audiotrain.text.captions import MAX_CAPTION_TOKENS
from audiotrain.text.tokenizers import Tokenizer


class ByteTokenizer:
    """A text as its UTF-8 bytes, so 256 ids."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="replace"))

    def unseen(self, text: str) -> list[str]:
        return []


class TextEncoder(Rebuildable):
    """From the ids of a text to the states that condition the language model.

    A subclass sets `dim` and writes `forward`:

        @audiotrain.register("text_encoder", "bytes")
        class Bytes(audiotrain.TextEncoder):
            def __init__(self, dim: int = 64):
                super().__init__()
                self.dim = dim
                self.embedding = torch.nn.Embedding(256, dim)

            def forward(self, ids, mask):
                return self.embedding(ids)

    The ids are the text's bytes, unless it sets a `tokenizer` of its own. Parameters that require gradients train with
    the model.

    A stored model keeps the encoder's kind, `settings()` and `state_dict()`. So the constructor takes plain values, a
    vocabulary among them, and builds only the shape and the tokenizer. Pretrained weights are loaded in `for_captions`.
    """

    dim: int  # The width of its states. They are projected where the language model's differs.
    tokenizer: Tokenizer = ByteTokenizer()  # It goes to loader workers, so it must pickle.
    max_tokens: int | None = MAX_CAPTION_TOKENS

    # Where its states go: "cross" to be attended to, "prefix" to come before the first frame, or "sum" to be added to
    # the frames.
    place: ClassVar[Place] = "cross"
    label_place: ClassVar[Place | None] = None  # Where labels go, if not with the text.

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
