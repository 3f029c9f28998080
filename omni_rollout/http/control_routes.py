"""The routes that change the pool or report on it."""

import asyncio
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from omni_rollout.base.errors import InputError
from omni_rollout.base.validation import Strict
from omni_rollout.http.bodies import CONTROLS, WeightsBody, documented, read_body
from omni_rollout.http.weight_paths import confine
from omni_rollout.pool.pool import RolloutPool
from omni_rollout.weights.manifest import HeldWeights


def add_control_routes(app: FastAPI, pool: RolloutPool, weights_dir: Path | None) -> None:
    for method, (route, kind) in CONTROLS.items():
        _add_control(app, pool, method, route, kind)

    @app.post("/v1/weights", **documented(WeightsBody))
    async def update_weights(request: Request) -> dict[str, Any]:
        """Load full weights or an adapter into every replica, or into none."""
        body = await read_body(request, WeightsBody)
        if (body.path is None) == (body.tensors is None):
            raise InputError("must have either a path or tensors", "body")
        weights = body.tensors if body.path is None else await asyncio.to_thread(confine, body.path, weights_dir)
        adapter = body.adapter or body.peft_config
        return dict(await pool.update_weights_async(weights, adapter, body.version, body.component))

    @app.get("/v1/weights")
    async def describe_weights() -> HeldWeights:
        """The dtype, and a checksum of each base tensor that the replicas hold."""
        return await pool.describe_weights_async()


def _add_control(app: FastAPI, pool: RolloutPool, method: str, route: str, kind: type[Strict] | None) -> None:
    act = getattr(pool, f"{method}_async")

    @app.post(route, name=method, description=act.__doc__, **documented(kind) if kind else {})
    async def control(request: Request) -> dict[str, Any]:
        report = await act(**dict(await read_body(request, kind)) if kind else {})
        return dict(report or await pool.status_async())


def add_report_routes(app: FastAPI, pool: RolloutPool) -> None:
    @app.get("/health", responses={503: {"description": "No replica is up"}})
    async def health() -> Response:
        """It needs no key, and so tells only the state."""
        status = await pool.status_async()
        return JSONResponse({"state": status["state"]}, 200 if status["replicas_ready"] else 503)

    @app.get("/v1/status")
    async def status() -> dict[str, Any]:
        return await pool.status_async()

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": pool.model, "object": "model", "created": 0, "owned_by": "omni-rollout"}
        return {"object": "list", "data": [model]}

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(await pool.prometheus_async(), media_type=CONTENT_TYPE_LATEST)
