"""Callbacks that watch a job's speed and memory: timing, profiling, finding a micro-batch size, and the watchdog."""

import faulthandler
import itertools
import statistics
import sys
import time
from collections import defaultdict, deque
from functools import cache
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from audiotrain.config.values import Flag, NonNegativeInt, Positive
from audiotrain.data.batches import RankShare
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.footprint import SAVING_MEMORY, Footprint
from audiotrain.training.messages import print_section
from audiotrain.training.sharding import ShardedStrategy
from audiotrain.utils import console
from audiotrain.utils.devices import is_out_of_memory
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import atomic

# A run is data-bound if it waits for data for over this share of a step, in most of this many steps.
DATA_BOUND_SHARE = 0.2
DATA_BOUND_STEPS = 20
AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
PROFILER_WARMUP_STEPS = 3
PROFILED_STEPS = 3
SPARE_ACTIVATIONS = 0.15  # As a share: for slower augmented variants, longer captions and the allocator's slack.


@cache
def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of a large matrix product: the best of a few tries."""
    size = 4096 if device.type == "cuda" else 768
    repeats = 8 if device.type == "cuda" else 1
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    seconds: list[float] = []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(repeats):
            product = matrix @ matrix
        product[0, 0].item()  # Waits for the GPU.
        seconds.append((time.perf_counter() - began) / repeats)
        if sum(seconds) > 1 and len(seconds) > 1:
            break
    return 2 * size**3 / min(seconds)


class Stopwatch:
    """Times consecutive phases. On a GPU it uses CUDA events, and waits for them only when they are read."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[str | None, Any]] = []

    def begin(self, phase: str | None) -> None:
        """End the current phase and begin another. The phase None is not timed."""
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((phase, event))
        else:
            self._marks.append((phase, time.perf_counter()))

    def seconds(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for (phase, start), (_, end) in itertools.pairwise(self._marks):
            if phase is not None and self._on_gpu:
                end.synchronize()
                totals[phase] += start.elapsed_time(end) / 1000
            elif phase is not None:
                totals[phase] += end - start
        return totals


class Timing(StepCallback):
    """Logs where a step's time goes, and for a language model its FLOPs. It warns once if the run waits for data.

    A fine-tune on a CPU is told after two steps how long the others will take.
    `time/step` runs from asking for data to the end of the update, without validating, saving or sampling.
    """

    def __init__(self, every_steps: NonNegativeInt = 1) -> None:
        self.every_steps = every_steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = self.solver.language_model
        if model:
            self._peak = matmul_peak(pl_module.device, AUTOCAST_DTYPES.get(trainer.precision, torch.float32))
            weights = list(model.lm.parameters())
            trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
            # The backward pass is one product for the inputs, and one more for a weight that trains.
            self._passes = 2 + trainable / sum(weight.numel() for weight in weights)
        if not pl_module.automatic_optimization:  # Another forward pass may follow each optimizer's step.
            for optimizer in trainer.optimizers:
                optimizer.register_step_post_hook(lambda *_: self._stopwatch.begin("time/forward"))
        self._waiting_shares: deque[float] = deque(maxlen=DATA_BOUND_STEPS)
        self._warned = False
        self._first_warm_step = trainer.global_step + 2
        self._reset()
        self.solver.idle_since = time.perf_counter()

    def _reset(self) -> None:
        self._step_seconds = 0.0
        self._waiting_seconds = 0.0
        self._flops = 0.0
        self._stopwatch = Stopwatch(self.solver.device)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._waiting_seconds += time.perf_counter() - self.solver.idle_since
        self._stopwatch.begin("time/forward")
        self._audio_seconds = self.solver.data.step_seconds(batch)
        model = self.solver.language_model
        if model:
            rows, _, frames = batch.tokens.shape
            conditioned_rows, text_length = batch.conditions.text.shape if model.conditioner.active else (0, 0)
            self._flops += self._passes * model.lm.forward_flops(rows, frames, conditioned_rows, text_length)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._stopwatch.begin("time/backward")

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stopwatch.begin("time/optimizer")

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._stopwatch.begin(None)
        now = time.perf_counter()
        self._step_seconds += now - self.solver.idle_since
        self.solver.idle_since = now  # The solver's own hook sets it again, unless a subclass replaces that hook.
        super().on_train_batch_end(trainer, *args, **kwargs)

    def after_update(self, step: int) -> None:
        if self.due(self.every_steps):
            phases = self._stopwatch.seconds()
            seconds = max(self._step_seconds, sum(phases.values()))  # A GPU may still be at work when the CPU is done.
            timings = {"time/step": seconds, "time/data_wait": self._waiting_seconds, **phases}
            timings["audio_seconds_per_second"] = self._audio_seconds / seconds
            if self._flops:
                timings |= {"utilisation": self._flops / seconds / self._peak, "flops": self._flops}
            self.solver.log_metrics(timings)
        is_cpu_finetuning = self.solver.config.init_from and self.solver.device.type == "cpu"
        if is_cpu_finetuning and step == self._first_warm_step < self.last_step:
            self._say_time_left(self.last_step - step)
        self._warn_if_data_bound()
        self._reset()

    def _say_time_left(self, steps: int) -> None:
        left, each = map(console.format_duration, (steps * self._step_seconds, self._step_seconds))
        estimate = f"about {left} for {console.count(steps, 'more step')} of {each}, besides validation and samples"
        print_section("Time", [estimate])

    def _warn_if_data_bound(self) -> None:
        self._waiting_shares.append(self._waiting_seconds / self._step_seconds)
        if self._warned or len(self._waiting_shares) < DATA_BOUND_STEPS:
            return
        share = statistics.median_high(self._waiting_shares)  # Not the mean: the first step waits for workers to start.
        if share <= DATA_BOUND_SHARE:
            return
        data = self.solver.data
        if self.solver.token_codec is None:
            remedy = f"Raise dataset.num_workers from {data.workers}."
        elif data.batches.source.tokens is None:
            remedy = "Set cache.use=true, so that audio is read and encoded once and not in every step."
        else:
            remedy = f"Raise dataset.num_workers from {data.workers}, and keep cache.path on a local disk."
        console.warn(f"{share:.0%} of each step is spent waiting for data. {remedy}")
        self._warned = True


class Measuring(StepCallback):
    """How long the latest validation and save took, for `doctor`. It must run after `Checkpoints` and `Samples`."""

    def __init__(self) -> None:
        self.validating_seconds = 0.0
        self.saving_seconds = 0.0  # With any samples of the same step.
        self._validating_since = 0.0
        self._saving_since: float | None = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validating_since = time.perf_counter()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.validating_seconds = time.perf_counter() - self._validating_since

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saving_since = time.perf_counter()

    def after_step(self, step: int) -> None:
        if self._saving_since is not None:
            self.saving_seconds = time.perf_counter() - self._saving_since
            self._saving_since = None


class Profiling(StepCallback):
    """Writes a torch profiler trace of a few steps into the run folder."""

    def __init__(self, use: Flag = False) -> None:
        self.use = use
        self._profiler: torch.profiler.profile | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps_left = self.last_step - trainer.global_step
        self._starts_after = trainer.global_step + max(0, min(PROFILER_WARMUP_STEPS, steps_left - PROFILED_STEPS))
        self.after_step(trainer.global_step)

    def after_step(self, step: int) -> None:
        if self.use and step == self._starts_after and self.trainer.is_global_zero:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()
        elif step == self._starts_after + PROFILED_STEPS:
            self._stop(write=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop(write=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop(write=False)

    def _stop(self, write: bool) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        profiler.stop()
        if write:
            with atomic(self.solver.run.trace) as partial:
                profiler.export_chrome_trace(str(partial))
            console.info(f"Wrote the profiler's trace to {self.solver.run.trace}. Open it in Perfetto.")


class MicroBatchTrial(StepCallback):
    """For `dataset.micro_batch_size=auto`: before the first step, halves the estimated size until a pass fits.

    All ranks then take the smallest size that any rank has found.
    """

    def __init__(self, footprint: Footprint) -> None:
        self.footprint = footprint

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = self.solver.data.batches
        rows = batches.rows
        # Under FSDP a pass needs every rank, so a rank that ran out of memory would leave the others waiting.
        if not isinstance(trainer.strategy, ShardedStrategy):
            buffers = [(buffer, buffer.clone()) for buffer in self.solver.training_buffers()]
            while rows and not self._fits(rows):
                rows //= 2
                torch.cuda.empty_cache()
            for buffer, before in buffers:  # A resumed run would otherwise differ from an uninterrupted run.
                buffer.copy_(before)
        if trainer.world_size > 1:
            fewest = torch.tensor(rows, device=pl_module.device)
            torch.distributed.all_reduce(fewest, torch.distributed.ReduceOp.MIN)
            rows = int(fewest)
        if not rows:
            raise UserError(f"Out of memory with 1 segment at once. {SAVING_MEMORY}")

        batches.share = RankShare.fitting(batches.sampler.batch_size, rows, trainer.global_rank, trainer.world_size)
        trainer.accumulate_grad_batches = batches.share.micro_batches
        console.info(
            f"Each device takes {console.count(batches.rows, 'segment')} at once (dataset.micro_batch_size=auto)."
        )

    def _fits(self, rows: int) -> bool:
        solver = self.solver
        is_accumulated = self.trainer.world_size == 1 and rows < solver.data.batches.sampler.batch_size
        try:
            batch = solver.transfer_batch_to_device(solver.data.batches.longest(rows), solver.device, 0)
            # The ballast stands in for what training has yet to allocate. The pass makes one set of gradients itself.
            to_come = self.footprint.training_state - (0 if is_accumulated else self.footprint.trained)
            spare = SPARE_ACTIVATIONS * rows * self.footprint.row(batch.tokens.shape[2])
            ballast = torch.empty(int(to_come + spare), dtype=torch.uint8, device=solver.device)
            with solver.running_alone(), torch.enable_grad():
                with self.trainer.precision_plugin.forward_context():
                    loss = torch.stack(list(solver.compute_losses(batch).values())).sum()
                # Unlike `backward`, this leaves the weights' own gradients alone, and so does not involve DDP.
                torch.autograd.grad(loss, list(solver.trainable().values()), allow_unused=True)
            del ballast
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                return False
            raise
        return True


class Watchdog(Callback):
    """A rank that starts no batch for `timeout` seconds prints its stacks and exits, which ends the other ranks."""

    def __init__(self, use: Flag = False, timeout: Positive = 600) -> None:
        self.use = use
        self.timeout = timeout
        self._armed = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.use and trainer.world_size > 1 and sys.__stderr__:
            # Its timer is a C thread, so it fires even while Python is stuck inside a collective.
            faulthandler.dump_traceback_later(self.timeout, exit=True, file=sys.__stderr__)
            self._armed = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.on_train_start(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._armed:  # The process has only one such timer, which may be the caller's.
            faulthandler.cancel_dump_traceback_later()
            self._armed = False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
