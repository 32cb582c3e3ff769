"""The server of models: its application, and its two threads, for HTTP and for generating."""

import signal
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, FastAPI
from starlette.responses import Response

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.report.page import chart, loss_curves, samples_by_prompt, verdict_on
from audiotrain.serve.audio_api import audio_routes
from audiotrain.serve.data_api import data_routes
from audiotrain.serve.options import MAX_CHARACTERS, MAX_MELODY_BYTES, ServerOptions
from audiotrain.serve.protocol import APIError, address, get_or_404, http_server, listen, new_app
from audiotrain.serve.registry import ModelRegistry
from audiotrain.serve.scheduler import Scheduler
from audiotrain.utils import console


def serve(sources: Sequence[str], options: ServerOptions, load_options: Mapping[str, Any], solver: str | None) -> None:
    """Serve until SIGTERM or Ctrl-C. After that, take no new requests and finish those in progress."""
    with listen(options) as listening:  # First, since a model may take minutes to load.
        registry = ModelRegistry(sources, load_options, solver)
        server = Server(registry, options)

        def on_signal(*_: object) -> None:
            server.stop()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if server.scheduler.requests:
                requests = console.count(server.scheduler.requests, "request")
                console.info(f"Finishing {requests}. Ctrl-C now stops at once.")

        signal.signal(signal.SIGTERM, on_signal)
        signal.signal(signal.SIGINT, on_signal)
        _announce(registry, options, listening.getsockname()[1])
        server.run(listening)


class Server:
    def __init__(self, registry: ModelRegistry, options: ServerOptions) -> None:
        self.scheduler = Scheduler(options.max_requests, options.batch_size)
        self._http = http_server(_make_app(registry, self.scheduler, options))

    def run(self, listening: socket.socket) -> None:
        """Generate in this thread and answer HTTP in another, until `stop` is called and the last response ends."""
        with ThreadPoolExecutor(1) as thread:
            answering = thread.submit(self._http.run, [listening])
            answering.add_done_callback(lambda _: self.scheduler.stop())
            try:
                self.scheduler.run()
            finally:
                self.stop()
            answering.result()

    def stop(self) -> None:
        self._http.should_exit = True


def _make_app(registry: ModelRegistry, scheduler: Scheduler, options: ServerOptions) -> FastAPI:
    app = new_app(options)
    app.include_router(audio_routes(registry, scheduler, options))
    app.include_router(_run_routes(registry.runs))
    app.include_router(data_routes(registry.datasets))

    @app.get("/health")
    async def get_health() -> dict[str, Any]:
        work = {"seconds_made": round(scheduler.seconds_made, 2), "largest_batch": scheduler.largest_batch}
        return {"status": "ok", "requests": scheduler.requests, **work}

    @app.get("/api/contents")
    async def get_contents() -> dict[str, Any]:
        limits = {"characters": MAX_CHARACTERS, "seconds": options.max_duration, "melody_bytes": MAX_MELODY_BYTES}
        return {"runs": list(registry.runs), "datasets": list(registry.datasets), "limits": limits}

    return app


def _run_routes(runs: Mapping[str, RunFolder]) -> APIRouter:
    """For the page's Run view. These routes only read, so a run may still be training."""
    router = APIRouter(prefix="/api/runs/{name}")

    @router.get("")
    def get_run(name: str) -> dict[str, Any]:
        return _describe_run(get_or_404("run", name, runs))

    @router.get("/samples/{step}/{number}/{kind}")
    def get_sample(name: str, step: int, number: int, kind: Literal["generated", "real", "round_trip"]) -> Response:
        run = get_or_404("run", name, runs)
        at_step = run.samples.at(step) if step in run.samples.steps() else []
        sample = next((sample for sample in at_step if sample.number == number), None)
        path: Path | None = sample.path if sample else None
        if sample and kind != "generated":
            path = getattr(run.samples.reference(sample), kind, None)
        if path is None or not path.is_file():
            raise APIError(404, "This run no longer has that sample.")
        return Response(path.read_bytes(), media_type="audio/wav")

    return router


def _describe_run(run: RunFolder) -> dict[str, Any]:
    records = list(run.records())
    train, valid = loss_curves(records)
    drawn = chart(train, valid)
    verdict, worrying = verdict_on(records)
    losses = dict(valid)
    best = run.best()
    return {
        "step": max((record["step"] for record in records), default=0),
        "idle_seconds": time.time() - run.metrics.stat().st_mtime if records else None,
        "verdict": verdict,
        "worrying": worrying,
        "chart": drawn._asdict() if drawn else None,
        "checkpoints": [{"step": step, "loss": losses.get(step), "best": step == best} for step in run.steps()],
        "prompts": [
            {"number": number, "text": text, "has_real": bool(real), "steps": [sample.step for sample in samples]}
            for (number, text, real), samples in samples_by_prompt(run).items()
        ],
    }


def _announce(registry: ModelRegistry, options: ServerOptions, port: int) -> None:
    for name, model in registry.models().items():
        step = model.origin.get("step")
        console.info(f"Model  {name}: {model.makes}" + (f", step {step:,}" if step else ""))
    for name, dataset in registry.datasets.items():
        console.info(f"Data   {name}: " + ("labels, which can be corrected" if dataset.is_editable else "read-only"))
    console.info(f"Serving at {address(options, port)} (for OpenAI's clients, add /v1). Ctrl-C stops it.")
