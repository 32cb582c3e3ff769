"""Validation.

A callback and not Lightning's loop, which counts micro-batches, runs after checkpoints are saved and
needs equal batch counts on all ranks.
"""

import torch

from audiotrain.data.batches import Batch
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.callbacks.ema import evaluating


class Validation(StepCallback):
    def __init__(self, every_steps: int) -> None:
        self.every_steps = every_steps
        self._batches: list[Batch] | None = None

    def after_step(self, step: int) -> None:
        solver = self.solver
        if solver.data.validation is None or not self.due(self.every_steps):
            return
        if self._batches is None:  # Tokens are small, so they stay on the device.
            self._batches = [solver.transfer_batch_to_device(b, solver.device, 0) for b in solver.data.validation()]
        with evaluating(self), self.trainer.precision_plugin.forward_context():
            losses = sum((solver.losses(batch) for batch in self._batches), torch.zeros(2, device=solver.device))
        solver.metrics["valid/ce"] = solver.sum_over_ranks(losses)[0]
