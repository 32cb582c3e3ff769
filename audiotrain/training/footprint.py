"""What training takes of a device's memory and of the disk, worked out from a model's shapes."""

import json
from dataclasses import dataclass

import torch

from audiotrain.models.base import AudioLM
from audiotrain.models.description import to_config
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.lora import LoraLinear
from audiotrain.utils.cores import usable_memory

FLOAT32 = 4  # Bytes.
HALF = 2
LOGIT_COPIES = 3  # The logits, their log-softmax and its gradient.
USABLE_SHARE = {"cpu": 0.6, "gpu": 0.85}  # The rest is for the allocator's slack, and on a CPU for other programs.
CHECKPOINT_RECORDS = 70_000  # The config, the defaults and the tensors' names.
SAVING_MEMORY = (
    "Try transformer_lm.checkpointing=true, optim.ema.device=cpu, a shorter dataset.segment_duration or a smaller "
    "model. On several GPUs, try fsdp.use=true."
)


@dataclass(frozen=True)
class Footprint:
    """Every figure is in bytes."""

    model: AudioLM
    moments: int  # The optimizer's state.
    average: str | None  # Where the average of the weights is kept: "cpu", "device" or nowhere.
    dtype: str = "float32"  # Of the forward pass.
    shards: int = 1
    bfloat16_base: bool = False

    @property
    def trained(self) -> int:
        return sum(weight.nbytes for weight in self.model.trainable().values())

    @property
    def frozen(self) -> int:
        return sum(tensor.nbytes for tensor in self.model.state_dict().values()) - self.trained

    def checkpoint(self, between_averages: bool = False) -> int:
        """One that is saved between two updates of the average holds it twice."""
        averages = bool(self.average) * (1 + between_averages)
        base = 0 if self.model.adapter else self.frozen
        records = len(json.dumps(to_config(self.model))) + CHECKPOINT_RECORDS  # The description holds any tokenizer.
        return base + (1 + averages) * self.trained + self.moments + records

    @property
    def training_state(self) -> int:
        """What a device holds beside the weights: gradients, moments and the average."""
        average = self.trained if self.average == "device" else 0
        return (self.trained + self.moments + average) // self.shards

    def on_device(self, rows: int, frames: int) -> int:
        lora_base = sum(layer.weight.numel() for layer in self.model.modules() if isinstance(layer, LoraLinear))
        weights = self.trained // self.shards + self.frozen - self.bfloat16_base * HALF * lora_base
        is_cast = self.dtype != "float32" and self.shards == 1 and not self.bfloat16_base
        casts = is_cast * HALF * sum(weight.numel() for weight in self.model.lm.parameters())
        return weights + casts + self.training_state + rows * self.row(frames)

    def row(self, frames: int) -> int:
        """What one segment keeps for the backward pass."""
        return activation_bytes(self.model.lm, frames, FLOAT32 if self.dtype == "float32" else HALF)

    def rows_within(self, device: torch.device, frames: int, ranks_on_node: int = 1) -> int:
        """The most segments that a device should hold at once. It depends on nothing that changes between starts."""
        if device.type == "cpu":
            usable = USABLE_SHARE["cpu"] * memory_of(device) / ranks_on_node
        else:
            usable = USABLE_SHARE["gpu"] * memory_of(device)
        return max(int((usable - self.on_device(0, frames)) // self.row(frames)), 1)


def activation_bytes(lm: LanguageModel, frames: int, value_bytes: int) -> int:
    """For one row. The residual stream is float32, and the layers between work in values of `value_bytes`."""
    config = lm.config
    residual = FLOAT32 + value_bytes * bool(config.dropout)
    # Each layer keeps its normed input. Attention keeps its queries, keys, values and result.
    self_attention = residual + (5 + 2 * config.rotary) * value_bytes
    cross_attention = lm.conditioned * (residual + 3 * value_bytes)
    feed_forward = residual + (1 + 2 * config.hidden_scale) * value_bytes
    block = config.dim * (self_attention + cross_attention + feed_forward)

    blocks = config.num_layers * block
    if lm.transformer.checkpointing:
        blocks = config.num_layers * config.dim * FLOAT32 + block
    logits = LOGIT_COPIES * FLOAT32 * lm.codebooks * lm.head_size
    return (frames + lm.delay_pattern.max_delay) * (blocks + logits)


def memory_of(device: torch.device) -> int:
    """All of a GPU's, or the machine's as far as this process may use it."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return usable_memory()
