"""One self-contained HTML page for a run. It has no scripts, and everything from the run is escaped."""

import base64
import io
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import soundfile
from PIL import Image

from audiotrain import audio, console
from audiotrain.metrics import records
from audiotrain.report import curves, pictures

MOST_STEPS, MOST_PROMPTS, MOST_SECONDS, RATE = 5, 8, 30, 32000  # They keep the page small enough to send.
PHASES = {"data_wait": "waiting for data", "forward": "forward", "backward": "backward", "optimizer": "optimizer"}


def render(run: Path, logged: list[dict[str, Any]], settings: str) -> str:
    train, valid = curves.curve(logged, "train/ce"), curves.curve(logged, "valid/ce")
    lines = {"training": curves.smoothed(train) if train else [], "validation": valid}
    evaluation = next(reversed(records.kept_in(run) or records.kept_in(run, records.GIVEN)), None)
    data = run / "data.json"
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    if evaluation:
        evaluation |= {"table": records.table(evaluation), "method": records.method(evaluation)}
    return templates.get_template("page.html").render(
        name=run.resolve().name,
        steps=max((record["step"] for record in logged), default=0),
        chart=curves.chart(lines) if train or valid else None,
        verdict=curves.verdict(train, valid),
        time=_time(logged),
        data=json.loads(data.read_bytes()) if data.exists() else None,
        evaluation=evaluation,
        samples=_samples(run),
        settings=settings,
    )


def _time(logged: list[dict[str, Any]]) -> dict[str, Any] | None:
    if not (timed := [record for record in logged if "time/forward" in record]):
        return None

    def median(name: str) -> float:
        return float(np.median([record[name] for record in timed]))

    parts = {title: median(f"time/{name}") for name, title in PHASES.items()}
    return {
        "parts": [(title, seconds, seconds / sum(parts.values())) for title, seconds in parts.items()],
        "step": median("time/step"),
        "audio": median("audio_seconds_per_second"),
        "utilisation": median("utilisation"),
    }


def _samples(run: Path) -> dict[str, list[dict[str, Any]]]:
    """For each prompt, its sound at steps from the first to the last."""
    folders = sorted(run.glob("samples/step_[0-9]*"))
    chosen = sorted({round(at) for at in np.linspace(0, len(folders) - 1, MOST_STEPS)}) if folders else []
    rows: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for folder in (folders[at] for at in chosen):
        for prompt in sorted(folder.glob("*.txt"))[:MOST_PROMPTS]:
            try:
                sound = audio.read(prompt.with_suffix(".wav"), RATE, samples=MOST_SECONDS * RATE)
            except audio.AudioError as error:
                console.note(f"a sample is left out. {error}")
                continue
            mp3, jpeg = io.BytesIO(), io.BytesIO()
            soundfile.write(mp3, sound, RATE, format="MP3")
            Image.fromarray(pictures.spectrograms([sound], RATE)).resize((400, 200)).save(jpeg, "JPEG", quality=85)
            cell = {"step": int(folder.name[5:]), "audio": _encoded(mp3), "picture": _encoded(jpeg)}
            rows[prompt.stem, prompt.read_text(encoding="utf-8").strip()].append(cell)
    return {f"{int(number) + 1}. {prompt}": cells for (number, prompt), cells in rows.items()}


def _encoded(content: io.BytesIO) -> str:
    return base64.b64encode(content.getvalue()).decode()
