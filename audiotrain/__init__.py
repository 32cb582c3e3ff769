"""Train codec language models on a folder of audio, and generate from them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from audiotrain.errors import UserError

if TYPE_CHECKING:
    from audiotrain.inference.bundle import Bundle

__version__ = "0.1.0"
__all__ = ["UserError", "load"]


def load(model: str | os.PathLike[str], *, device: str = "auto", weights: str | None = None) -> Bundle:
    """Open a run folder, a checkpoint or an export, ready to `generate`.

    `weights` is "ema" or "raw"; by default the average is used where the run kept one.
    """
    # Imported late so that `--help` does not wait for torch.
    from audiotrain.inference.storage import load_bundle

    return load_bundle(model, device=device, weights=weights)
