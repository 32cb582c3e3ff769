"""What training prints before it starts and after it ends."""

from collections.abc import Sequence
from pathlib import Path

from audiotrain import audio
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.codec.rebuildable import is_built_in
from audiotrain.config.settings import Settings
from audiotrain.corpus import summary
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, count_captioned, disk_cached
from audiotrain.data.review import needs_whole_clips
from audiotrain.models.base import AudioLM
from audiotrain.report.curves import verdict_on
from audiotrain.training.datamodule import Example
from audiotrain.training.parts import label_values
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.console import count, info, print_next_command, warn
from audiotrain.utils.errors import as_argument, as_option, listing
from audiotrain.utils.registry import display_name

TITLE_WIDTH = 11
PROBLEMS_PRINTED_OF_EACH_KIND = 3
PROBLEMS_REPORTED_OF_EACH_KIND = 20
LABEL_VALUES_PRINTED = 6
FILES_PROBED = 50
SOURCES = {"audio": "each segment's own audio", "text": "each clip's text", "column": "the column {}"}


def print_section(title: str, lines: Sequence[str]) -> None:
    """Lines in a column, with the title beside the first."""
    for line in lines:
        info(f"{title:{TITLE_WIDTH}}{line}")
        title = ""


def say_data(settings: Settings, corpus: Corpus) -> list[str]:
    """Print the data's summary. Returns the full list of problems if only a part of it was shown."""
    training = summary.size(corpus.part("train"))
    headline = f"{corpus.layout} layout; training on {training}; {_validation_in_words(settings, corpus)}"
    shown = _problems_worth_saying(corpus, PROBLEMS_PRINTED_OF_EACH_KIND)
    print_section("Data", [headline, *corpus.notes, *shown])
    every_problem = _problems_worth_saying(corpus, None)
    return every_problem if every_problem != shown else []


def data_report(corpus: Corpus) -> dict[str, list[str]]:
    """What `report` shows of the data."""
    problems = summary.problem_lines(corpus.problems, PROBLEMS_REPORTED_OF_EACH_KIND)
    return {"overview": summary.overview(corpus), "problems": problems}


def say_model(settings: Settings, model: AudioLM, clips: Sequence[Clip], devices: str) -> None:
    codec = model.codec
    size = model.lm.config
    tokens = f"{codec.codebooks} x {codec.codebook_size} codes at {codec.frame_rate:g} Hz"
    if model.channels == 2:
        tokens += ", for each of 2 channels"
    print_section("Condition", _conditioning(model, clips))
    print_section("Codec", [f"{codec.kind}, frozen: {tokens}"])
    print_section(
        "Model", [f"{_millions(model)} M trainable weights: width {size.dim}, {count(size.num_layers, 'layer')}"]
    )
    custom = model.custom_parts() | {f"losses.{name}": type(loss) for name, loss in model.losses.items()}
    print_section("Custom", [f"{key}: {display_name(cls)}" for key, cls in custom.items() if not is_built_in(cls)])
    print_section("Training", [_plan(settings)])
    print_section("Device", [devices])

    if model.channels == 2 and not _has_stereo(clips):
        warn("this is a stereo model, and its recordings seem all to be mono, so it learns two equal channels.")
    warmup = settings.schedule.cosine.warmup or 0
    if settings.schedule.lr_scheduler and warmup > settings.total_steps:
        warn(
            f"the run ends inside its warm-up of {warmup} steps. To reach the full rate, lower schedule.cosine.warmup."
        )


def say_run(run: RunFolder, step: int, changes: list[str]) -> None:
    headline = f"{run.path}, resuming from step {step:,}" if step else str(run.path)
    print_section("Run", [headline, *(f"changed {change}" for change in changes)])


def say_nothing_to_do(checkpoint: Path, reason: str, to_use: Path) -> None:
    info(f"{checkpoint} {reason}")
    print_next_command("generate", as_argument(to_use), "--text", "TEXT", "--out", "sample.wav")


