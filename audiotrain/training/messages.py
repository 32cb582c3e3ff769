"""What training prints before it starts and after it ends."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from signal import Signals
from typing import TYPE_CHECKING

import numpy as np

from audiotrain import audio
from audiotrain.audio.beats import USUAL_BPM
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.codec.base import Codec
from audiotrain.config.settings import Config
from audiotrain.corpus import summary
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, count_captioned, disk_cached
from audiotrain.data.beats import beat_report, describe_beat
from audiotrain.data.review import needs_whole_clips
from audiotrain.models.base import AudioLM
from audiotrain.models.beat_grid import BEAT, has_beat_grid
from audiotrain.report.page import verdict_on
from audiotrain.training.datamodule import Example, prompt_of
from audiotrain.training.parts import label_values
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.console import count, format_duration, info, print_next_command, warn
from audiotrain.utils.errors import as_argument, as_option, listing
from audiotrain.utils.rebuildable import is_built_in
from audiotrain.utils.registry import display_name

if TYPE_CHECKING:
    from audiotrain.training.solver import Solver

TITLE_WIDTH = 11
PROBLEMS_PRINTED_OF_EACH_KIND = 3
PROBLEMS_REPORTED_OF_EACH_KIND = 20
LABEL_VALUES_PRINTED = 6
MAX_CPU_BATCH = 2  # The most that `cpu_defaults` gives.
FILES_PROBED = 50
SOURCES = {"audio": "each segment's own audio", "text": "each clip's text", "column": "the column {}"}


def print_section(title: str, lines: Sequence[str]) -> None:
    """Lines in a column, with the title beside the first."""
    for line in lines:
        info(f"{title:{TITLE_WIDTH}}{line}")
        title = ""


def print_data(config: Config, corpus: Corpus, run: RunFolder | None) -> None:
    """The data's summary. If it shows only some of the problems, all of them are written to the `run` folder."""
    training = summary.size(corpus.part("train"))
    headline = f"{corpus.layout} layout; training on {training}; {_describe_validation(config, corpus)}"
    shown = _problem_lines(corpus, PROBLEMS_PRINTED_OF_EACH_KIND)
    print_section("Data", [headline, *corpus.notes, *shown])
    every_problem = _problem_lines(corpus, None)
    if run and every_problem != shown:
        run.write_problems(every_problem)
        print_section("", [f"all of them are in {run.problems}"])
    print_section("Room", summary.room_lines(corpus))


def data_report(corpus: Corpus) -> dict[str, list[str]]:
    """What `report` shows of the data."""
    problems = summary.problem_lines(corpus.problems, PROBLEMS_REPORTED_OF_EACH_KIND)
    return {"overview": summary.overview(corpus), "problems": problems}


def print_model(solver: Solver, clips: Sequence[Clip], devices: str) -> None:
    """What will train and how, with a warning for settings that are probably mistakes."""
    config, model, codec = solver.config, solver.language_model, solver.token_codec
    millions = sum(weight.numel() for weight in solver.trainable().values()) / 1e6
    weights = f"{millions:,.{1 if millions > 1 else 3}f} M trainable weights"
    classes: dict[str, type] = {"solver": type(solver)}
    if model:
        if config.conditioners.beat.use:
            print_section("Beat", [describe_beat(beat_report(clips, cache_folder(config.cache.path)))])
        print_section("Condition", _describe_conditioning(model, clips))
        weights += f": width {model.lm.config.dim}, {count(model.lm.config.num_layers, 'layer')}"
        classes |= model.custom_parts() | {f"losses.{name}": type(loss) for name, loss in model.losses.items()}
    channels = model.channels if model else config.channels
    if codec:
        in_stereo = ", for each of 2 channels" if channels == 2 else ""
        print_section("Codec", [f"{codec.kind}, frozen: {_describe_tokens(codec)}{in_stereo}"])
    elif solver.trained_codec:
        print_section("Codec", [_describe_trained_codec(solver.trained_codec)])
    else:
        print_section("Audio", [f"{count(channels, 'channel')} at {solver.sample_rate:,} Hz, with no codec"])
    print_section("Model", [weights])
    print_section("Custom", [f"{key}: {display_name(cls)}" for key, cls in classes.items() if not is_built_in(cls)])
    print_section("Training", [_describe_training(solver)])
    is_small = config.dataset.batch_size <= MAX_CPU_BATCH and "dataset.batch_size" not in config.named_keys
    if config.cpu_defaults and is_small:
        print_section("", ["these small batches suit a CPU; cpu_defaults=false gives a GPU's"])
    print_section("Device", [devices])

    if channels == 2 and not _has_stereo(clips):
        warn("this is a stereo model, and its recordings seem all to be mono, so it learns two equal channels.")
    warmup = config.schedule.cosine.warmup or 0
    if config.schedule.lr_scheduler and warmup > config.total_steps:
        warn(
            f"the run ends inside its warm-up of {warmup} steps. To reach the full rate, lower schedule.cosine.warmup."
        )


def print_generate_command(model: Path, *options: str) -> None:
    print_next_command("generate", as_argument(model), *options, "--out", "sample.wav")


