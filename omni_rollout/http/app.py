"""The HTTP service of a pool."""

import importlib.metadata
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from omni_rollout.base.errors import InputError
from omni_rollout.http.control_routes import add_control_routes, add_report_routes
from omni_rollout.http.sampling_routes import QueueLimit, add_sampling_routes
from omni_rollout.pool.pool import RolloutPool
from omni_rollout.routes.faults import answer_rollout_errors, error_response


def build_pool_app(pool: RolloutPool, weights_dir: Path | None, max_samples: int, max_queued: int) -> FastAPI:
    """It has no key and no limit on a body: `Service` puts a `Guard` before it."""
    # FastAPI's documentation pages would load scripts from another site.
    app = FastAPI(
        title="omni-rollout", version=importlib.metadata.version("omni-rollout"), docs_url=None, redoc_url=None
    )
    answer_rollout_errors(app)
    add_sampling_routes(app, pool, QueueLimit(max_samples, max_queued))
    add_control_routes(app, pool, weights_dir)
    add_report_routes(app, pool)

    @app.exception_handler(RequestValidationError)
    async def refuse(_: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]
        return error_response(InputError(fault["msg"], ".".join(map(str, fault["loc"])).removeprefix("body.")))

    return app
