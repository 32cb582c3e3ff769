"""One file of AudioCraft's export. It is loaded weights-only, and its config is only read."""

import re
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from audiotrain.checkpoints.musicgen_weights import renamed
from audiotrain.utils.errors import UserError, first_line, listing

REFERENCE = re.compile(r"\$\{([\w.]+)\}")


class Package:
    """A model's weights and the config that it was trained with, or only the name of a published codec."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.content = torch.load(path, map_location="cpu", weights_only=True)
            self._config = yaml.safe_load(self.content.get("xp.cfg", "{}"))
        except Exception as error:  # Damage shows as any of a dozen kinds.
            raise UserError(f"{path} is damaged, or is not an AudioCraft export ({first_line(error)}).") from error
        if not self._config and "pretrained" not in self.content:
            raise UserError(f"{path} is a PyTorch file, but not an AudioCraft export. Give the model's folder.")

    def get(self, key: str, default: Any = None) -> Any:
        """A setting by its dotted key. A reference to another is followed, and no other kind of `${...}` is."""
        value = self._config
        for name in key.split("."):
            if not isinstance(value, dict) or name not in value:
                return default
            value = value[name]
        reference = REFERENCE.fullmatch(value) if isinstance(value, str) else None
        if reference:
            return self.get(reference[1], default)
        return value

    def require(self, settings: dict[str, Any]) -> None:
        """Raise if the config gives one of these keys another value."""
        for key, wanted in settings.items():
            stored = self.get(key, wanted)
            if stored != wanted:
                raise UserError(
                    f"{self.path} is an AudioCraft model with {key}={stored}, and only {wanted} can be used."
                )

    def weights(self, names: dict[str, str]) -> dict[str, Tensor]:
        """In float32, and `renamed`."""
        return {renamed(name, names): tensor.float() for name, tensor in self.content["best_state"].items()}

    def fill(self, module: torch.nn.Module, weights: dict[str, Tensor]) -> None:
        """Load weights that must be exactly the module's."""
        unmatched = sorted(weights.keys() ^ module.state_dict().keys())
        if unmatched:
            raise UserError(
                f"{self.path} is not MusicGen's architecture: it differs in the weights {listing(unmatched, 3)}."
            )
        module.load_state_dict(weights, assign=True)
