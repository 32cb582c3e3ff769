"""Holding a stored model to its own weights: what is built must fit them, and they must be numbers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

FACTORIES = (torch.arange, torch.empty, torch.full, torch.hann_window, torch.linspace, torch.ones, torch.zeros)
# A module also makes tensors that it does not store, such as tables of positions.
TIMES_THE_STORED = 4
SPARE_TENSORS = 1000
SPARE_NUMBERS = 2**26


class WithinWeights(TorchFunctionMode):
    """Stops the building of a model that is far larger than its weights, before it takes minutes and gigabytes."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.tensors_left = SPARE_TENSORS + TIMES_THE_STORED * len(weights)
        self.numbers_left = SPARE_NUMBERS + TIMES_THE_STORED * sum(tensor.numel() for tensor in weights.values())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]  # There is nothing to draw, and torch would import its compiler to draw it.
        if func in FACTORIES:
            self.tensors_left -= 1
            self.numbers_left -= _numbers_made(func, args, kwargs)
        if self.tensors_left < 0:
            raise ValueError("it describes far more layers than its weights have: see num_layers")
        if self.numbers_left < 0:
            raise ValueError("it describes a far larger model than its weights hold: see its widths and sizes")
        return func(*args, **kwargs)


def _numbers_made(factory: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    if factory in (torch.arange, torch.hann_window, torch.linspace):
        # On the meta device these would import half of torch. No argument is far from their length.
        return int(max((abs(value) for value in args if isinstance(value, int)), default=0))
    return factory(*args, **kwargs | {"device": "meta"}).numel()


def fitted_to(module: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of the weights in the module's own precision, so that it outlives a mapped file."""
    own = module.state_dict()
    copies = {}
    for name, tensor in weights.items():
        wanted = own.get(name, tensor)
        if tensor.is_floating_point() != wanted.is_floating_point():
            raise ValueError(f"{name} holds {tensor.dtype}, where the model has {wanted.dtype}")
        copies[name] = tensor.to(wanted.dtype, copy=True)
    return copies


def check_finite(module: nn.Module) -> None:
    """A buffer may hold infinity, as a mask does."""
    parameters = dict(module.named_parameters())
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        extremes = torch.stack(tensor.aminmax())  # NaN shows in both, and no copy is made.
        if extremes.isnan().any() or (name in parameters and extremes.isinf().any()):
            raise ValueError(f"{name} holds NaN or infinity")
