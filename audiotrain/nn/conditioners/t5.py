"""A frozen T5 as the text encoder, through transformers."""

import os
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from audiotrain.nn.conditioners.known_states import KnownStates
from audiotrain.nn.conditioners.text_encoder import TextEncoder
from audiotrain.text.tokenizers import SubwordTokenizer
from audiotrain.utils.errors import UserError
from audiotrain.utils.hub import load_pretrained, public_name, transformers_quieted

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
    kind = "t5"
    builds_on_meta = True

    def __init__(self, name: str, tokenizer: str, model: Any = None, **architecture: Any) -> None:
        """Wrap a loaded `T5EncoderModel`, or build an empty one. `tokenizer` is the tokenizer's JSON."""
        super().__init__()
        if model is None:
            model = _empty_model(architecture)
        self.name = name
        self.tokenizer = SubwordTokenizer(tokenizer)
        self._tokenizer_json = tokenizer
        self.encoder = model.encoder.requires_grad_(False).eval()
        self.dim = model.config.d_model
        self._known_states = KnownStates()

    @classmethod
    def for_captions(cls, captions: Iterable[str], name: str) -> Self:
        """Load a hub name or a folder. T5's vocabulary does not depend on the captions."""
        from transformers import T5EncoderModel

        if name in AUDIOCRAFT_NAMES and not os.path.exists(name):
            name = f"google-t5/{name}"
        model = load_pretrained(T5EncoderModel, name, advice=T5_ADVICE)
        return cls.around(model, name)

    @classmethod
    @transformers_quieted()
    def around(cls, model: Any, name: str) -> Self:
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
            return self._known_states(self._encode, ids, mask)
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


@transformers_quieted()
def _empty_model(architecture: dict[str, Any]) -> Any:
    from transformers import T5Config, T5EncoderModel

    config = T5Config(**{key: architecture[key] for key in T5_ARCHITECTURE})
    return T5EncoderModel(config)
