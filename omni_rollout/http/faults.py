"""The project's errors as HTTP answers."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from omni_rollout.errors import InputError, RolloutError, UnavailableError, WeightSyncError

STATUS = {InputError: 400, WeightSyncError: 422, UnavailableError: 503, RolloutError: 500}


def answer_rollout_errors(app: FastAPI) -> None:
    """In the shape of OpenAI's errors."""

    @app.exception_handler(RolloutError)
    async def answer(_: Request, error: RolloutError) -> JSONResponse:
        kind, status = next(item for item in STATUS.items() if isinstance(error, item[0]))
        return JSONResponse({"error": {"message": str(error), "type": kind.__name__, "param": error.field}}, status)
