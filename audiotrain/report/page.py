"""One self-contained HTML page for a run. It has no scripts, and everything from the run is escaped."""

import statistics
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from audiotrain.checkpoints import history
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.metrics import results
from audiotrain.report import curves
from audiotrain.report.players import prompt_rows
from audiotrain.utils.escaping import printable, without_local_paths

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
    return newest | {"table": results.table(newest), "method": results.method(newest)}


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
