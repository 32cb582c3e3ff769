"""Whether a checkpoint's training state fits its model. Lightning would find out only at the first step, if at all."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from audiotrain.utils.schemas import Schema

# What each of AdamW, Muon and D-Adaptation keeps for a weight.
STATES = ({"step", "exp_avg", "exp_avg_sq"}, {"step", "velocity"}, {"step", "s", "exp_avg", "exp_avg_sq"})


class _Group(Schema):
    params: list[int]


class _Optimizer(Schema):
    state: dict[int, dict[str, Tensor | int]]
    param_groups: list[_Group]


class _Clipping(Schema):
    skipped: NonNegativeInt


class _Callbacks(Schema):
    Clipping: _Clipping | None = None


class _TrainingState(Schema):
    epoch: int = Field(ge=0, le=0)
    lightning: str = Field(alias="pytorch-lightning_version", pattern=r"^[2-9]\.\d+\.\d+")
    callbacks: _Callbacks
    optimizer_states: list[_Optimizer] = Field(min_length=1, max_length=1)
    lr_schedulers: list[dict[str, Any]]
    ema_at_last_update: dict[str, Tensor] = Field(default_factory=dict)


def check_training_state(
    checkpoint: dict[str, Any], weights: Mapping[str, nn.Parameter], optimizer: torch.optim.Optimizer
) -> None:
    """Raise a ValueError that names what does not fit. `optimizer` is a new one, for these trainable `weights`."""
    _TrainingState.check(checkpoint)
    for key in ("ema", "ema_at_last_update"):
        for name, average in checkpoint.get(key, {}).items():
            if name in weights:
                _check_tensor(f"{key}.{name}", average, weights[name].shape)

    stored = checkpoint["optimizer_states"][0]
    new = optimizer.state_dict()
    if [group["params"] for group in stored["param_groups"]] != [group["params"] for group in new["param_groups"]]:
        raise ValueError("optimizer_states is for other weights than the model has")
    for stored_group, group in zip(stored["param_groups"], optimizer.param_groups, strict=True):
        _check_settings(stored_group, group)
        for number, weight in zip(stored_group["params"], group["params"], strict=True):
            _check_state(f"optimizer_states.0.state.{number}", stored["state"].get(number), weight, group)


def _check_settings(stored: dict[str, Any], new: dict[str, Any]) -> None:
    for name, value in new.items():
        is_flag = value is None or isinstance(value, bool)  # Each version of torch has its own, and fills them in.
        if is_flag and stored.get(name) not in (None, True, False):
            raise ValueError(f"the optimizer's {name} should be true or false")
        if not is_flag and isinstance(value, Real) and not isinstance(stored.get(name), Real):
            raise ValueError(f"the optimizer's {name} should be a number")


def _check_state(key: str, state: dict[str, Any] | None, weight: Tensor, group: dict[str, Any]) -> None:
    if not state:  # No gradient has reached the weight.
        return
    if set(state) not in STATES or ("velocity" in state) != ("momentum" in group):
        raise ValueError(f"{key} holds {', '.join(state)}, which is not what the optimizer keeps")
    for name, value in state.items():
        _check_tensor(f"{key}.{name}", torch.as_tensor(value), torch.Size() if name == "step" else weight.shape)


def _check_tensor(key: str, tensor: Tensor, shape: torch.Size) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{key} has the shape {list(tensor.shape)}, where the model needs {list(shape)}")
    if tensor.sum().isnan():
        raise ValueError(f"{key} holds NaN")
