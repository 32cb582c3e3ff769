"""The report's audio: for each prompt, the real clip, its round trip and the model's samples as it trains."""

import base64
import io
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
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.reading import Which
from audiotrain.checkpoints.samples import Reference, Sample
from audiotrain.metrics import base
from audiotrain.report import curves, pictures
from audiotrain.utils import console
from audiotrain.utils.destinations import check_file
from audiotrain.utils.errors import UserError, without_credentials
from audiotrain.utils.escaping import printable, without_local_paths
from audiotrain.utils.files import StrPath, write_bytes
from audiotrain.utils.ours import is_report, with_checksum

# These keep the page small enough to send.
MAX_STEPS = 5
MAX_PROMPTS = 8
MAX_SECONDS = 30
RATE = 32000
PICTURE_SIZE = (400, 200)
JPEG_QUALITY = 85


class Player(NamedTuple):
    """A sound and its spectrogram, in base64."""

    label: str
    mp3: str
    jpeg: str


class PromptRow(NamedTuple):
    title: str
    references: list[Player]
    samples: list[Player]


def prompt_rows(run: RunFolder, last_step: int | None = None) -> list[PromptRow]:
    rows = []
    for (number, prompt, reference), samples in samples_by_prompt(run, last_step).items():
        references = {"Real audio": reference.real, "Codec round trip": reference.round_trip} if reference else {}
        generated = {f"Step {sample.step:,}": sample.path for sample in samples}
        row = PromptRow(f"{number + 1}. {prompt}", _players(references), _players(generated))
        if row.samples:
            rows.append(row)
    return rows


def samples_by_prompt(
    run: RunFolder, last_step: int | None = None
) -> dict[tuple[int, str, Reference | None], list[Sample]]:
    """By number, text and clip. A prompt that changes when the run resumes is another one."""
    grouped = defaultdict(list)
    for step in _steps_to_show(run, last_step):
        for sample in run.sample_files.at(step)[:MAX_PROMPTS]:
            reference = run.references.find(sample)
            grouped[sample.number, sample.prompt, reference].append(sample)
    return grouped


def _steps_to_show(run: RunFolder, last_step: int | None) -> list[int]:
    """Spread evenly from the first step with samples to the last."""
    steps = [step for step in run.sample_files.steps() if last_step is None or step <= last_step]
    if len(steps) <= MAX_STEPS:
        return steps
    return [steps[round(place)] for place in np.linspace(0, len(steps) - 1, MAX_STEPS)]


def _players(files: dict[str, Path]) -> list[Player]:
    players = []
    for label, path in files.items():
        try:
            sound = audio.read(path, RATE, samples=MAX_SECONDS * RATE, channels=2)
        except audio.AudioError as error:
            console.carry_on(error, f"a sample is left out. {error}")
        else:
            players.append(Player(label, _mp3(sound), _spectrogram(audio.mixed_down(sound))))
    return players


def _mp3(sound: np.ndarray) -> str:
    file = io.BytesIO()
    is_mono = np.array_equal(*sound)
    soundfile.write(file, sound[0] if is_mono else sound.T, RATE, format="MP3")
    return base64.b64encode(file.getvalue()).decode()


def _spectrogram(sound: np.ndarray) -> str:
    file = io.BytesIO()
    picture = Image.fromarray(pictures.spectrograms([sound], RATE))
    picture.resize(PICTURE_SIZE).save(file, "JPEG", quality=JPEG_QUALITY)
    return base64.b64encode(file.getvalue()).decode()


PHASES = {
    "time/data_wait": "waiting for data",
    "time/forward": "forward",
    "time/backward": "backward",
    "time/optimizer": "optimizer",
}


class Phase(NamedTuple):
    title: str
    seconds: float
    share: float


class Timing(NamedTuple):
    """Medians over the logged steps."""

    step_seconds: float
    audio_seconds_per_second: float
    utilisation: float
    phases: list[Phase]


def render(run: Path, logged: list[history.Record], settings: str, step: int | None = None) -> str:
    """The page for a run's folder, its logged metrics and the text of its config. `step` hides all that came later."""
    folder = RunFolder(run)
    logged = history.up_to(logged, step)
    train = curves.curve(logged, history.TRAINING_LOSS)
    valid = curves.curve(logged, history.VALIDATION_LOSS)
    verdict, worrying = curves.verdict_on(logged)
    return _template().render(
        name=run.resolve().name,
        chosen_step=step,
        logged_steps=max((record["step"] for record in logged), default=0),
        verdict=verdict,
        worrying=worrying,
        chart=_chart(train, valid),
        prompts=prompt_rows(folder, step),
        evaluation=_evaluation(folder, step),
        timing=_timing(logged),
        data=without_local_paths(folder.read_data_report()),
        settings=without_local_paths(settings),
    )


def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, finalize=_shown)
    return environment.get_template("page.html")


def _shown(value: Any) -> Any:
    """Control characters are spelled out, apart from the ends of lines. Markup is the template's own."""
    if type(value) is not str:
        return value
    return "\n".join(printable(line) for line in value.split("\n"))


def _chart(train: curves.Curve, valid: curves.Curve) -> curves.Chart | None:
    if not train and not valid:
        return None
    smoothed = curves.smoothed(train) if train else []
    return curves.chart({"training": smoothed, "validation": valid})


def _evaluation(folder: RunFolder, step: int | None) -> dict[str, Any] | None:
    newest = folder.newest_evaluation(step)
    if newest is None:
        return None
    return newest | {"table": base.table(newest), "method": base.method(newest)}


def _timing(logged: list[history.Record]) -> Timing | None:
    needed = {"time/step", "audio_seconds_per_second", "utilisation", *PHASES}
    timed = [record for record in logged if record.keys() >= needed]
    if not timed:
        return None

    def median(name: str) -> float:
        return statistics.median(record[name] for record in timed)

    total = sum(median(name) for name in PHASES)
    return Timing(
        step_seconds=median("time/step"),
        audio_seconds_per_second=median("audio_seconds_per_second"),
        utilisation=median("utilisation"),
        phases=[Phase(title, median(name), median(name) / total) for name, title in PHASES.items()],
    )


def report(run: StrPath, out: StrPath | None = None, *, checkpoint: Which = None, overwrite: bool = False) -> Path:
    """Write one self-contained HTML page about a run, finished or not, and return its path.

    The page goes into the run's folder unless `out` names a file. With `checkpoint` ("best", "last" or a step), it
    shows the run as of that checkpoint. A file other than an unedited report is replaced only with `overwrite`.
    """
    folder = RunFolder.existing(Path(run).expanduser())
    target = Path(out).expanduser() if out else folder.report
    check_file(target, is_report, overwrite)
    is_in_run = target.resolve().is_relative_to(folder.path.resolve())
    if is_in_run and target.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{target} could be taken for one of the run's own files. End its name in .html.")

    step = None if checkpoint is None else folder.choose_step(checkpoint)
    settings = without_credentials(folder.config_file.read_text(encoding="utf-8", errors="replace"))
    page = render(folder.path, list(folder.records()), settings, step)
    write_bytes(target, with_checksum(f"{page}\n".encode(errors="backslashreplace")))
    return target
