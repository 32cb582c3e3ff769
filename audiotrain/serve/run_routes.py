"""What the Run view shows. It only reads, so a run may be training."""

import time
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter
from starlette.responses import Response

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.report import curves
from audiotrain.report.page import samples_by_prompt
from audiotrain.serve.refusals import Refusal
from audiotrain.serve.shelf import ModelRegistry, named


def run_routes(shelf: ModelRegistry) -> APIRouter:
    router = APIRouter(prefix="/api/runs/{name}")

    @router.get("")
    def get_run(name: str) -> dict[str, Any]:
        return _describe(named("run", name, shelf.runs))

    @router.get("/samples/{step}/{number}/{kind}")
    def get_sample(name: str, step: int, number: int, kind: Literal["generated", "real", "round_trip"]) -> Response:
        run = named("run", name, shelf.runs)
        at_step = run.samples.at(step) if step in run.samples.steps() else []
        sample = next((sample for sample in at_step if sample.number == number), None)
        path: Path | None = sample.path if sample else None
        if sample and kind != "generated":
            path = getattr(run.samples.reference(sample), kind, None)
        if path is None or not path.is_file():
            raise Refusal(404, "This run no longer has that sample.")
        return Response(path.read_bytes(), media_type="audio/wav")

    return router


def _describe(run: RunFolder) -> dict[str, Any]:
    records = list(run.records())
    train, valid = curves.loss_curves(records)
    chart = curves.chart(train, valid)
    verdict, worrying = curves.verdict_on(records)
    losses = dict(valid)
    best = run.best()
    return {
        "step": max((record["step"] for record in records), default=0),
        "idle_seconds": time.time() - run.metrics.stat().st_mtime if records else None,
        "verdict": verdict,
        "worrying": worrying,
        "chart": chart._asdict() if chart else None,
        "checkpoints": [{"step": step, "loss": losses.get(step), "best": step == best} for step in run.steps()],
        "prompts": [
            {"number": number, "text": text, "has_real": bool(real), "steps": [sample.step for sample in samples]}
            for (number, text, real), samples in samples_by_prompt(run).items()
        ],
    }
