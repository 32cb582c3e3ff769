"""Audio from the model as it trains, as files and in TensorBoard."""

from lightning.pytorch.loggers import TensorBoardLogger

from audiotrain import audio, console
from audiotrain.errors import first_line
from audiotrain.files import write_text
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.callbacks.ema import evaluating


class Samples(StepCallback):
    """The same prompts and seed each time, so that what changes is the model. No real audio is used."""

    def __init__(self, every_steps: int, duration: float | None = None, seed: int = 0) -> None:
        self.every_steps, self.duration, self.seed = every_steps, duration, seed

    def after_step(self, step: int) -> None:
        if not self.due(self.every_steps) or not self.solver.data.prompts or self.trainer.should_stop:
            return
        with evaluating(self):
            try:
                if self.trainer.is_global_zero:
                    self._write(step)
            except Exception as error:  # Samples are not worth a run.
                console.note(f"no samples at step {step}, and training goes on: {first_line(error)}.")
        self.trainer.strategy.barrier()

    def _write(self, step: int) -> None:
        model, prompts = self.solver.model, self.solver.data.prompts
        with self.trainer.precision_plugin.forward_context():
            tokens = model.sample(prompts, model.frames(self.duration), model.sampling, self.seed)
        folder = self.solver.run.samples / f"step_{step:06d}"
        for number, (prompt, samples) in enumerate(zip(prompts, model.to_audio(tokens), strict=True)):
            labels = [f"{name}={value}" for name, value in prompt.labels.items()]
            words = "; ".join(filter(None, [prompt.text, *labels])) or "(no prompt)"
            audio.write(folder / f"{number:04d}.wav", samples, model.sample_rate)
            write_text(folder / f"{number:04d}.txt", words + "\n")
            if isinstance(self.trainer.logger, TensorBoardLogger):
                board = self.trainer.logger.experiment
                board.add_audio(f"generated/{number}", audio.within_full_scale(samples), step, model.sample_rate)
                board.add_text(f"prompt/{number}", words, step)
