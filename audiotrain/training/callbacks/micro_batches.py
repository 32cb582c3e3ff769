"""`dataset.micro_batch_size=auto`: trying the size that was worked out, before the first step."""

import torch
from lightning.pytorch import LightningModule, Trainer

from audiotrain.data.batches import RankShare
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.footprint import SAVING_MEMORY, Footprint
from audiotrain.training.sharding import ShardedStrategy
from audiotrain.utils import console
from audiotrain.utils.devices import is_out_of_memory
from audiotrain.utils.errors import UserError

SPARE_SHARE = 0.15  # Of the activations, for slower variants, longer captions and the allocator's slack.


class MicroBatchTrial(StepCallback):
    """Halves the micro-batch until the longest segments fit. All ranks then take the smallest that any has found."""

    footprint: Footprint

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = self.solver.data.batches
        rows = batches.rows
        # Under FSDP a pass needs every rank, so one that ran out of memory would leave the others waiting.
        if not isinstance(trainer.strategy, ShardedStrategy):
            while rows and not self._fits(rows):
                rows //= 2
                torch.cuda.empty_cache()
        if trainer.world_size > 1:
            fewest = torch.tensor(rows, device=pl_module.device)
            torch.distributed.all_reduce(fewest, torch.distributed.ReduceOp.MIN)
            rows = int(fewest)
        if not rows:
            raise UserError(f"Out of memory with 1 segment at once. {SAVING_MEMORY}")

        batches.share = RankShare.fitting(batches.sampler.batch_size, rows, trainer.global_rank, trainer.world_size)
        trainer.accumulate_grad_batches = batches.share.micro_batches
        console.info(
            f"A device takes {console.count(batches.rows, 'segment')} at once (dataset.micro_batch_size=auto)."
        )

    def _fits(self, rows: int) -> bool:
        try:
            self._forward_and_backward(rows)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                return False
            raise
        return True

    def _forward_and_backward(self, rows: int) -> None:
        solver = self.solver
        batch = solver.transfer_batch_to_device(solver.data.batches.longest(rows), solver.device, 0)
        # It stands in for all that training will hold and does not yet. The pass below makes the gradients.
        to_come = self.footprint.training_state - self.footprint.trained
        spare = SPARE_SHARE * rows * self.footprint.row(batch.tokens.shape[2])
        is_accumulated = rows * self.trainer.world_size < solver.data.batches.sampler.batch_size
        earlier_gradients = self.footprint.trained if is_accumulated and self.trainer.world_size == 1 else 0
        ballast = torch.empty(int(to_come + spare + earlier_gradients), dtype=torch.uint8, device=solver.device)

        with solver.running_alone(), torch.enable_grad():
            with self.trainer.precision_plugin.forward_context():
                loss = torch.stack(list(solver.named_losses(batch).values())).sum()
            # This leaves the weights' own gradients alone, and so DDP too.
            torch.autograd.grad(loss, list(solver.model.trainable().values()), allow_unused=True)
        del ballast
