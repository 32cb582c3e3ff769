"""The keys that `init_from` decides. They read "inherited" unless the command line names them."""

import re
from collections.abc import Sequence

from audiotrain.config.keys import Config, flatten, is_speech, set_key

INHERITED = "inherited"
KEYS = re.compile(
    r"transformer_lm\.(dim|num_layers|num_heads|hidden_scale|rotary|progress)|codec\..*|compression_model_checkpoint"
    r"|conditioners\.description\.(model|t5\.name|\w+\.(dim|num_layers|num_heads))|speech\.(phonemes|end_token)"
)
SIZE = ("transformer_lm.dim", "transformer_lm.num_layers", "transformer_lm.num_heads")
GROUP_KEYS = {"model": SIZE, "model/lm/model_scale": SIZE, "codec": ("codec._target_",)}


def mark_inherited(config: Config, overrides: Sequence[str]) -> None:
    typed = {"conditioners.description.model"} if is_speech(config) else set()
    for override in overrides:
        name, _, value = override.lstrip("+").partition("=")
        typed |= {*GROUP_KEYS.get(name, [name]), *(f"{name}.{inner}" for inner in re.findall(r"[{,]\s*(\w+):", value))}
    for key in flatten(config):
        if KEYS.fullmatch(key) and key not in typed:
            set_key(config, key, INHERITED)


def demanded(config: Config) -> Config:
    """The keys whose values the base must have."""
    return {key: value for key, value in flatten(config).items() if KEYS.fullmatch(key) and value != INHERITED}
