"""Building the configured optimizer: AdamW, Muon, D-Adaptation, or any torch optimizer that `optim._target_` names."""

import contextlib
import functools
import inspect
import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from dadaptation import DAdaptAdam
from torch import Tensor, nn
from torch.optim import Optimizer

from audiotrain import migrate
from audiotrain.config import targets
from audiotrain.config.keys import TARGET, ConfigData
from audiotrain.config.settings import Config
from audiotrain.training.sharding import full_tensor, shard_like
from audiotrain.utils.errors import UserError, first_line

BUILT_IN = {"adamw": "torch.optim.AdamW", "muon": f"{__name__}.Muon", "dadam": f"{__name__}.dadapt_adam"}
TRIAL_SIZE = 32  # The largest dimension of a stand-in weight in `expected_state`.
ASSUMED_MOMENTS = 2  # For an optimizer whose state is not known.

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients.
NEWTON_SCHULZ_STEPS = 5
MATRICES_AT_ONCE = 8  # They are batched for speed, but only a few at a time for memory.
ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that one learning rate serves both.

Weights = Mapping[str, nn.Parameter]


def make_optimizer(config: Config, weights: Weights, fused: bool = False, **arguments: Any) -> Optimizer:
    """The configured optimizer for these trainable weights, by name. `arguments` replace the config's, as in `lr=`.

    The class is given two parameter groups, each with `param_names`: the matrices, and the biases and gains, which get
    no weight decay. `fused` allows a fused kernel, which Adam and its subclasses then use.
    When the optimizer loads a checkpoint, arguments that the config has changed since keep their new values.
    """
    node = _node(config) | arguments
    target = targets.resolve("optim", node[TARGET])
    is_adam = isinstance(target, type) and issubclass(target, torch.optim.Adam)
    if "fused" in node or (is_adam and "fused" in inspect.signature(target).parameters and "foreach" not in node):
        node["fused"] = fused and node.get("fused", True)
    if isinstance(node.get("betas"), list):  # torch wants a tuple of floats.
        node["betas"] = tuple(float(beta) if isinstance(beta, int) else beta for beta in node["betas"])

    matrices = _group({name: weight for name, weight in weights.items() if weight.ndim > 1})
    vectors = _group({name: weight for name, weight in weights.items() if weight.ndim <= 1}) | {"weight_decay": 0.0}
    try:
        optimizer = targets.build("optim", node, [group for group in (matrices, vectors) if group["params"]])
        optimizer.register_step_pre_hook(_run_closure_first)
    except AttributeError as error:
        raise UserError(
            f"optim._target_={node[TARGET]} cannot be used: {first_line(error)}. It must take a list of parameter "
            "groups, and be a torch.optim.Optimizer that passes them to that class's constructor."
        ) from error
    for group in optimizer.param_groups:
        group["built_with"] = {name: value for name, value in group.items() if _is_setting(name, value)}
        group["param_shapes"] = [list(weight.shape) for weight in group["params"]]
    optimizer.register_load_state_dict_pre_hook(_adapt_stored_state)
    return optimizer


def _node(config: Config) -> ConfigData:
    optim = config.optim
    if optim.optimizer:
        return {TARGET: BUILT_IN[optim.optimizer], "lr": optim.lr, **optim.adam.as_dict()}
    return optim.node() | {"lr": optim.lr}


def _group(weights: Weights) -> dict[str, Any]:
    return {"params": list(weights.values()), "param_names": list(weights)}


