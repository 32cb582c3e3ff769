"""The server of models: its application, and its two threads, for answering clients and for generating."""

import asyncio
import importlib.util
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, FastAPI
from starlette.responses import Response

from audiotrain.checkpoints import history
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.report.page import chart, loss_curves, samples_by_prompt, shown_evaluation, verdict_on
from audiotrain.serve.audio_api import audio_routes
from audiotrain.serve.data_api import data_routes
from audiotrain.serve.options import MAX_CHARACTERS, MAX_UPLOAD_BYTES, ServerOptions
from audiotrain.serve.protocol import (
    APIError,
    address,
    get_or_404,
    http_server,
    is_loopback,
    listen,
    new_app,
    open_port,
)
from audiotrain.serve.registry import ModelRegistry
from audiotrain.serve.scheduler import Scheduler
from audiotrain.text.lexicon import read_lexicon
from audiotrain.utils import console
from audiotrain.utils.errors import UserError


def serve(sources: Sequence[str], options: ServerOptions, load_options: Mapping[str, Any], solver: str | None) -> None:
    """Serve until SIGTERM or Ctrl-C. After that, take no new requests and finish those in progress."""
    # The ports come first, since a model may take minutes to load.
    with listen(options) as listening, listen_for_wyoming(options) as wyoming:
        registry = ModelRegistry(sources, load_options, solver, read_lexicon(options.lexicon))
        if wyoming and not registry.speech_models() and not registry.failures():
            raise UserError("--wyoming serves speech, and no model that you gave makes speech. Give a voice.")
        server = Server(registry, options)

        def on_signal(*_: object) -> None:
            server.stop()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if server.scheduler.requests:
                requests = console.count(server.scheduler.requests, "request")
                console.info(f"Finishing {requests}. Ctrl-C now stops at once.")

        signal.signal(signal.SIGTERM, on_signal)
        signal.signal(signal.SIGINT, on_signal)
        _announce(registry, options, listening, wyoming)
        server.run(listening, wyoming)


def listen_for_wyoming(options: ServerOptions) -> socket.socket | nullcontext[None]:
    host_and_port = options.wyoming_address()
    if host_and_port is None:
        return nullcontext()
    if not importlib.util.find_spec("wyoming"):
        raise UserError('--wyoming needs the wyoming package. Install it: pip install ".[serve]"')
    return open_port(*host_and_port, "address for --wyoming")


class Server:
    def __init__(self, registry: ModelRegistry, options: ServerOptions) -> None:
        self.scheduler = Scheduler(options.max_requests, options.batch_size)
        self._registry = registry
        self._options = options
        self._http = http_server(_make_app(registry, self.scheduler, options), options)

    def run(self, listening: socket.socket, wyoming: socket.socket | None = None) -> None:
        """Generate in this thread and answer clients in another, until `stop` is called and the last response ends."""
        with ThreadPoolExecutor(1) as thread:
            answering = thread.submit(asyncio.run, self._answer(listening, wyoming))
            answering.add_done_callback(lambda _: self.scheduler.stop())
            try:
                self.scheduler.run()
            finally:
                self.stop()
            answering.result()

    async def _answer(self, listening: socket.socket, wyoming: socket.socket | None) -> None:
        servers = [self._http.serve([listening])]
        if wyoming:
            from audiotrain.serve.wyoming_api import WyomingServer

            server = WyomingServer(self._registry, self.scheduler, self._options.idle_timeout)
            servers.append(server.serve(wyoming, should_exit=lambda: self._http.should_exit))
        await asyncio.gather(*servers)

    def stop(self) -> None:
        self._http.should_exit = True


def _make_app(registry: ModelRegistry, scheduler: Scheduler, options: ServerOptions) -> FastAPI:
    app = new_app()
    app.include_router(audio_routes(registry, scheduler, options))
    app.include_router(_run_routes(registry.runs))
    app.include_router(data_routes(registry.datasets))

    @app.get("/health")
    async def get_health() -> dict[str, Any]:
        work = {"seconds_made": round(scheduler.seconds_made, 2), "largest_batch": scheduler.largest_batch}
        return {"status": "ok", "requests": scheduler.requests, **work}

    @app.get("/api/contents")
    async def get_contents() -> dict[str, Any]:
        limits = {"characters": MAX_CHARACTERS, "seconds": options.max_duration, "upload_bytes": MAX_UPLOAD_BYTES}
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
    is_codec = run.read_codec().is_trained
    verdict, worrying = verdict_on(records, is_codec)
    if records and history.validation_metric(records) == history.VALIDATION_ERROR:
        verdict += " A voice's best step is chosen by that error, and not by the loss that is drawn here."
    losses = dict(valid)
    best = run.best()
    return {
        "step": max((record["step"] for record in records), default=0),
        "idle_seconds": time.time() - run.metrics.stat().st_mtime if records else None,
        "is_codec": is_codec,
        "evaluation": shown_evaluation(run),
        "verdict": verdict,
        "worrying": worrying,
        "chart": drawn._asdict() if drawn else None,
        "checkpoints": [{"step": step, "loss": losses.get(step), "best": step == best} for step in run.steps()],
        "prompts": [
            {"number": number, "text": text, "has_real": bool(real), "steps": [sample.step for sample in samples]}
            for (number, text, real), samples in samples_by_prompt(run).items()
        ],
    }


def _announce(
    registry: ModelRegistry, options: ServerOptions, listening: socket.socket, wyoming: socket.socket | None
) -> None:
    for name, model in registry.models().items():
        step = model.origin.get("step")
        console.info(f"Model  {name}: {model.makes}" + (f", step {step:,}" if step else ""))
    for name in registry.codec_runs:
        console.info(f"Codec  {name}: its curves and samples")
    for name, dataset in registry.datasets.items():
        console.info(f"Data   {name}: " + ("labels, which can be corrected" if dataset.is_editable else "read-only"))
    if wyoming:
        host, port = wyoming.getsockname()[:2]
        console.info(f"Wyoming, for Home Assistant, at {address(host, port, 'tcp')}")
        if not is_loopback(host):
            console.warn(
                f"Wyoming has no key and no encryption. Anyone who can reach port {port} can make these voices say "
                "anything, and keep the server busy. Use it only on a network that you trust."
            )
        elif not is_loopback(options.host):
            console.warn(f"Wyoming has no key, so only this machine can use it. --wyoming HOST:{port} lets others in.")
    url = address(options.host, listening.getsockname()[1])
    console.info(f"Serving at {url} (for OpenAI's clients, add /v1). Ctrl-C stops it.")
