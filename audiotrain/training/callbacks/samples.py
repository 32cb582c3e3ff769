"""Audio from the model as it trains, as files and in TensorBoard."""

from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from audiotrain import audio
from audiotrain.config.values import NonNegativeInt, Positive, Seed
from audiotrain.corpus.clip import Clip
from audiotrain.nn.conditioners import Prompt
from audiotrain.report import pictures
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.callbacks.ema import evaluating
from audiotrain.training.datamodule import Example
from audiotrain.utils import console
from audiotrain.utils.errors import markdown


class Samples(StepCallback):
    """The same prompts and seed each time, so that what changes is the model. None starts from real audio."""

    def __init__(self, every_steps: NonNegativeInt, duration: Positive | None = None, seed: Seed = 0) -> None:
        self.every_steps = every_steps
        self.duration = duration
        self.seed = seed
        self._wrote_references = False

    def after_step(self, step: int) -> None:
        if not self.due(self.every_steps) or not self.solver.data.examples or self.trainer.should_stop:
            return
        with evaluating(self), console.log_errors(f"no samples at step {step}"):
            if self.trainer.is_global_zero:
                self._write_all(step)
        self.trainer.strategy.barrier()

    def _write_all(self, step: int) -> None:
        examples = self.solver.data.examples
        prompts = [example.prompt for example in examples]
        model = self.solver.model
        duration = self.duration or self.solver.data.batches.window / model.codec.frame_rate
        with self.trainer.precision_plugin.forward_context():
            generated = model.sample_previews(prompts, duration, self.seed)
        for number, example in enumerate(examples):
            self._write_one(step, number, example, generated[number])
        self._wrote_references = True

    def _write_one(self, step: int, number: int, example: Example, tokens: Tensor) -> None:
        model = self.solver.model
        run = self.solver.run
        sounds = {}
        if example.clip:
            sounds["real"] = self._real_audio(example.clip)
        sounds["generated"] = model.to_audio(tokens)
        written = example.prompt
        if example.clip:  # A voice's own prompt may be in phonemes.
            written = replace(written, text=model.text_to_type(written, example.clip))
        run.samples.write(step, number, _in_words(written), sounds["generated"], model.sample_rate)
        if example.clip and not self._wrote_references:  # The codec is frozen, so once is enough.
            round_trip = model.to_audio(model.to_tokens(sounds["real"]))
            run.samples.write_reference(step, number, sounds["real"], round_trip, model.sample_rate)
        if isinstance(self.trainer.logger, TensorBoardLogger):
            mono = {name: audio.mixed_down(sound) for name, sound in sounds.items()}  # It takes nothing else.
            self._show(self.trainer.logger.experiment, step, number, example.prompt, tokens, mono)

    def _real_audio(self, clip: Clip) -> np.ndarray:
        """At most as much as the model makes in one piece."""
        model = self.solver.model
        samples = min(round(clip.duration * model.sample_rate), model.longest_generation * model.codec.hop)
        return clip.read(model.sample_rate, samples=samples, channels=model.channels)

    def _show(
        self, board: Any, step: int, number: int, prompt: Prompt, tokens: Tensor, sounds: dict[str, np.ndarray]
    ) -> None:
        model = self.solver.model
        for name, sound in sounds.items():
            board.add_audio(f"{name}/{number}", audio.within_full_scale(sound), step, model.sample_rate)
        board.add_text(f"prompt/{number}", markdown(_in_words(prompt)), step)
        images = {
            f"spectrogram_{'_and_'.join(sounds)}": pictures.spectrograms(list(sounds.values()), model.sample_rate)
        }
        attention = model.attention_map(prompt, tokens)
        if attention is not None:
            images["attention"] = pictures.attention(attention)
        for name, image in images.items():
            board.add_image(f"{name}/{number}", image, step, dataformats="HWC")


def _in_words(prompt: Prompt) -> str:
    parts = [f"{name}={value}" for name, value in prompt.labels.items()]
    if prompt.text:
        parts.insert(0, prompt.text)
    return "; ".join(parts) or "(no prompt)"
