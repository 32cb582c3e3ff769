"""Refusing a model that the machine cannot even hold, before building it fills the memory."""

import psutil

from audiotrain.config.keys import Config
from audiotrain.config.settings import Settings
from audiotrain.utils.cores import usable_memory
from audiotrain.utils.errors import UserError

BYTES_PER_WEIGHT = 4
ATTENTION_MATRICES = 4
ENCODERS_HIDDEN_SCALE = 4
SIZE_KEYS = ("dim", "num_layers", "hidden_scale")


def check_model_fits(settings: Settings) -> None:
    """It counts the blocks' weights alone, which every rank builds on the CPU, so it refuses nothing that could run."""
    memory = usable_memory() + psutil.swap_memory().total
    sizes = {
        "transformer_lm": settings.transformer_lm.as_dict(),
        f"conditioners.description.{settings.conditioners.description.model}": _built_in_encoder(settings),
    }
    for key, size in sizes.items():
        if not size.keys() >= {"dim", "num_layers"}:
            continue
        matrices = ATTENTION_MATRICES + 2 * size.get("hidden_scale", ENCODERS_HIDDEN_SCALE)
        needed = BYTES_PER_WEIGHT * size["num_layers"] * matrices * size["dim"] ** 2
        if needed > memory:
            chosen = ", ".join(f"{key}.{name}={size[name]}" for name in SIZE_KEYS if name in size)
            raise UserError(
                f"{chosen} make {needed / 1e9:,.0f} GB of weights, and this process may use {memory / 1e9:,.0f} GB "
                "of memory. Choose a smaller model."
            )


def _built_in_encoder(settings: Settings) -> Config:
    options = settings.text_encoder_options()
    return options if str(options.get("_target_")).startswith("audiotrain.") else {}
