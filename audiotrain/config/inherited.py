"""The keys that `init_from` decides. They read "inherited", unless the user demands a value of the base model."""

import re
from collections.abc import Iterable

from audiotrain.config.keys import Config, flatten, is_speech
from audiotrain.utils import registry

INHERITED = "inherited"
TEXT_ENCODER = "conditioners.description.model"

_BUILT_IN_ENCODERS = "|".join(registry.BUILT_IN["text_encoder"])
_PLUG_IN_ENCODER_KEYS = rf"conditioners\.description\.(?!({_BUILT_IN_ENCODERS})\.)[\w-]+\.(?!word_dropout$).+"
_DECIDED_BY_BASE = [
    r"transformer_lm\.(dim|num_layers|num_heads|hidden_scale|rotary|progress)",
    r"codec\..+",
    r"compression_model_checkpoint",
    r"conditioners\.description\.(model|t5\.name|\w+\.(dim|num_layers|num_heads))",
    _PLUG_IN_ENCODER_KEYS,
    r"speech\.(phonemes|end_token)",
    r"conditioners\.melody\.(use|place)",
]
# A fine-tune can add these. Wherever one is set to another value, the user meant it.
_UNLESS_ADDED = {"conditioners.melody.use": False, "conditioners.melody.place": "auto"}
_SIZE = ["transformer_lm.dim", "transformer_lm.num_layers", "transformer_lm.num_heads"]
_KEYS_OF_GROUP = {"model": _SIZE, "model/lm/model_scale": _SIZE, "codec": ["codec._target_"]}


def inherited_keys(config: Config, named: Iterable[str]) -> list[str]:
    """The keys to take from the base model, given the keys and groups that the user's overrides name."""
    if not config["init_from"]:
        return []
    wanted = set(_plug_in_keys(config))
    for name in named:
        wanted.update(_KEYS_OF_GROUP.get(name, [name]))
    flat = flatten(config)
    wanted.update(key for key, default in _UNLESS_ADDED.items() if flat.get(key) != default)
    if is_speech(config):
        wanted.add(TEXT_ENCODER)  # It is what makes this a speech run.
    return [key for key in demanded(config) if key not in wanted]


def demanded(config: Config) -> Config:
    """The flat keys whose values the base model must have."""
    flat = flatten(config)
    return {key: value for key, value in flat.items() if _is_decided_by_base(key) and value != INHERITED}


def _is_decided_by_base(key: str) -> bool:
    return any(re.fullmatch(pattern, key) for pattern in _DECIDED_BY_BASE)


def _plug_in_keys(config: Config) -> list[str]:
    """No built-in file chooses a plug-in, so wherever its keys are set, the user meant them."""
    keys: list[str] = []
    if "kind" in config["codec"]:
        keys += flatten(config["codec"], "codec.")
    description = config["conditioners"]["description"]
    kind = description["model"]
    if kind is not None and kind not in registry.BUILT_IN["text_encoder"]:
        keys.append(TEXT_ENCODER)
        keys += flatten(description.get(kind) or {}, f"conditioners.description.{kind}.")
    return keys
