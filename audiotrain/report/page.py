"""`report`: one self-contained HTML page about a run. The page has no scripts, and all text from the run is escaped."""

import base64
import io
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import soundfile
from PIL import Image

from audiotrain import audio
from audiotrain.checkpoints import history
from audiotrain.checkpoints.folder import Reference, RunFolder, Sample
from audiotrain.checkpoints.reading import CheckpointChoice
from audiotrain.metrics.base import heading, table
from audiotrain.report import pictures
from audiotrain.utils import console
from audiotrain.utils.destinations import check_file, is_report, with_checksum
from audiotrain.utils.errors import UserError, printable, without_credentials, without_local_paths
from audiotrain.utils.files import StrPath, write_bytes

# These limits keep the page small enough to send by e-mail.
MAX_STEPS = 5
MAX_PROMPTS = 8
MAX_SECONDS = 30
RATE = 32000
PICTURE_SIZE = (400, 200)
JPEG_QUALITY = 85

PHASES = {
    "time/data_wait": "waiting for data",
    "time/forward": "forward",
    "time/backward": "backward",
    "time/optimizer": "optimizer",
}


def report(
    run: StrPath, out: StrPath | None = None, *, checkpoint: CheckpointChoice = None, overwrite: bool = False
) -> Path:
    """Write the page for a run, finished or not, and return its path.

    The page goes into the run's folder unless `out` names a file. With `checkpoint` ("best", "last" or a step), it
    shows the run as of that checkpoint. A file other than an unedited report is replaced only with `overwrite`.
    """
    folder = RunFolder.existing(Path(run).expanduser())
    target = Path(out).expanduser() if out else folder.report
    check_file(target, is_report, overwrite)
    is_in_run = target.resolve().is_relative_to(folder.path.resolve())
    if is_in_run and target.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{target} could be taken for one of the run's own files. End its name in .html.")
    page = _render(folder, None if checkpoint is None else folder.choose_step(checkpoint))
    write_bytes(target, with_checksum(f"{page}\n".encode(errors="backslashreplace")))
    return target


def samples_by_prompt(
    run: RunFolder, last_step: int | None = None
) -> dict[tuple[int, str, Reference | None], list[Sample]]:
    """The samples of a few evenly spaced steps, keyed by the prompt's number, text and real clip.

    A prompt that changed when the run was resumed counts as another prompt.
    """
    steps = [step for step in run.samples.steps() if last_step is None or step <= last_step]
    if len(steps) > MAX_STEPS:
        steps = [steps[round(index)] for index in np.linspace(0, len(steps) - 1, MAX_STEPS)]
    grouped = defaultdict(list)
    for step in steps:
        for sample in run.samples.at(step)[:MAX_PROMPTS]:
            grouped[sample.number, sample.prompt, run.samples.reference(sample)].append(sample)
    return grouped


def shown_evaluation(run: RunFolder, last_step: int | None = None) -> dict[str, Any] | None:
    """The newest evaluation as text: its heading, its table, and why anything is "not_measured"."""
    results = run.newest_evaluation(last_step)
    if results is None:
        return None
    return {"heading": heading(results), "table": table(results), "not_measured": results.get("not_measured", [])}


def _render(run: RunFolder, step: int | None) -> str:
    """The page's HTML. `step` hides everything that came later."""
    records = history.up_to(run.records(), step)
    is_codec = run.read_codec().is_trained
    verdict, worrying = verdict_on(records, is_codec)
    settings = without_credentials(run.config_file.read_text(encoding="utf-8", errors="replace"))
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, finalize=_shown)
    return environment.get_template("page.html").render(
        name=run.path.resolve().name,
        chosen_step=step,
        logged_steps=max((record["step"] for record in records), default=0),
        verdict=verdict,
        worrying=worrying,
        chart=chart(*loss_curves(records)),
        in_nats=all(history.loss_name(records, stage).endswith("/ce") for stage in ("train", "valid")),
        is_codec=is_codec,
        prompts=_prompts(run, step, is_codec),
        evaluation=shown_evaluation(run, step),
        timing=_timing(records),
        data=without_local_paths(run.read_data_report()),
        settings=without_local_paths(settings),
    )


