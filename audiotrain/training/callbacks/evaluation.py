"""What the `evaluate` command measures, at intervals during a run."""

from typing import Any

from audiotrain import console
from audiotrain.bundle.voice import Voice
from audiotrain.metrics import intelligibility, music, records
from audiotrain.metrics.embeddings import Scorer
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.callbacks.ema import EMA, evaluating


class Evaluation(StepCallback):
    """The judges are loaded each time, so that they hold no GPU memory while the model trains."""

    def __init__(self, every_steps: int, clips: int, scorer: str, asr: str) -> None:
        self.every_steps, self.clips, self.scorer, self.asr = every_steps, clips, scorer, asr

    def after_step(self, step: int) -> None:
        if not self.due(self.every_steps) or self.trainer.should_stop:
            return
        with evaluating(self), console.not_worth_a_run(f"no evaluation at step {step}"):
            if self.trainer.is_global_zero:
                averaged = any(isinstance(one, EMA) and one.use for one in self.trainer.callbacks)  # type: ignore[attr-defined]
                results = self._measure() | {
                    "split": "validation",
                    "step": step,
                    "weights": "ema" if averaged else "raw",
                }
                records.keep(self.solver.run.path, results)
                self.solver.record(step, {f"evaluate/{name}": value for name, value in records.flat(results).items()})
                console.say(f"Step {step:,}: " + "; ".join(f"{row[0]} {row[-1]}" for row in records.table(results)[1:]))
        self.trainer.strategy.barrier()

    def _measure(self) -> dict[str, Any]:
        model, held_out, source = self.solver.model, self.solver.data.held_out, self.solver.data.batches.source
        if not held_out:
            raise ValueError("there are no validation clips")
        if isinstance(model, Voice):
            listener = intelligibility.Listener(self.asr, model.speaking.language, model.device)
            return intelligibility.evaluate(model, held_out, listener, self.clips, seed=0)
        scorer = None if self.scorer == "none" else Scorer(self.scorer, model.device)
        return music.evaluate(model, held_out, source.clips, source.tokens, scorer, self.clips, seed=0)
