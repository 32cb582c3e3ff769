"""DDP, set up through the public arguments of whichever torch is installed."""

import inspect
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from torch.nn.parallel import DistributedDataParallel


def lacks_nccl(device: torch.device) -> bool:
    """As on Windows. Lightning would choose it for any GPU."""
    return device.type == "cuda" and not torch.distributed.is_nccl_available()


def tuned_strategy(name: Any, device: torch.device) -> Any:
    """The strategy that `trainer.strategy` names. Any but DDP is left as it is."""
    registered = StrategyRegistry[name] if isinstance(name, str) and name in StrategyRegistry else {}
    if registered.get("strategy") is not DDPStrategy:
        return name
    options = registered["init_params"] | {_buffer_option(): False, "gradient_as_bucket_view": True}
    return DDPStrategy(process_group_backend="gloo" if lacks_nccl(device) else None, **options)


def _buffer_option() -> str:
    """Our buffers never change, and sending them before each pass would stall ranks that validate alone."""
    has_successor = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
    return "forward_sync_buffers" if has_successor else "broadcast_buffers"  # torch 2.11 has only the latter.