def _shown(value: Any) -> Any:
    """Spell out control characters other than newlines. Jinja's own markup is a subclass of str, and passes through."""
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value


def _prompts(run: RunFolder, last_step: int | None, is_codec: bool) -> list[dict[str, Any]]:
    """For each prompt: the real clip, its round trip through a frozen codec, and the samples made during training."""
    rows = []
    for (number, prompt, reference), samples in samples_by_prompt(run, last_step).items():
        references = {"Real audio": reference.real} if reference else {}
        if reference and not is_codec:
            references["Codec round trip"] = reference.round_trip
        generated = _players({f"Step {sample.step:,}": sample.path for sample in samples})
        if generated:
            rows.append({"title": f"{number + 1}. {prompt}", "references": _players(references), "samples": generated})
    return rows


def _players(files: dict[str, Path]) -> list[dict[str, str]]:
    """Each labelled file as an MP3 and a JPEG spectrogram, in base64."""
    players = []
    for label, path in files.items():
        try:
            stereo = audio.read(path, RATE, samples=MAX_SECONDS * RATE, channels=2)
        except audio.AudioError as error:
            console.warn_exception(error, f"a sample is left out. {error}")
            continue
        mp3, jpeg = io.BytesIO(), io.BytesIO()
        soundfile.write(mp3, stereo[0] if np.array_equal(*stereo) else stereo.T, RATE, format="MP3")
        picture = Image.fromarray(pictures.spectrograms([audio.mixed_down(stereo)], RATE))
        picture.resize(PICTURE_SIZE).save(jpeg, "JPEG", quality=JPEG_QUALITY)
        mp3_text, jpeg_text = (base64.b64encode(file.getvalue()).decode() for file in (mp3, jpeg))
        players.append({"label": label, "mp3": mp3_text, "jpeg": jpeg_text})
    return players


def _timing(records: list[history.Record]) -> dict[str, Any] | None:
    """Medians over the logged steps. A solver other than a language model may log no throughput or utilisation."""
    timed = [record for record in records if record.keys() >= {"time/step", *PHASES}]
    if not timed:
        return None

    def median(name: str) -> float | None:
        values = history.by_step(timed, name).values()
        return statistics.median(values) if values else None

    phases = {title: median(name) or 0.0 for name, title in PHASES.items()}
    total = sum(phases.values()) or 1
    return {
        "step_seconds": median("time/step"),
        "audio_seconds_per_second": median("audio_seconds_per_second"),
        "utilisation": median("utilisation"),
        "phases": [{"title": title, "seconds": seconds, "share": seconds / total} for title, seconds in phases.items()],
    }


WIDTH = 800
HEIGHT = 260
MAX_TICK_GAPS = 7
MIN_STEP_RANGE = 5
MIN_LOSS_RANGE = 0.01

# Smoothing averages this many points into one, as long as the number of points stays within the bounds.
POINTS_PER_AVERAGE = 4
MIN_POINTS = 30
MAX_POINTS = 200

CLEAR_SHARE = 0.01  # A loss that is not in nats has no known scale, so a clear difference is this share of it.
CODEC_GAP = (
    "A codec's training loss may have commitment and adversarial terms that its validation loss lacks, "
    "so the gap between the curves is no sign of overfitting."
)
TREND_POINTS = 10  # Training loss is noisy, so its level is the mean of this many.

Curve = list[tuple[int, float]]  # (step, value) pairs.


class Chart(NamedTuple):
    """In the SVG's coordinates: each curve's points, and each tick's position and label."""

    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def loss_curves(records: list[history.Record]) -> tuple[Curve, Curve]:
    """A run's training loss and validation loss."""
    train, valid = (history.by_step(records, history.loss_name(records, stage)) for stage in ("train", "valid"))
    return list(train.items()), list(valid.items())