def _is_setting(name: str, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return name != "param_names" and all(_is_setting(name, item) for item in value)
    return isinstance(value, int | float | str | None)


def _run_closure_first(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Lightning passes the forward and backward pass as a closure, which not every optimizer accepts or calls."""
    closure = kwargs.pop("closure", None)
    if closure:
        closure()
    return args, kwargs


# Resuming


def _adapt_stored_state(optimizer: Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
    """This runs before loading and not after, because `fused` decides which device the step counts go to."""
    stored = migrate.upgrade_optimizer_state(stored)
    groups = []
    state = dict(stored["state"])
    for stored_group, group in zip(stored["param_groups"], optimizer.param_groups, strict=True):
        descriptions = {name: group[name] for name in ("built_with", "param_shapes", "param_names") if name in group}
        groups.append(group | stored_group | changed_arguments(stored_group, group) | descriptions)
        weights = zip(stored_group["params"], stored_group["param_shapes"], group["params"], strict=True)
        for number, old_shape, weight in weights:
            if state.get(number) and old_shape != list(weight.shape):
                state[number] = _for_grown_table(state[number], old_shape, weight)
    return stored | {"param_groups": groups, "state": state}


def changed_arguments(stored_group: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
    """The group's settings that the config has changed. Any other difference is state, such as D-Adaptation's `d`."""
    then = stored_group["built_with"]
    return {name: value for name, value in group["built_with"].items() if then.get(name, value) != value}


def _for_grown_table(state: dict[str, Any], old_shape: list[int], weight: Tensor) -> dict[str, Any]:
    """Every row of an embedding table that has grown for new data takes the mean of the old rows' state."""
    grown = dict(state)
    for name, value in state.items():
        if isinstance(value, Tensor) and value.ndim:
            if list(value.shape) != old_shape:  # Factored state, such as Adafactor's, starts again.
                return {}
            grown[name] = (value.sum(0) / max(len(value), 1)).expand(weight.shape).clone()
    return grown


# Trying an optimizer before training


def check_optimizer_arguments(config: Config) -> None:
    """Check the optimizer's class and the names of its arguments, which needs no model."""
    node = _node(config)
    path = node.pop(TARGET)
    target = targets.resolve("optim", path)
    if isinstance(target, type) and not issubclass(target, Optimizer):
        raise UserError(f"optim._target_={path} cannot work: it must be a subclass of torch.optim.Optimizer.")
    targets.check_arguments("optim", path, functools.partial(target, []), node)
    if isinstance(target, type) and issubclass(target, torch.optim.LBFGS):
        raise _needs_closure(path)


def _needs_closure(path: str) -> UserError:
    return UserError(
        f"optim._target_={path} needs a closure, to compute the loss again during its step. Training computes one "
        "gradient for each update, over several micro-batches. Choose another optimizer, or step it in your own Solver."
    )


def trial_optimizer(config: Config, weights: Weights) -> Optimizer:
    """The configured optimizer for small stand-ins of these weights on the CPU, each with a gradient."""
    stand_ins = {}
    for name, weight in weights.items():
        shape = [min(size, TRIAL_SIZE) for size in weight.shape]
        stand_ins[name] = nn.Parameter(torch.ones(shape, device="cpu"))
        stand_ins[name].grad = torch.ones(shape, device="cpu")
    return make_optimizer(config, stand_ins)


def expected_state(config: Config, weights: Weights) -> dict[str, dict[str, torch.Size | None]] | None:
    """For each weight's name, the state that the optimizer keeps for it, as found by a trial step on stand-ins.

    Each entry has its shape, or None if that is neither the weight's nor a scalar's. The result is None if the trial
    fails for a class that may well work on the real weights. An optimizer that cannot work raises a UserError.
    """
    path = _node(config)[TARGET]
    with torch.random.fork_rng(devices=[]):
        optimizer = trial_optimizer(config, weights)
        try:
            optimizer.step()
        except Exception as error:  # It may need a GPU, or weights of the real size.
            if "closure" in str(error).lower():
                raise _needs_closure(path) from error
            if is_standard(optimizer):
                raise UserError(f"optim._target_={path} cannot train this model: {first_line(error)}.") from error
            return None

    names: dict[Tensor, str] = {}
    for group in optimizer.param_groups:
        names.update(zip(group["params"], group.get("param_names", ()), strict=False))
    if len(names) < len(weights):  # The class has regrouped the weights without their names.
        return None
    return {
        name: {key: _shape(value, stand_in, weights[name]) for key, value in optimizer.state[stand_in].items()}
        for stand_in, name in names.items()
    }


def _shape(value: Any, stand_in: Tensor, weight: Tensor) -> torch.Size | None:
    if not isinstance(value, Tensor | int | float):
        return None
    shape = torch.as_tensor(value).shape
    if shape == stand_in.shape:
        return weight.shape
    return None if shape else shape


def is_standard(optimizer: Optimizer) -> bool:
    """Whether the class is torch's or built in. Such an optimizer keeps the same entries for a weight at every step."""
    return type(optimizer) in (Muon, DAdaptAdam) or type(optimizer).__module__.startswith("torch.optim.")


def state_bytes(config: Config, weights: Weights) -> int:
    """The size of the optimizer's state. Entries that are smaller than their weight are not counted."""
    expected = expected_state(config, weights)
    if expected is None:
        return ASSUMED_MOMENTS * sum(weight.nbytes for weight in weights.values())
    return sum(weight.nbytes * list(expected[name].values()).count(weight.shape) for name, weight in weights.items())


def check_optimizer(config: Config, weights: Weights) -> None:
    """Refuse an `optim._target_` that cannot train these weights, be sharded if that is asked for, or be saved."""
    path = config.optim.target
    if not path:
        return
    expected = expected_state(config, weights)
    optimizer = trial_optimizer(config, weights)
    check_storable("optim", path, optimizer.state_dict())
    is_elementwise = expected is not None and all(None not in state.values() for state in expected.values())
    can_shard = getattr(optimizer, "supports_fsdp", is_standard(optimizer) and not isinstance(optimizer, DAdaptAdam))
    if config.fsdp.use and not (is_elementwise and can_shard):
        raise UserError(
            f"fsdp.use=true gives each device a shard of every weight, and {path} is not known to work on shards. "
            "Leave out fsdp.use. If a class of your own updates each element by itself, give it `supports_fsdp = True`."
        )


def check_storable(key: str, path: str, state: Any) -> None:
    """Checkpoints are loaded without running any code, so they can hold only tensors and plain values."""
    file = io.BytesIO()
    try:
        torch.save(state, file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UserError(
            f"{key}._target_={path} could not be resumed: its state_dict() holds more than tensors and plain values. "
            "Keep any other object out of it."
        ) from error


# The built-in optimizers


def dadapt_adam(params: Any, lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> Optimizer:
    with contextlib.redirect_stdout(io.StringIO()):  # It announces its options.
        return DAdaptAdam(params, lr, betas, eps, weight_decay, decouple=True)


class Muon(torch.optim.AdamW):
    """Muon for the matrices with ".blocks." in their names, and AdamW for the other weights, at one learning rate.

    `torch.optim.Muon` takes only matrices and forces bfloat16, which is very slow on most CPUs.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        fused: bool | None = None,
    ) -> None:
        """`params` are named parameters, or groups with `param_names`. `momentum` is Muon's and `betas` AdamW's."""
        super().__init__(params, lr, betas, eps, weight_decay, fused=fused)
        groups = []
        for group in self.param_groups:
            weights = dict(zip(group["param_names"], group["params"], strict=True))
            hidden = {name: weight for name, weight in weights.items() if weight.ndim == 2 and ".blocks." in name}
            others = {name: weight for name, weight in weights.items() if name not in hidden}
            groups += [group | _group(hidden) | {"momentum": momentum}, group | _group(others)]
        self.param_groups = [group for group in groups if group["params"]]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            if "momentum" in group:
                self._step_group(group)
        super().step()
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for weights in by_shape.values():
            for start in range(0, len(weights), MATRICES_AT_ONCE):
                self._step_matrices(weights[start : start + MATRICES_AT_ONCE], group)

    @torch.no_grad()
    def _step_matrices(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Update matrices of one shape."""
        directions = [full_tensor(self._nesterov(weight, group["momentum"])) for weight in weights]
        updates = orthogonalise(torch.stack(directions))
        step_size = group["lr"] * ADAMW_UPDATE_RMS * max(weights[0].shape) ** 0.5
        for weight, update in zip(weights, updates, strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(shard_like(update, weight), alpha=-step_size)
            weight.grad = None  # So that AdamW skips it.

    def _nesterov(self, weight: Tensor, momentum: float) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
            state["step"] = torch.zeros(())  # AdamW needs a step count to load the state.
        velocity = state["velocity"].lerp_(weight.grad, 1 - momentum)
        return weight.grad.lerp(velocity, momentum)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [N, rows, columns] near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # The Gram matrix of the short side is the cheaper.
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.to(matrices.dtype)
