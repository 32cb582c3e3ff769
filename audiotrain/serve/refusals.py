"""JSON replies that name no local path, and errors in OpenAI's shape."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from audiotrain.utils.errors import UserError, printable, without_local_paths

MAX_MESSAGE = 1000  # Characters. A message may quote a request.
TYPE_OF_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
ADVICE = {
    "base64_decode": " Give a file's content in base64, not its name.",
    "extra_forbidden": " /openapi.json lists the fields, such as input and duration.",
}
HEADERS_OF_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
USERS_TEXT = ("text", "default_caption")  # These fields are sent exactly as the user wrote them.


class PublicJSON(JSONResponse):
    """Every JSON reply of the server, errors included, is of this class."""

    def render(self, content: Any) -> bytes:
        return super().render(without_local_paths(content, USERS_TEXT))


class ErrorDetails(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetails


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = TYPE_OF_STATUS.get(status, "invalid_request_error")
        self.body = ErrorBody(
            error=ErrorDetails(message=_short(message), type=kind, param=param and _short(param), code=code)
        )

    def response(self) -> JSONResponse:
        return PublicJSON(self.body.model_dump(), self.status, HEADERS_OF_STATUS.get(self.status))


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UserError):
        return Refusal(400, " ".join(map(str, error.args)))
    if isinstance(error, RequestValidationError):
        return _invalid(error)
    if isinstance(error, HTTPException):
        advice = " The API is under /v1, and /openapi.json describes it." if error.status_code in (404, 405) else ""
        return Refusal(error.status_code, f"{error.detail}.{advice}")
    return Refusal(500, "The server failed on this request. Its terminal says why.")


def answer_errors(app: FastAPI) -> None:
    async def answer(request: Request, error: Exception) -> JSONResponse:
        return refusal_for(error).response()

    for kind in (Refusal, UserError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, answer)


def _invalid(error: RequestValidationError) -> Refusal:
    fault = error.errors()[0]
    _, *names = fault["loc"]
    if fault["type"] == "json_invalid":
        return Refusal(400, f"The body is not valid JSON at character {names[0]}: {fault['ctx']['error']}.")
    if not names:
        return Refusal(400, "The body must be a JSON object, sent as Content-Type: application/json.")
    return Refusal(400, f"{names[0]}: {fault['msg']}.{ADVICE.get(fault['type'], '')}", param=str(names[0]))


def _short(text: str) -> str:
    return printable(text[:MAX_MESSAGE])
