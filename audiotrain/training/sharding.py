"""FSDP2 through Lightning, with checkpoints exactly like those of one device, so that a run can move between them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from audiotrain.bundle.base import Bundle
from audiotrain.model.transformer import Block


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def spread_like(tensor: Tensor, model: Tensor) -> Tensor:
    """A whole tensor, which every rank has, sharded as `model` is."""
    if not isinstance(model, DTensor):
        return tensor
    return distribute_tensor(tensor.to(model.device), model.device_mesh, model.placements, src_data_rank=None)


def joined_like(part: Tensor, model: Tensor) -> Tensor:
    """The inverse of `local`."""
    if not isinstance(model, DTensor):
        return part
    layout = {"shape": model.shape, "stride": model.stride()}
    return DTensor.from_local(part.to(model.device), model.device_mesh, model.placements, **layout)  # type: ignore[arg-type]


def gathered(tree: Any) -> Any:
    """Whole tensors on the first rank's CPU, one at a time, so that no device holds them all."""

    def one(tensor: Tensor) -> Tensor | None:
        full = whole(tensor)
        return full.cpu() if torch.distributed.get_rank() == 0 else None

    return tree_map_only(DTensor, one, tree)


class ShardedStrategy(ModelParallelStrategy):
    def __init__(self) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False)

    def setup_environment(self) -> None:
        self._data_parallel_size = self.world_size
        super().setup_environment()

    def shard(self, model: Bundle) -> None:
        """The codec and a frozen text encoder stay whole on every device."""
        mesh, conditioner = self.device_mesh["data_parallel"], model.conditioner
        for part in (*model.lm.transformer.blocks, model.lm):
            fully_shard(part, mesh=mesh)
        register_fsdp_forward_method(model.lm, "losses")
        frozen = {weight for weight in conditioner.parameters() if not weight.requires_grad}
        if len(frozen) < len(list(conditioner.parameters())):
            fully_shard(conditioner, mesh=mesh, ignored_params=frozen)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return gathered(self.lightning_module.state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return gathered(optimizer.state_dict())

    # The model is built from the checkpoint before it is sharded, so only the optimizer has to be loaded here.
    load_checkpoint = Strategy.load_checkpoint

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (stored,) = self.optimizers, checkpoint["optimizer_states"]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        state = {
            at: {name: spread_like(value, weights[at]) if value.ndim else value for name, value in own.items()}
            for at, own in stored["state"].items()
        }
        optimizer.load_state_dict(stored | {"state": state})


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Every rank holds every weight, so that each can run the model alone and as often as it needs."""
    parts = [part for part in model.modules() if isinstance(part, FSDPModule)]
    blocks = [part for part in parts if isinstance(part, Block)]
    for part in parts:
        part.set_reshard_after_forward(False, recurse=False)
        part.unshard()
    try:
        yield
    finally:
        for part in parts:
            part.reshard()
            part.set_reshard_after_forward(part in blocks, recurse=False)
