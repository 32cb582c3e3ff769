"""Putting the routes together, and running them until a signal comes."""

import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

from audiotrain import __version__
from audiotrain.serve.audio_routes import audio_routes
from audiotrain.serve.data_routes import data_routes
from audiotrain.serve.guard import Guard, is_loopback
from audiotrain.serve.options import API_KEY_VARIABLE, MAX_CHARACTERS, MAX_MELODY_BYTES, ServerOptions
from audiotrain.serve.refusals import PublicJSON, answer_errors
from audiotrain.serve.run_routes import run_routes
from audiotrain.serve.scheduler import Scheduler
from audiotrain.serve.shelf import ModelRegistry
from audiotrain.utils import console
from audiotrain.utils.errors import UserError

PAGE = Path(__file__).with_name("page")
DRAINING_SECONDS = 300  # After a signal. A listener who has stopped reading must not keep it alive for ever.


def serve(sources: Sequence[str], options: ServerOptions, load_options: Mapping[str, Any], solver: str | None) -> None:
    """Until SIGTERM or Ctrl-C, after which it takes no new request and finishes those that it has."""
    with _bound(options) as listening:  # First, since a model may take minutes to load.
        shelf = ModelRegistry(sources, load_options, solver)
        scheduler = Scheduler(options.max_requests, options.batch_size)
        app = make_app(shelf, scheduler, options)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=DRAINING_SECONDS, ws="none")
        server = uvicorn.Server(config)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, partial(_wind_down, server, scheduler))
        _announce(shelf, options, listening.getsockname()[1])
        with ThreadPoolExecutor(1) as thread:
            answering = thread.submit(server.run, [listening])
            answering.add_done_callback(lambda _: scheduler.stop())
            try:
                scheduler.work()
            finally:
                server.should_exit = True
            answering.result()


def _wind_down(server: uvicorn.Server, scheduler: Scheduler, *_: object) -> None:
    server.should_exit = True
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if scheduler.requests:
        console.info(f"Finishing {console.count(scheduler.requests, 'request')}. Ctrl-C now stops at once.")


def make_app(shelf: ModelRegistry, scheduler: Scheduler, options: ServerOptions) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from another site.
    app = FastAPI(
        title="audiotrain", version=__version__, docs_url=None, redoc_url=None, default_response_class=PublicJSON
    )
    app.add_middleware(Guard, options=options)
    answer_errors(app)
    for router in (audio_routes(shelf, scheduler, options), run_routes(shelf), data_routes(shelf)):
        app.include_router(router)
    app.mount("/page", StaticFiles(directory=PAGE))

    @app.get("/", include_in_schema=False)
    async def get_page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    @app.get("/health")
    async def get_health() -> dict[str, Any]:
        work = {"seconds_made": round(scheduler.seconds_made, 2), "largest_batch": scheduler.largest_batch}
        return {"status": "ok", "requests": scheduler.requests, **work}

    @app.get("/api/contents")
    async def get_contents() -> dict[str, Any]:
        limits = {"characters": MAX_CHARACTERS, "seconds": options.max_duration, "melody_bytes": MAX_MELODY_BYTES}
        return {"runs": list(shelf.runs), "datasets": list(shelf.datasets), "limits": limits}

    return app


def _bound(options: ServerOptions) -> socket.socket:
    if not (is_loopback(options.host) or options.api_key):
        raise UserError(
            f"--host {options.host} lets other machines in, so it needs a key. "
            f"Set {API_KEY_VARIABLE} to a long secret, or give --api-key."
        )
    # With the protocol named, asyncio sends small chunks at once.
    listening = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    if sys.platform != "win32":  # It allows a quick restart. On Windows it would let two servers share the port.
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listening.bind((options.host, options.port))
        listening.listen(socket.SOMAXCONN)  # Until a socket listens, another server can bind the same port.
    except OSError as error:
        listening.close()
        raise UserError(
            f"Cannot listen on {options.host}, port {options.port}: {error.strerror}. Choose another --port or --host."
        ) from error
    return listening


def _announce(shelf: ModelRegistry, options: ServerOptions, port: int) -> None:
    for name, model in shelf.models().items():
        step = model.origin.get("step")
        console.info(f"Model  {name}: {model.makes}" + (f", step {step:,}" if step else ""))
    for name, dataset in shelf.datasets.items():
        console.info(f"Data   {name}: " + ("labels, which can be corrected" if dataset.is_editable else "read-only"))
    host = f"[{options.host}]" if ":" in options.host else options.host
    console.info(f"Serving at http://{host}:{port} (for OpenAI's clients, add /v1). Ctrl-C stops it.")