def chart(train: Curve, valid: Curve) -> Chart | None:
    """Both curves on shared axes, with the training loss smoothed. None if neither has a point."""
    if not train and not valid:
        return None
    if train:
        points = int(np.clip(len(train) // POINTS_PER_AVERAGE, MIN_POINTS, MAX_POINTS))
        groups = np.array_split(np.array(train), min(points, len(train)))
        train = [(int(group[:, 0].mean()), float(group[:, 1].mean())) for group in groups]
    curves = {"training": train, "validation": valid}
    steps, losses = zip(*train, *valid, strict=True)
    step_ticks = _ticks(0, max(*steps, MIN_STEP_RANGE))
    min_range = MIN_LOSS_RANGE * min(max(map(abs, losses)) or 1, 1)
    loss_ticks = _ticks(min(losses), max(*losses, min(losses) + min_range))

    def x(step: float) -> float:
        return round(WIDTH * step / step_ticks[-1], 1)

    def y(loss: float) -> float:
        return round(HEIGHT * (loss_ticks[-1] - loss) / (loss_ticks[-1] - loss_ticks[0]), 1)

    return Chart(
        lines={name: [(x(step), y(loss)) for step, loss in points] for name, points in curves.items()},
        x_ticks=[(x(tick), f"{tick:,.0f}") for tick in step_ticks],
        y_ticks=[(y(tick), f"{tick:g}") for tick in loss_ticks],
    )


def _ticks(low: float, high: float) -> list[float]:
    """Evenly spaced round numbers that enclose the range."""
    span = high - low
    power_of_ten = 10 ** math.floor(math.log10(span / 5))
    round_gaps = [power_of_ten * factor for factor in (1, 2, 5, 10)]
    gap = min(gap for gap in round_gaps if span / gap <= MAX_TICK_GAPS)
    multiples = range(math.floor(low / gap), math.ceil(high / gap) + 1)
    return [float(f"{multiple * gap:.9g}") for multiple in multiples]


def verdict_on(records: list[history.Record], is_codec: bool = False) -> tuple[str, bool]:
    """A sentence on whether a run is overfitting, and whether it is bad news. It uses the best checkpoint's metric."""
    valid = list(history.validation_losses(records).items())
    if len(valid) < 2:
        if is_codec:
            return CODEC_GAP, False
        return "There are too few validation results to say whether this run is overfitting.", False
    best_step, best = min(valid, key=lambda point: point[1])
    (_, previous), (last_step, last) = valid[-2:]
    metric = history.validation_metric(records)
    name = "validation error" if metric == history.VALIDATION_ERROR else "validation loss"
    margin, shown = (CLEAR_SHARE * abs(best), ".4g") if metric == "valid/loss" else (history.CLEAR_DIFFERENCE, ".3f")
    if last <= best + margin:
        trend = "is still falling" if last < previous - margin / 2 else "has levelled off"
        if is_codec:
            return f"Validation loss {trend}, at {last:{shown}}. {CODEC_GAP}", False
        return f"No sign of overfitting: {name} {trend}, at {last:{shown}}.", False

    rise = f"{name} was lowest at step {best_step:,} ({best:{shown}}) and is {last:{shown}} at step {last_step:,}"
    if is_codec:  # A discriminator trades reconstruction loss for sound, and training loss follows its own progress.
        return f"The {rise}. A codec may still sound better then: listen, and evaluate both steps. {CODEC_GAP}", False
    train, _ = loss_curves(records)
    earlier = [loss for step, loss in train if step <= best_step][-TREND_POINTS:]
    if earlier and np.mean([loss for _, loss in train[-len(earlier) :]]) > np.mean(earlier):
        return f"This run is getting worse: {rise}, and training loss has risen. Lower optim.lr.", True
    return f"This run is overfitting: {rise}. Add data, or set optim.patience to stop such a run early.", True
