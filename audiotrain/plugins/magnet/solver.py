"""The solver of `solver=magnet`."""

import zlib
from typing import Any

from torch import Tensor

from audiotrain import Solver, UserError


class MagnetSolver(Solver):
    """Draws the same masks however a step is split, and scales the losses to a mean over the masked tokens."""

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        lm = self.model.lm
        if not hasattr(lm, "scored_share"):
            raise UserError("This solver trains only Magnet and its subclasses. Change model._target_ or solver=.")
        lm.step_seed = zlib.crc32(f"{self.config.seed} {self.global_step}".encode())
        # `total_loss` divides by all the step's tokens. No micro-batch knows how many the others have masked.
        sums = {name: total / lm.scored_share for name, total in self.compute_losses(batch).items()}
        return self.total_loss(sums, batch)