def say_next_steps(settings: Settings, run: RunFolder, model: AudioLM, examples: list[Example]) -> None:
    """It suggests the first of the examples whose words the model knows, or else the last."""
    command = ["generate", as_argument(run.path)]
    advice, worrying = verdict_on(list(run.records()))
    if worrying and not settings.optim.patience:  # Whoever set that knows the advice.
        info(advice)
    best = run.best()
    if best and best != max(run.steps()):
        info(f"The best checkpoint is {run.checkpoint(best)}. generate, export, evaluate and serve use it.")

    prompt, clip = next((example for example in examples if not _unseen(model, example.prompt.text)), examples[-1])
    text = model.text_to_type(prompt, clip)
    if text:
        command += as_option("--text", text)
    for name, value in prompt.labels.items():
        if name == "speaker" or (name == "description" and name in model.option_names()):
            command += as_option(f"--{name}", value)
        else:
            command += as_option("--label" if name in model.labels else "--condition", f"{name}={value}")
    for name in prompt.features if clip and not clip.member else ():
        assert clip
        command += (
            as_option("--melody", clip.path) if name == "melody" else as_option("--condition", f"{name}={clip.path}")
        )
    for module in model.plugin_modules():
        command += ["--plugin", module]
    print_next_command(*command, "--out", "sample.wav")


def note_unknown_to(model: AudioLM, settings: Settings, clips: Sequence[Clip]) -> None:
    """For a resumed model that cannot grow for new data: an unconditional model, a LoRA or a sharded one."""
    unknown = []
    texts = model.texts_as_read(clips, cache_folder(settings.cache.path))
    if model.conditioner.text is None:
        unknown += ["any caption"] if any(texts) else []
    else:
        unknown += dict.fromkeys(repr(word) for text in texts for word in _unseen(model, text))
    for name, known in model.labels.items():
        unknown += [f"the {name} {value}" for value in label_values(name, clips) if value not in known]
    if unknown:
        remedy = "A new run" if model.conditioner.text is None else f"A new run with init_from={settings.run_dir}"
        warn(f"this model cannot add to its vocabulary, so it does not know {listing(unknown)}. {remedy} would.")


def _has_stereo(clips: Sequence[Clip]) -> bool:
    for clip in clips[:: max(len(clips) // FILES_PROBED, 1)]:
        with audio.decode(clip.ref) as source:
            if source.channels > 1:
                return True
    return False


def _unseen(model: AudioLM, text: str) -> list[str]:
    encoder = model.conditioner.text
    return [] if encoder is None else encoder.tokenizer.unseen(text)


def _validation_in_words(settings: Settings, corpus: Corpus) -> str:
    clips = corpus.part("valid")
    if settings.valid.every_steps and clips:
        return f"validation on {summary.size(clips)}"
    if settings.valid.every_steps and settings.datasource.valid_fraction:
        return "validation is off: too few recordings to spare one"
    return "validation is off"


@disk_cached
def _problems_worth_saying(corpus: Corpus, limit: int | None) -> list[str]:
    problems = corpus.problems
    if not count_captioned(corpus.clips):  # The conditioning line says once that there are no captions.
        problems = [problem for problem in problems if problem.dropped or problem.reason != "no caption"]
    return summary.problem_lines(problems, limit)


def _conditioning(model: AudioLM, clips: Sequence[Clip]) -> list[str]:
    lines = [f"label {name}: {listing(values, LABEL_VALUES_PRINTED)}" for name, values in model.labels.items()]
    text = model.text_summary(clips)
    if text:
        lines.insert(0, text)
    for name, source in model.conditioner.sources.items():
        if name != "description":  # Parler-TTS's, which its line on the text covers.
            lines.append(f"{name}: from {SOURCES[source].format(name)}")
    return lines or ["nothing: without captions, tags or labels the model is unconditional"]


def _millions(model: AudioLM) -> str:
    millions = sum(weight.numel() for weight in model.trainable().values()) / 1e6
    return f"{millions:,.1f}" if millions > 1 else f"{millions:.3f}"


def _plan(settings: Settings) -> str:
    """Such as "600 steps of 8 x 4 s, muon at 0.006"."""
    segment = f"{settings.dataset.segment_duration:g} s"
    if needs_whole_clips(settings):
        segment = f"up to {segment}"
    steps = count(settings.total_steps, "step")
    optimizer = f"{settings.optim.optimizer or settings.optim.target} at {settings.optim.lr:g}"
    schedule = f", scheduled by {settings.schedule.target}" if settings.schedule.target else ""
    return f"{steps} of {settings.dataset.batch_size} x {segment}, {optimizer}{schedule}"
