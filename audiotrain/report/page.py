"""`report`: one self-contained HTML page about a run. The page has no scripts, and all text from the run is escaped."""

import base64
import io
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import soundfile
from PIL import Image

from audiotrain import audio
from audiotrain.checkpoints import history
from audiotrain.checkpoints.folder import Reference, RunFolder, Sample
from audiotrain.checkpoints.reading import CheckpointChoice
from audiotrain.metrics.base import method, table
from audiotrain.report import curves, pictures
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


def _render(run: RunFolder, step: int | None) -> str:
    """The page's HTML. `step` hides everything that came later."""
    records = history.up_to(run.records(), step)
    verdict, worrying = curves.verdict_on(records)
    evaluation = run.newest_evaluation(step)
    settings = without_credentials(run.config_file.read_text(encoding="utf-8", errors="replace"))
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, finalize=_shown)
    return environment.get_template("page.html").render(
        name=run.path.resolve().name,
        chosen_step=step,
        logged_steps=max((record["step"] for record in records), default=0),
        verdict=verdict,
        worrying=worrying,
        chart=curves.chart(*curves.loss_curves(records)),
        in_nats=all(history.loss_name(records, stage).endswith("/ce") for stage in ("train", "valid")),
        prompts=_prompts(run, step),
        evaluation=evaluation and evaluation | {"table": table(evaluation), "method": method(evaluation)},
        timing=_timing(records),
        data=without_local_paths(run.read_data_report()),
        settings=without_local_paths(settings),
    )


def _shown(value: Any) -> Any:
    """Spell out control characters other than newlines. Jinja's own markup is a subclass of str, and passes through."""
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value


def _prompts(run: RunFolder, last_step: int | None) -> list[dict[str, Any]]:
    """For each prompt: the real clip, its codec round trip, and the model's samples during training."""
    rows = []
    for (number, prompt, reference), samples in samples_by_prompt(run, last_step).items():
        references = {"Real audio": reference.real, "Codec round trip": reference.round_trip} if reference else {}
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
        players.append({"label": label, "mp3": _base64(mp3), "jpeg": _base64(jpeg)})
    return players


def _base64(file: io.BytesIO) -> str:
    return base64.b64encode(file.getvalue()).decode()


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
