"""Fitting a checkpoint's weights, averages and optimizer state to the solver that resumes from it."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from audiotrain import migrate
from audiotrain.checkpoints import history
from audiotrain.checkpoints.folder import Resume, RunFolder
from audiotrain.checkpoints.reading import read_checkpoint
from audiotrain.config.settings import Config
from audiotrain.models.description import check_finite, opening
from audiotrain.training.optimizers import Weights, changed_arguments, expected_state, is_standard, make_optimizer
from audiotrain.training.run_data import NEW_RUN
from audiotrain.utils.errors import UserError, first_line, listing
from audiotrain.utils.rebuildable import load_weights
from audiotrain.utils.registry import display_name
from audiotrain.utils.schemas import Schema

if TYPE_CHECKING:
    from audiotrain.training.solver import Solver

TRAINED_STATE = ("state_dict", "ema", "ema_at_last_update", "optimizer_states")  # The parts of a checkpoint that learn.


# What Lightning reads from a checkpoint to resume. It would fail late and obscurely if any of this were damaged.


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
    optimizer_states: list[_Optimizer] = Field(min_length=1)
    lr_schedulers: list[dict[str, Any]]
    ema_at_last_update: dict[str, Tensor] = Field(default_factory=dict)


def weights_under(prefix: str, checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """The part of a checkpoint's state dict whose names start with `prefix`, without the prefix."""
    state = checkpoint["state_dict"]
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def best_earlier_state(run: RunFolder, step: int) -> tuple[int | None, dict[str, Any]]:
    """The run's best saved step before `step`, and its `TRAINED_STATE`. Nothing if `step` itself is the best."""
    best = history.best_step(history.validation_losses(history.up_to(run.records(), step)), run.steps())
    if best is None or best == step:
        return None, {}
    stored = read_checkpoint(run.checkpoint(best))
    return best, {part: stored.get(part, {}) for part in TRAINED_STATE}


def load_and_check(solver: Solver, resume: Resume) -> None:
    """Give a solver the checkpoint's weights, and check the rest, which Lightning would do late or not at all."""
    checkpoint = resume.checkpoint
    built_by = checkpoint["audiotrain"].get("built_by")
    stored = checkpoint["state_dict"]
    try:
        if bool(built_by) == bool(solver.language_model):
            raise RuntimeError("it builds another kind of model")
        if not solver.language_model:
            load_weights(solver, stored)
        else:  # The model was built from the checkpoint, and only the solver's other modules remain.
            own = {name: tensor for name, tensor in solver.state_dict().items() if name.startswith("model.")}
            others = {name: tensor for name, tensor in stored.items() if not name.startswith("model.")}
            if others or len(own) < len(solver.state_dict()):
                load_weights(solver, own | others)
    except RuntimeError as error:
        raise UserError(
            f"{resume.path} was trained by {built_by or display_name(type(solver))}, and its weights do not fit "
            f"that solver as it is now ({first_line(error).strip()}).",
            f"Put the solver.* keys and their code back to continue. {NEW_RUN}",
        ) from error

    with opening(resume.path):
        check_finite(solver)
        _TrainingState.check(checkpoint)
        weights = solver.trainable()
        for key in ("ema", "ema_at_last_update"):
            for name, average in checkpoint.get(key, {}).items():
                if name in weights:
                    _check_tensor(f"{key}.{name}", average, weights[name].shape)
        if not solver.overrides("configure_optimizers"):  # An override may need the Trainer.
            (stored_optimizer,) = checkpoint["optimizer_states"]
            check_optimizer_state(stored_optimizer, weights, solver.config)


def check_optimizer_state(stored: dict[str, Any], weights: Weights, config: Config) -> None:
    """Refuse damaged state. A user's own class may keep anything, so for that only the list of weights is checked."""
    stored = migrate.upgrade_optimizer_state(stored)
    optimizer = make_optimizer(config, weights)
    groups = optimizer.state_dict()["param_groups"]
    if [group["params"] for group in stored["param_groups"]] != [group["params"] for group in groups]:
        raise ValueError("optimizer_states is for other weights than the model has")
    expected = expected_state(config, weights) if is_standard(optimizer) else None
    if expected is None:
        return
    for stored_group, group in zip(stored["param_groups"], groups, strict=True):
        _check_settings(stored_group, group)
        changed = changed_arguments(stored_group, group).keys() - {"lr", "fused"}
        entries = zip(group["params"], group["param_names"], stored_group["param_shapes"], strict=True)
        for number, name, shape in entries:
            where = f"optimizer_states.0.state.{number}"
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
                raise ValueError(f"{where} is not what the optimizer keeps for {name}")
            for key, value in state.items():
                _check_tensor(f"{where}.{key}", torch.as_tensor(value), expected[name].get(key))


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


def keep_grown_tables(checkpoint: dict[str, Any], current: Mapping[str, Tensor]) -> None:
    """Embedding tables that have grown for new data keep their `current` values, and their average starts again."""
    stored = checkpoint.get("state_dict", {})
    for key, tensor in current.items():
        if key not in stored or stored[key].shape == tensor.shape:
            continue
        stored[key] = tensor
        name = key.removeprefix("model.")
        for averages in (checkpoint.get("ema", {}), checkpoint.get("ema_at_last_update", {})):
            if name in averages:
                averages[name] = tensor.clone()
