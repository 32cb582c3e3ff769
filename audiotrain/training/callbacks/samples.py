"""Audio from the model as it trains, as files and in TensorBoard."""

from lightning.pytorch.loggers import TensorBoardLogger

from audiotrain import audio, console
from audiotrain.bundle.voice import Voice
from audiotrain.files import write_text
from audiotrain.report import pictures
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.callbacks.ema import evaluating


class Samples(StepCallback):
    """The same prompts and seed each time, so that what changes is the model. None starts from real audio."""

    def __init__(self, every_steps: int, duration: float | None = None, seed: int = 0) -> None:
        self.every_steps, self.duration, self.seed = every_steps, duration, seed

    def after_step(self, step: int) -> None:
        if not self.due(self.every_steps) or not self.solver.data.examples or self.trainer.should_stop:
            return
        with evaluating(self), console.not_worth_a_run(f"no samples at step {step}"):
            if self.trainer.is_global_zero:
                self._write(step)
        self.trainer.strategy.barrier()

    def _write(self, step: int) -> None:
        model, examples = self.solver.model, self.solver.data.examples
        with self.trainer.precision_plugin.forward_context():
            made = model.demonstrate([example.prompt for example in examples], self.duration, self.seed)
        folder, rate = self.solver.run.samples / f"step_{step:06d}", model.sample_rate
        for number, ((prompt, clip), tokens) in enumerate(zip(examples, made, strict=True)):
            samples = model.to_audio(tokens)
            labels = [f"{name}={value}" for name, value in prompt.labels.items()]
            words = "; ".join(filter(None, [prompt.text, *labels])) or "(no prompt)"
            audio.write(folder / f"{number:04d}.wav", samples, rate)
            write_text(folder / f"{number:04d}.txt", words + "\n")
            if not isinstance(self.trainer.logger, TensorBoardLogger):
                continue
            board, sounds = self.trainer.logger.experiment, {"generated": samples}
            if clip:
                length = min(round(clip.duration * rate), model.window * model.codec.hop)
                sounds = {"real": audio.read(clip.path, rate, clip.start, length)} | sounds
            for name, sound in sounds.items():
                board.add_audio(f"{name}/{number}", audio.within_full_scale(sound), step, rate)
            board.add_text(f"prompt/{number}", words, step)
            picture = pictures.spectrograms(list(sounds.values()), rate)
            board.add_image(f"spectrogram_{'_and_'.join(sounds)}/{number}", picture, step, dataformats="HWC")
            if isinstance(model, Voice):
                picture = pictures.attention(model.alignment(prompt, tokens))
                board.add_image(f"attention/{number}", picture, step, dataformats="HWC")
