"""What `serve` and `record` share: errors in OpenAI's format, access control, the socket and the web page."""

import ipaddress
import secrets
import socket
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from audiotrain import __version__
from audiotrain.serve.options import (
    API_KEY_VARIABLE,
    MAX_BODY_BYTES,
    MAX_MUSIC_BODY_BYTES,
    MAX_TAKE_BYTES,
    ServerOptions,
)
from audiotrain.utils.errors import UserError, listing, printable, suggest, without_local_paths

MAX_MESSAGE = 1000  # Characters. A message may quote a request.
MAX_QUOTED_NAME = 200
TYPE_OF_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
ADVICE = {
    "base64_decode": " Give a file's content in base64, not its name.",
    "extra_forbidden": " /openapi.json lists the fields, such as input and duration.",
}
HEADERS_OF_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
USERS_TEXT = ("text", "default_caption", "command")  # These fields are sent exactly as the user wrote them.

Item = TypeVar("Item")


class PublicJSON(JSONResponse):
    """Every JSON reply of the server, errors included, is of this class, which removes local paths."""

    def render(self, content: Any) -> bytes:
        return super().render(without_local_paths(content, USERS_TEXT))


class ErrorDetails(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetails


class APIError(Exception):
    """An error with its HTTP status. `param` names the request's field that is at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = TYPE_OF_STATUS.get(status, "invalid_request_error")
        message, param = printable(message[:MAX_MESSAGE]), param and printable(param[:MAX_MESSAGE])
        self.body = ErrorBody(error=ErrorDetails(message=message, type=kind, param=param, code=code))

    def response(self) -> JSONResponse:
        return PublicJSON(self.body.model_dump(), self.status, HEADERS_OF_STATUS.get(self.status))


def not_found(kind: str, name: str, known: Collection[str], code: str | None = None) -> APIError:
    hint = suggest(name, known) if len(name) < MAX_QUOTED_NAME else ""
    message = f"There is no {kind} {name[:MAX_QUOTED_NAME]}.{hint} There are: {listing(known) or 'none'}."
    code = code or f"{kind}_not_found"
    return APIError(404, message, code, "model" if code == "model_not_found" else None)


def get_or_404(kind: str, name: str, items: Mapping[str, Item]) -> Item:
    if name not in items:
        raise not_found(kind, name, items)
    return items[name]


def to_api_error(error: Exception) -> APIError:
    """What the client is told of an error. An unexpected error's details stay on the server."""
    if isinstance(error, APIError):
        return error
    if isinstance(error, UserError):
        return APIError(400, " ".join(map(str, error.args)))
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        _, *names = fault["loc"]
        if fault["type"] == "json_invalid":
            return APIError(400, f"The body is not valid JSON at character {names[0]}: {fault['ctx']['error']}.")
        if not names:
            return APIError(400, "The body must be a JSON object, sent as Content-Type: application/json.")
        return APIError(400, f"{names[0]}: {fault['msg']}.{ADVICE.get(fault['type'], '')}", param=str(names[0]))
    if isinstance(error, HTTPException):
        advice = " The API is under /v1, and /openapi.json describes it." if error.status_code in (404, 405) else ""
        return APIError(error.status_code, f"{error.detail}.{advice}")
    return APIError(500, "The server failed on this request. Its terminal says why.")


# Access control

PUBLIC_PATHS = ("/", "/health", "/openapi.json")  # These and /page/ need no key: they name nothing that is served.
BODY_LIMITS = {"/v1/audio/music": MAX_MUSIC_BODY_BYTES, "/api/record/takes": MAX_TAKE_BYTES}
RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; media-src blob:; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class AccessControl:
    """Middleware that checks each request's host, origin, API key and size, and adds the security headers."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._options = options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(RESPONSE_HEADERS)
            await send(message)

        path = scope["path"]
        headers = Headers(scope=scope)
        limit = BODY_LIMITS.get(path, MAX_BODY_BYTES)
        try:
            self._check_host_and_origin(path, headers)
            self._check_key(path, headers)
            if int(headers.get("content-length", 0)) > limit:
                raise APIError(413, _too_large(limit))
        except APIError as error:
            await error.response()(scope, receive, send_with_headers)
            return
        await self._app(scope, _with_size_limit(receive, limit), send_with_headers)

    def _check_host_and_origin(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "")
        name = _hostname(f"//{host}")
        allowed = [other.lower() for other in self._options.allowed_hosts]
        # DNS rebinding: another site can point its name at this machine. On a network, the API key stops that.
        is_open_to_any_name = not is_loopback(self._options.host) and not allowed
        if not (is_open_to_any_name or is_loopback(name) or name in (*allowed, self._options.host)):
            raise APIError(403, f"This server does not answer to the name {name}. Start it with --allow-host {name}.")

        origin = headers.get("origin")
        if origin is not None:
            is_foreign = origin.partition("://")[2] != host and _hostname(origin) not in allowed
        else:  # A browser sends no Origin for an image or an audio element. Any site may link to the page.
            is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and path != "/"
        if is_foreign:
            raise APIError(403, "Pages of other sites cannot use this server. Call it from their server instead.")

    def _check_key(self, path: str, headers: Headers) -> None:
        key = self._options.api_key
        if not key or path in PUBLIC_PATHS or path.startswith("/page/"):
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), key.encode()):
            raise APIError(401, "This server needs its API key, as Authorization: Bearer KEY.", "invalid_api_key")


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _with_size_limit(receive: Receive, limit: int) -> Receive:
    """Count the bytes as they arrive, since a chunked body has no Content-Length."""
    received = 0

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:
            # FastAPI reports any other kind of exception here as invalid JSON.
            raise HTTPException(413, _too_large(limit).rstrip("."))
        return message

    return counting


def _too_large(limit: int) -> str:
    return f"The request is over the limit of {limit:,} bytes. Send a shorter text or a smaller file."


# Starting a server

PAGE = Path(__file__).with_name("page")
SHUTDOWN_SECONDS = 300  # After a signal. A client that has stopped reading must not keep the server alive for ever.


def new_app(options: ServerOptions) -> FastAPI:
    """An application with the web page, access control and error handlers, and no other routes."""
    # FastAPI's own documentation pages load their scripts from another site.
    app = FastAPI(
        title="audiotrain", version=__version__, docs_url=None, redoc_url=None, default_response_class=PublicJSON
    )
    app.add_middleware(AccessControl, options=options)
    app.mount("/page", StaticFiles(directory=PAGE))

    @app.get("/", include_in_schema=False)
    async def get_page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    async def answer(request: Request, error: Exception) -> JSONResponse:
        return to_api_error(error).response()

    for kind in (APIError, UserError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, answer)
    return app


def http_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS, ws="none")
    return uvicorn.Server(config)


def listen(options: ServerOptions) -> socket.socket:
    if not (is_loopback(options.host) or options.api_key):
        raise UserError(
            f"--host {options.host} lets other machines in, so it needs a key. "
            f"Set {API_KEY_VARIABLE} to a long secret, or give --api-key."
        )
    # asyncio sets TCP_NODELAY, which sends small chunks at once, only if the protocol is named.
    listening = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    if sys.platform != "win32":  # This allows a quick restart, but on Windows it lets two servers share a port.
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


def address(options: ServerOptions, port: int) -> str:
    host = f"[{options.host}]" if ":" in options.host else options.host
    return f"http://{host}:{port}"
