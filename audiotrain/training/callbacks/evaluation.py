"""What the `evaluate` command measures, at intervals during a run."""

from lightning.pytorch import LightningModule, Trainer

from audiotrain.checkpoints.history import flat_scores
from audiotrain.config.values import AtLeast2, NonNegativeInt, Text, TextList
from audiotrain.metrics.base import metrics_for, table
from audiotrain.metrics.evaluation import EvaluationData, Judges, evaluate_model
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.callbacks.ema import average_of, evaluating
from audiotrain.utils import console
from audiotrain.utils.errors import UserError


class Evaluation(StepCallback):
    """The judges are loaded each time, so that they hold no GPU memory while the model trains."""

    def __init__(
        self, every_steps: NonNegativeInt, clips: AtLeast2, scorer: Text, asr: Text, metrics: TextList | None = None
    ) -> None:
        self.every_steps = every_steps
        self.clips = clips
        self.scorer = scorer
        self.asr = asr
        self.metrics = metrics

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.every_steps:  # A metric that is not installed is refused now, and not noted hours later.
            metrics_for(self.solver.model.makes, self.metrics)

    def after_step(self, step: int) -> None:
        if not self.due(self.every_steps) or self.trainer.should_stop:
            return
        with evaluating(self), console.log_errors(f"no evaluation at step {step}"):
            if self.trainer.is_global_zero:
                self._evaluate(step)
        self.trainer.strategy.barrier()

    def _evaluate(self, step: int) -> None:
        held_out = self.solver.data.held_out
        if not held_out:
            raise UserError("there are no validation clips")
        source = self.solver.data.batches.source
        data = EvaluationData(held_out, "validation", source.clips, source.tokens)
        judges = Judges(self.scorer, self.asr, self.metrics)
        results = evaluate_model(self.solver.model, data, judges, self.clips, seed=0)
        results["step"] = step
        results["weights"] = "ema" if average_of(self.trainer) else "raw"

        self.solver.run.write_evaluation(results)
        self.solver.record(step, {f"evaluate/{name}": value for name, value in flat_scores(results).items()})
        measures = [f"{row[0]} {row[-1]}" for row in table(results)[1:]]
        console.info(f"Step {step:,}: {'; '.join(measures)}")
