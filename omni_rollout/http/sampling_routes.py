"""The routes that generate."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fastapi import FastAPI, Request, Response

from omni_rollout.api.failure import SamplingError
from omni_rollout.base.errors import RolloutError
from omni_rollout.http.bodies import (
    BINARY,
    AbortBody,
    GroupBody,
    SampleBody,
    TokenizeBody,
    documented,
    packed_response,
    read_body,
)
from omni_rollout.http.wire import SAFETENSORS
from omni_rollout.pool.pool import RolloutPool
from omni_rollout.routes.faults import Busy, TooLarge, describe
from omni_rollout.routes.images import add_image_route

SAMPLES: dict[int | str, dict[str, Any]] = {
    200: {"description": '{"samples": [...]}, as safetensors if it holds tensors', "content": {SAFETENSORS: BINARY}},
    400: {"description": "The caller's mistake"},
    409: {"description": "Aborted"},
    413: {"description": "Too many bytes or samples"},
    500: {"description": "The retries ran out. The body also has the samples that finished"},
    503: {"description": "The queue is full, or no replica can serve"},
}


class QueueLimit:
    def __init__(self, max_samples: int, max_queued: int) -> None:
        self._max_samples, self._max_queued = min(max_samples, max_queued), max_queued
        self._queued = 0

    @contextlib.contextmanager
    def room_for(self, n: int, settings: dict[str, Any]) -> Iterator[None]:
        # A token request may ask for several completions among its settings.
        count = n * max(1, settings["n"]) if type(settings.get("n")) is int else n
        if count > self._max_samples or type(settings.get("n", 1)) not in (int, type(None)):
            raise TooLarge(f"one request may ask for 1 to {self._max_samples} samples (--max-samples)", "n")
        if self._queued + count > self._max_queued:
            raise Busy(f"the queue holds {self._queued} samples, and has room for {self._max_queued} (--max-queued)")
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count


def add_sampling_routes(app: FastAPI, pool: RolloutPool, queue_limit: QueueLimit) -> None:
    async def roll_out(request: dict[str, Any]) -> list[Any] | SamplingError:
        with queue_limit.room_for(request["n"], request["sampling_params"]):
            return (await pool.generate_groups_async([request], return_exceptions=True))[0]

    async def answer(request: dict[str, Any]) -> Response:
        result = await roll_out(request)
        if isinstance(result, SamplingError):
            status, body = describe(result)
            return await packed_response(body | {"samples": result.samples}, status)
        return await packed_response({"samples": result})

    @app.post("/v1/samples", responses=SAMPLES, **documented(SampleBody))
    async def sample(request: Request) -> Response:
        """One sample."""
        return await answer(dict(await read_body(request, SampleBody), n=1, branch_points=[]))

    @app.post("/v1/groups", responses=SAMPLES, **documented(GroupBody))
    async def group(request: Request) -> Response:
        """`n` samples of one prompt, whose seeds count up from `seed`."""
        return await answer(dict(await read_body(request, GroupBody)))

    @app.post("/v1/tokenize", **documented(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        """The prompt fields of a sample or a group, from text."""
        return await packed_response(await pool.tokenize_async(**dict(await read_body(request, TokenizeBody))))

    @app.post("/v1/abort", **documented(AbortBody))
    async def abort(request: Request) -> dict[str, bool]:
        """End a request. Its caller gets a 409, with the samples that have finished."""
        return {"aborted": await pool.abort_async((await read_body(request, AbortBody)).request_id)}

    async def images(prompt: str, negative_prompt: str | None, settings: dict[str, Any], n: int) -> list[Any]:
        request = await pool.tokenize_async(prompt, negative_prompt)
        result = await roll_out(request | {"sampling_params": settings, "n": n, "branch_points": []})
        if isinstance(result, RolloutError):
            raise result
        return result

    add_image_route(app, images)
