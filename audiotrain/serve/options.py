"""The server's options and size limits. The argument parser reads them, so this module imports nothing heavy."""

import math
import re
from dataclasses import dataclass

from audiotrain.utils.errors import UserError

API_KEY_VARIABLE = "AUDIOTRAIN_API_KEY"
MAX_CHARACTERS = 4096  # Of a text, as in OpenAI's API.
MAX_UPLOAD_BYTES = 10_000_000  # Of a melody, or of a recording to change.
MAX_RECORDING_RATE = 192_000
MAX_CONDITION_VALUES = 1_000_000  # The numbers in all of a request's conditions.
MAX_TAKE_SECONDS = 60
MAX_TAKE_BYTES = 25_000_000  # The longest take fits, in 32 bits at 96 kHz.
MAX_BODY_BYTES = 100_000  # Of any request except those for music, and takes.
MAX_MUSIC_BODY_BYTES = MAX_BODY_BYTES + math.ceil(MAX_UPLOAD_BYTES * 4 / 3)  # An upload is in base64.
LOOPBACK = "127.0.0.1"
ORIGIN = re.compile(r"[a-z*][a-z\d+.*-]*://[\w.:*\[\]-]*|\*|null", re.ASCII)
DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
HOST_AND_PORT = re.compile(r"(?:tcp://)?(?:(?P<host>[\w.-]+|\[[\w:.%]+\]):)?(?P<port>[0-9]{1,5})")


@dataclass(frozen=True)
class ServerOptions:
    host: str = LOOPBACK
    port: int = 8000
    api_key: str = ""
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    wyoming: str | None = None  # PORT or HOST:PORT.
    lexicon: str | None = None
    idle_timeout: float = 60.0
    max_requests: int = 32
    batch_size: int = 8
    max_duration: float = 120.0

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise UserError(f"--port must be from 0 to {2**16 - 1}, not {self.port}.")
        for name in ("idle_timeout", "max_requests", "batch_size", "max_duration"):
            if not 0 < getattr(self, name) < math.inf:
                raise UserError(f"--{name.replace('_', '-')} must be above 0, not {getattr(self, name)}.")
        if not (self.api_key.isascii() and self.api_key.isprintable()) or " " in self.api_key:
            raise UserError("The API key goes in a header, so it must be of ASCII letters, digits and marks.")
        if self.allowed_hosts and not self.api_key:
            raise UserError(f"--allow-host lets others in, so it needs a key. Set {API_KEY_VARIABLE}.")
        for origin in map(_as_browsers_send, self.allowed_origins):
            if not ORIGIN.fullmatch(origin):
                raise UserError(
                    f"--allow-origin {origin} is not an origin. Give a scheme, a host and any port, with no path, "
                    "such as http://localhost:3000, app://obsidian.md or chrome-extension://ID."
                )
            # Any site can send the origin null, from a sandboxed frame.
            if ("*" in origin or origin == "null") and not self.api_key:
                raise UserError(
                    f"--allow-origin {origin} lets in pages that you have not named, so it needs a key. "
                    f"Set {API_KEY_VARIABLE}, or name the app's own origin."
                )
        if (wyoming := self.wyoming_address()) and wyoming[1] == self.port != 0:
            raise UserError(f"--wyoming needs a port of its own, and the HTTP API has {self.port}. Give 10200.")

    def allows_origin(self, origin: str) -> bool:
        """Whether `allowed_origins` has the value of an Origin header. There, * stands for any characters."""
        patterns = (re.escape(_as_browsers_send(allowed)).replace(r"\*", ".*") for allowed in self.allowed_origins)
        return any(re.fullmatch(pattern, origin.lower()) for pattern in patterns)

    def wyoming_address(self) -> tuple[str, int] | None:
        """The protocol has no authentication, so its host never follows `host`."""
        if self.wyoming is None:
            return None
        given = HOST_AND_PORT.fullmatch(self.wyoming)
        if not given or int(given["port"]) >= 2**16:
            raise UserError(f"--wyoming takes PORT or HOST:PORT, such as 10200 or 0.0.0.0:10200, not {self.wyoming}.")
        return (given["host"] or LOOPBACK).strip("[]"), int(given["port"])


def _as_browsers_send(origin: str) -> str:
    """An origin that was copied from an address bar may have capitals, a final slash or its scheme's default port."""
    return DEFAULT_PORT.sub(r"\1\2", re.sub(r"(?<!/)/$", "", origin.strip().lower()))
