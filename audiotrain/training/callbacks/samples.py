"""Callbacks that make audio with a language model or a codec as it trains. For any other model they do nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from audiotrain import audio
from audiotrain.checkpoints.history import flat_scores
from audiotrain.codec.base import Codec
from audiotrain.config.values import AtLeast2, NonNegativeInt, Positive, Seed, Text, TextList
from audiotrain.corpus.clip import Clip
from audiotrain.data.review import language_for
from audiotrain.metrics.base import metrics_for, table
from audiotrain.metrics.codecs import CodecTest
from audiotrain.metrics.evaluation import EvaluationData, Judges, evaluate_model
from audiotrain.models.base import AudioLM
from audiotrain.nn.conditioners import Prompt
from audiotrain.report import pictures
from audiotrain.training.callbacks.base import StepCallback, find_callback
from audiotrain.training.callbacks.optimization import EMA
from audiotrain.training.datamodule import Example
from audiotrain.training.sharding import ShardedStrategy
from audiotrain.utils import console, registry
from audiotrain.utils.devices import evaluating
from audiotrain.utils.errors import UserError, markdown


class _Generating(StepCallback):
    """Calls `generate` on rank 0 every so many steps. A failure in it is reported, and does not end the run."""

    every_steps: int
    makes: str  # For that report.

    def generate(self, model: AudioLM, step: int) -> None:
        raise NotImplementedError

    def round_trip(self, codec: Codec, step: int) -> None:
        """In place of `generate`, if the run trains a codec."""

    def after_step(self, step: int) -> None:
        model, codec = self.solver.language_model, self.solver.trained_codec
        if not (model or codec) or not self.due(self.every_steps) or self.trainer.should_stop:
            return
        with self._as_exported(), console.log_errors(f"no {self.makes} at step {step}"):
            if model and self.trainer.is_global_zero:
                with self._decoding_fast(model):
                    self.generate(model, step)
            elif codec and self.trainer.is_global_zero:
                self.round_trip(codec, step)
        self.trainer.strategy.barrier()

    @property
    def ema(self) -> EMA | None:
        ema = find_callback(self.trainer.callbacks, EMA)  # type: ignore[attr-defined]
        return ema if ema and ema.use else None

    @contextmanager
    def _as_exported(self) -> Iterator[None]:
        """Averaged weights if there are any, and no dropout or gradients."""
        averaged = self.ema.averaged() if self.ema else nullcontext()
        with evaluating(self.solver), averaged, torch.no_grad(), self.solver.running_alone():
            yield

    @contextmanager
    def _decoding_fast(self, model: AudioLM) -> Iterator[None]:
        was_fast = model.lm.fast
        model.lm.fast = not isinstance(self.trainer.strategy, ShardedStrategy)  # The fast path skips FSDP's hooks.
        try:
            yield
        finally:
            model.lm.fast = was_fast


class Samples(_Generating):
    """Writes audio to files and TensorBoard. The prompts and the seed stay the same, so only the model changes."""

    makes = "samples"

    def __init__(self, every_steps: NonNegativeInt, duration: Positive | None = None, seed: Seed = 0) -> None:
        self.every_steps = every_steps
        self.duration = duration
        self.seed = seed
        self._wrote_references = False
        self._first_checkpoint: int | None = None  # Its step.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_checkpoint = trainer.global_step or None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._first_checkpoint = self._first_checkpoint or trainer.global_step

    def due(self, every: int) -> bool:
        """Also at the run's first checkpoint, so that every checkpoint has real audio to be compared with."""
        return super().due(every) or (every > 0 and self.trainer.global_step == self._first_checkpoint)

    def generate(self, model: AudioLM, step: int) -> None:
        examples = self.solver.data.examples
        if not examples:
            return
        duration = self.duration or self.solver.data.batches.window / model.codec.frame_rate
        # A CPU's decoding step chooses its own precision.
        with nullcontext() if self.solver.device.type == "cpu" else self.trainer.precision_plugin.forward_context():
            generated = model.sample_previews([example.prompt for example in examples], duration, self.seed)
        for number, example in enumerate(examples):
            self._write(model, step, number, example, generated[number])
        self._wrote_references = True

    def round_trip(self, codec: Codec, step: int) -> None:
        samples, rate = self.solver.run.samples, codec.sample_rate
        for number, (prompt, clip) in enumerate(self.solver.data.examples):
            assert clip
            real = clip.read(rate)
            _, decoded = codec.round_trip(real)
            samples.write(step, number, prompt.text, decoded, rate)
            if not self._wrote_references:
                samples.write_reference(step, number, real, None, rate)
            if isinstance(self.trainer.logger, TensorBoardLogger):
                sounds = {"real": real, "round_trip": decoded}
                _add_to_tensorboard(self.trainer.logger.experiment, step, number, prompt, sounds, rate)
        self._wrote_references = True

    def _write(self, model: AudioLM, step: int, number: int, example: Example, tokens: Tensor) -> None:
        run = self.solver.run
        prompt, clip = example
        sounds = {}
        if clip:  # At most as much of it as the model generates in one piece.
            samples = min(round(clip.duration * model.sample_rate), model.longest_generation * model.codec.hop)
            sounds["real"] = clip.read(model.sample_rate, samples=samples, channels=model.channels)
        sounds["generated"] = model.to_audio(tokens)
        typed = replace(prompt, text=model.text_to_type(prompt, clip)) if clip else prompt  # Words, and not phonemes.
        run.samples.write(step, number, _describe(typed), sounds["generated"], model.sample_rate)
        if clip and not self._wrote_references:  # The codec is frozen, so once is enough.
            round_trip = model.to_audio(model.to_tokens(sounds["real"]))
            run.samples.write_reference(step, number, sounds["real"], round_trip, model.sample_rate)
        if isinstance(self.trainer.logger, TensorBoardLogger):
            board, attention = self.trainer.logger.experiment, model.attention_map(prompt, tokens)
            _add_to_tensorboard(board, step, number, prompt, sounds, model.sample_rate)
            if attention is not None:
                board.add_image(f"attention/{number}", pictures.attention(attention), step, dataformats="HWC")


