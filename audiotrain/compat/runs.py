"""The release's functions for kept evaluations. `RunFolder` does their work."""

from pathlib import Path
from typing import Any

from audiotrain.runs.folder import RunFolder

OWN = "step"
GIVEN = "given_step"


def run_of(model: Any) -> Path | None:
    run = RunFolder.holding(model.origin["source"])
    return run.path if run else None


def keep(run: Path, results: dict[str, Any], kind: str = OWN) -> None:
    RunFolder(run).keep_evaluation(results, given=kind == GIVEN)


def kept_in(run: Path, kind: str = OWN) -> list[dict[str, Any]]:
    return RunFolder(run).evaluations(given=kind == GIVEN)


def scores_of(model: Any) -> dict[str, float]:
    run = RunFolder.holding(model.origin["source"])
    if run is None:
        return {}
    return run.scores(model.origin.get("step"), model.origin["weights"])
