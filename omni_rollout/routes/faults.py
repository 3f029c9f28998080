"""The project's errors as HTTP answers, in the shape of OpenAI's, and back."""

import json
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response

from omni_rollout.api.failure import STATUSES, Aborted, BadReply, SamplingError
from omni_rollout.base.errors import EngineError, InputError, RolloutError, UnavailableError, WeightSyncError


class Busy(UnavailableError):
    """The queue is full. Nothing was tried, so the same request may simply come again."""


class TooLarge(InputError):
    """A request passes one of the service's limits."""


class BodyTimeout(UnavailableError):
    """A body stopped before its end."""


class Unauthorized(InputError):
    """The API key is missing or wrong."""


class NotFoundError(InputError):
    """The model that a request names is not served. OpenAI's clients expect this name."""


class Forbidden(InputError):
    """The service was not started with leave to do this."""


STATUS = {
    TooLarge: 413,
    Unauthorized: 401,
    Forbidden: 403,
    NotFoundError: 404,
    InputError: 400,
    Aborted: 409,
    WeightSyncError: 422,
    BodyTimeout: 408,
    Busy: 503,
    UnavailableError: 503,
    BadReply: 500,
    RolloutError: 500,
}
RETRY_AFTER_SECONDS = 1


def describe(error: RolloutError) -> tuple[int, dict[str, Any]]:
    """The status code and the body."""
    actual, message, details = type(error), str(error), {}
    if isinstance(error, SamplingError):
        failure = error.failures[0]
        actual = next(kind for kind, status in STATUSES.items() if status == failure.status)
        message, details = failure.cause, {"failure": asdict(failure), "context": error.context}
    kind, status = next(item for item in STATUS.items() if issubclass(actual, item[0]))
    return status, {"error": {"message": message, "type": kind.__name__, "param": error.field, **details}}


def error_response(error: RolloutError) -> Response:
    status, body = describe(error)
    headers = {
        401: {"WWW-Authenticate": "Bearer"},
        408: {"Connection": "close"},
        503: {"Retry-After": str(RETRY_AFTER_SECONDS)},
    }
    # As ASCII, since a message may quote text that has no UTF-8 form.
    return Response(json.dumps(body), status, headers.get(status), "application/json")


def read_error(status: int, body: Any) -> RolloutError:
    """The inverse of `describe`. A proxy's answer has only its status code to go by."""
    error = body.get("error") if isinstance(body, dict) else None
    kinds = {kind.__name__: kind for kind in STATUS} | {RolloutError.__name__: EngineError}
    if isinstance(error, dict) and error.get("type") in kinds:
        field = error.get("param")
        read = kinds[error["type"]](str(error.get("message")).removeprefix(f"{field}: "), field)
        read.attempts = (error.get("failure") or {}).get("attempts")
        return read
    is_passing = status >= 500 or status in (408, 429)
    return (UnavailableError if is_passing else InputError)(f"the server answered {status}: {body!r:.200}")


def answer_rollout_errors(app: FastAPI) -> None:
    @app.exception_handler(RolloutError)
    async def answer(_: Request, error: RolloutError) -> Response:
        return error_response(error)