def _add_to_tensorboard(
    board: Any, step: int, number: int, prompt: Prompt, sounds: dict[str, np.ndarray], rate: int
) -> None:
    mono = {name: audio.mixed_down(sound) for name, sound in sounds.items()}  # TensorBoard takes no stereo.
    for name, sound in mono.items():
        board.add_audio(f"{name}/{number}", audio.within_full_scale(sound), step, rate)
    board.add_text(f"prompt/{number}", markdown(_describe(prompt)), step)
    picture = pictures.spectrograms(list(mono.values()), rate)
    board.add_image(f"spectrogram_{'_and_'.join(mono)}/{number}", picture, step, dataformats="HWC")


def _describe(prompt: Prompt) -> str:
    labels = [f"{name}={value}" for name, value in prompt.labels.items()]
    return "; ".join([prompt.text, *labels] if prompt.text else labels) or "(no prompt)"


class Evaluation(_Generating):
    """Measures what the `evaluate` command does. Its models are loaded each time, to leave the GPU to training."""

    makes = "evaluation"

    def __init__(
        self, every_steps: NonNegativeInt, clips: AtLeast2, scorer: Text, asr: Text, metrics: TextList | None = None
    ) -> None:
        self.every_steps = every_steps
        self.clips = clips
        self.scorer = scorer
        self.asr = asr
        self.metrics = metrics

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = self.solver.language_model
        if model and self.every_steps:  # A metric that is not installed is refused now, and not hours later.
            metrics_for(model.makes, self.metrics)
        elif self.solver.trained_codec and self.every_steps:
            for kind in self.metrics or ():
                registry.lookup("metric", kind)

    def generate(self, model: AudioLM, step: int) -> None:
        source = self.solver.data.batches.source
        data = EvaluationData(self._held_out(), "validation", source.clips, source.tokens)
        self._record(evaluate_model(model, data, Judges(self.scorer, self.asr, self.metrics), self.clips, seed=0), step)

    def round_trip(self, codec: Codec, step: int) -> None:
        clips, judges = self._held_out(), Judges(asr=self.asr, metrics=self.metrics)
        language = language_for(self.solver.config, clips)
        self._record(
            CodecTest(clips, "validation", judges, self.clips, language, self.solver.device).score(codec), step
        )

    def _held_out(self) -> Sequence[Clip]:
        if not self.solver.data.held_out:
            raise UserError("there are no validation clips")
        return self.solver.data.held_out

    def _record(self, results: dict[str, Any], step: int) -> None:
        results["step"] = step
        results["weights"] = "ema" if self.ema else "raw"

        self.solver.run.write_evaluation(results)
        self.solver.record(step, {f"evaluate/{name}": value for name, value in flat_scores(results).items()})
        console.info(f"Step {step:,}: {'; '.join(f'{row[0]} {row[-1]}' for row in table(results)[1:])}")