def print_outcome(solver: Solver, stopped_by: int, seconds: float, training_clip: Clip) -> None:
    """How the run ended, advice from its curves, its best checkpoint, and a command that generates from it."""
    run, model = solver.run, solver.language_model
    step, last_step = solver.trainer.global_step, solver.trainer.max_steps
    if stopped_by:
        info(f"Stopped by {Signals(stopped_by).name} and saved {run.checkpoint(step)}. The same command continues.")
        return
    if step < last_step:
        info(f"Stopped early, at step {step:,} of {last_step:,}.")
    info(f"Done in {format_duration(seconds)}. Saved {run.checkpoint(step)}")
    advice, worrying = verdict_on(list(run.records()))
    if model and worrying and not solver.config.optim.patience:  # Whoever set that already knows the advice.
        info(advice)
    best = run.best()
    if best and best != max(run.steps()):
        users = " generate, export, evaluate and serve use it." if model else ""
        info(f"The best checkpoint is {run.checkpoint(best)}.{users}")
    if model:
        print_generate_command(run.path, *_generate_options(solver, model, training_clip))
    elif solver.trained_codec:
        options = [] if solver.data.held_out else ["--dset", "OTHER_AUDIO"]
        module = type(solver.trained_codec).__module__
        options += [] if module.startswith(("audiotrain.", "__main__")) else ["--plugin", module]
        print_next_command("evaluate", as_argument(run.path), *options)


def _describe_tokens(codec: Codec) -> str:
    return f"{codec.codebooks} x {codec.codebook_size} codes at {codec.frame_rate:g} Hz"


def _describe_trained_codec(codec: Codec) -> str:
    rates = f"{codec.bit_rate / 1000:.3g} kbit/s, for {codec.sample_rate:,} Hz audio"
    return f"{codec.kind}, in training: {_describe_tokens(codec)}, {rates}"


def _generate_options(solver: Solver, model: AudioLM, training_clip: Clip) -> list[str]:
    """For the first sample's prompt whose words the model knows, or else for a prompt that it has trained on."""
    known = (example for example in solver.data.examples if not _unseen_words(model, example.prompt.text))
    prompt, clip = next(known, None) or Example(prompt_of(solver.config, model, training_clip), training_clip)
    command = []
    text = model.text_to_type(prompt, clip)
    if text:
        command += as_option("--text", text)
    for name, value in prompt.labels.items():
        if name == "speaker" or (name == "description" and name in model.option_names()):
            command += as_option(f"--{name}", value)
        else:
            command += as_option("--label" if name in model.labels else "--condition", f"{name}={value}")
    others = dict(prompt.features)
    if has_beat_grid(model.conditioner):
        tempo = others.pop(BEAT, np.zeros((1, 3)))[:, 2].max()
        if not others:  # A melody has its own time and length.
            command += ["--bpm", str(round(tempo) or USUAL_BPM), "--bars", "4"]
    if clip and not clip.member:
        for name in others:
            option = ("--melody", clip.path) if name == "melody" else ("--condition", f"{name}={clip.path}")
            command += as_option(*option)
    for module in model.plugin_modules():
        command += ["--plugin", module]
    return command


def warn_of_unknown_words(model: AudioLM, config: Config, clips: Sequence[Clip]) -> None:
    """For a resumed model whose tables cannot grow for new data: if it is unconditional, a LoRA, or under FSDP."""
    unknown = []
    texts = model.texts_as_read(clips, cache_folder(config.cache.path))
    if model.conditioner.text is None:
        unknown += ["any caption"] if any(texts) else []
    else:
        unknown += dict.fromkeys(repr(word) for text in texts for word in _unseen_words(model, text))
    for name, known in model.labels.items():
        unknown += [f"the {name} {value}" for value in label_values(name, clips) if value not in known]
    if unknown:
        remedy = "A new run" if model.conditioner.text is None else f"A new run with init_from={config.run_dir}"
        warn(f"this model cannot add to its vocabulary, so it does not know {listing(unknown)}. {remedy} would.")


def _has_stereo(clips: Sequence[Clip]) -> bool:
    for clip in clips[:: max(len(clips) // FILES_PROBED, 1)]:
        with audio.decode(clip.ref) as source:
            if source.channels > 1:
                return True
    return False


def _unseen_words(model: AudioLM, text: str) -> list[str]:
    encoder = model.conditioner.text
    return [] if encoder is None else encoder.tokenizer.unseen(text)


def _describe_validation(config: Config, corpus: Corpus) -> str:
    clips = corpus.part("valid")
    if config.valid.every_steps and clips:
        return f"validation on {summary.size(clips)}"
    if config.valid.every_steps and config.datasource.valid_fraction:
        return "validation is off: too few recordings to spare one"
    return "validation is off"


@disk_cached
def _problem_lines(corpus: Corpus, limit: int | None) -> list[str]:
    problems = corpus.problems
    if not count_captioned(corpus.clips):  # The conditioning line says once that there are no captions.
        problems = [problem for problem in problems if problem.dropped or problem.reason != "no caption"]
    return summary.problem_lines(problems, limit)


def _describe_conditioning(model: AudioLM, clips: Sequence[Clip]) -> list[str]:
    lines = [f"label {name}: {listing(values, LABEL_VALUES_PRINTED)}" for name, values in model.labels.items()]
    text = model.text_summary(clips)
    if text:
        lines.insert(0, text)
    for name, source in model.conditioner.sources.items():
        if name != "description":  # Parler-TTS's, which its line on the text covers.
            lines.append(f"{name}: from {SOURCES[source].format(name)}")
    return lines or ["nothing: without captions, tags or labels the model is unconditional"]


def _describe_training(solver: Solver) -> str:
    """Such as "600 steps of 8 x 4 s, muon at 0.006"."""
    config = solver.config
    segment = f"{'up to ' if needs_whole_clips(config) else ''}{config.dataset.segment_duration:g} s"
    optimizer = f"{config.optim.optimizer or config.optim.target} at {config.optim.lr:g}"
    if solver.overrides("configure_optimizers"):
        optimizer = "with the solver's own optimizers"
    schedule = f", scheduled by {config.schedule.target}" if config.schedule.target else ""
    return f"{count(config.total_steps, 'step')} of {config.dataset.batch_size} x {segment}, {optimizer}{schedule}"
