"""What every request passes first: who may ask, from which page, and how much they may send."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from audiotrain.serve.options import MAX_BODY_BYTES, MAX_MUSIC_BODY_BYTES, ServerOptions
from audiotrain.serve.refusals import Refusal

OPEN_PATHS = ("/", "/health", "/openapi.json")  # With /page/. They tell nothing of what is served.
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


class Guard:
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
        limit = MAX_MUSIC_BODY_BYTES if path == "/v1/audio/music" else MAX_BODY_BYTES
        try:
            self._check_site(path, headers)
            self._check_key(path, headers)
            if int(headers.get("content-length", 0)) > limit:
                raise Refusal(413, _too_large(limit))
        except Refusal as refusal:
            await refusal.response()(scope, receive, send_with_headers)
            return
        await self._app(scope, _limited(receive, limit), send_with_headers)

    def _check_site(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "")
        name = _name_in(f"//{host}")
        allowed = [other.lower() for other in self._options.allowed_hosts]
        # Another site can point its own name at this machine. On a network, where names vary, the key stops that.
        is_open_to_any_name = not is_loopback(self._options.host) and not allowed
        if not (is_open_to_any_name or is_loopback(name) or name in (*allowed, self._options.host)):
            raise Refusal(403, f"This server does not answer to the name {name}. Start it with --allow-host {name}.")

        origin = headers.get("origin")
        if origin is not None:
            is_foreign = origin.partition("://")[2] != host and _name_in(origin) not in allowed
        else:  # A browser sends none for a picture or a player. Any site may link to the page.
            is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and path != "/"
        if is_foreign:
            raise Refusal(403, "Pages of other sites cannot use this server. Call it from their server instead.")

    def _check_key(self, path: str, headers: Headers) -> None:
        key = self._options.api_key
        if not key or path in OPEN_PATHS or path.startswith("/page/"):
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), key.encode()):
            raise Refusal(401, "This server needs its API key, as Authorization: Bearer KEY.", "invalid_api_key")


def _name_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _limited(receive: Receive, limit: int) -> Receive:
    """For a body that states no length."""
    received = 0

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise HTTPException(413, _too_large(limit).rstrip("."))  # FastAPI takes any other for bad JSON.
        return message

    return counting


def _too_large(limit: int) -> str:
    return f"The request is over the limit of {limit:,} bytes. Send a shorter text or a smaller file."
