"""The device that a user names."""

import torch

from audiotrain.errors import UserError, first_line


def usable_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {name} cannot be used ({first_line(error)}). Try cpu or auto.") from error
