"""Whether a checkpoint's training state fits its model. Lightning would find out only at the first step, if at all."""

from numbers import Real
from typing import Any

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from audiotrain import migrate
from audiotrain.config.settings import Settings
from audiotrain.training.optimizers import Weights, changed_arguments, expected_state, is_standard, make_optimizer
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.schemas import Schema


class _Group(Schema):
    params: list[int]
    built_with: dict[str, Any] = Field(default_factory=dict)


class _Optimizer(Schema):
    state: dict[Any, Any]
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


def check_training_state(checkpoint: dict[str, Any], weights: Weights, settings: Settings) -> None:
    """Raise a ValueError that names what does not fit these trainable `weights` and the configured optimizer."""
    _TrainingState.check(checkpoint)
    for key in ("ema", "ema_at_last_update"):
        for name, average in checkpoint.get(key, {}).items():
            if name in weights:
                _check_tensor(f"{key}.{name}", average, weights[name].shape)
    check_optimizer_state(checkpoint["optimizer_states"][0], weights, settings)


def check_optimizer_state(stored: dict[str, Any], weights: Weights, settings: Settings) -> None:
    """The state of a user's own class may be anything, so only the weights that it belongs to are checked."""
    stored = migrate.upgrade_optimizer_state(stored)
    optimizer = make_optimizer(settings, weights)
    groups = optimizer.state_dict()["param_groups"]
    if [group["params"] for group in stored["param_groups"]] != [group["params"] for group in groups]:
        raise ValueError("optimizer_states is for other weights than the model has")
    expected = expected_state(settings, weights) if is_standard(optimizer) else None
    if expected is None:
        return
    for stored_group, group in zip(stored["param_groups"], groups, strict=True):
        _check_settings(stored_group, group)
        changed = changed_arguments(stored_group, group).keys() - {"lr", "fused"}
        for number, name, shape in zip(
            group["params"], group["param_names"], stored_group["param_shapes"], strict=True
        ):
            state = stored["state"].get(number, {})
            if state == {}:  # No gradient has reached the weight.
                continue
            missing = expected[name].keys() - state.keys()
            if missing and changed:
                raise UserError(
                    f"With the new {listing(f'optim.{key}' for key in sorted(changed))}, the optimizer needs "
                    f"{listing(sorted(missing))}, which this run has not kept. Put that back, or set another run_dir."
                )
            if missing or shape != list(weights[name].shape):
                raise ValueError(f"optimizer_states.0.state.{number} is not what the optimizer keeps for {name}")
            for key, value in state.items():
                _check_tensor(
                    f"optimizer_states.0.state.{number}.{key}", torch.as_tensor(value), expected[name].get(key)
                )


def _check_settings(stored: dict[str, Any], new: dict[str, Any]) -> None:
    for name, value in new.items():
        is_flag = value is None or isinstance(value, bool)  # Each version of torch has its own, and fills them in.
        if is_flag and stored.get(name) not in (None, True, False):
            raise ValueError(f"the optimizer's {name} should be true or false")
        if not is_flag and isinstance(value, Real) and not isinstance(stored.get(name), Real):
            raise ValueError(f"the optimizer's {name} should be a number")


def _check_tensor(key: str, tensor: Tensor, shape: torch.Size | None) -> None:
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{key} has the shape {list(tensor.shape)}, where the model needs {list(shape)}")
    if tensor.sum().isnan():
        raise ValueError(f"{key} holds NaN")
