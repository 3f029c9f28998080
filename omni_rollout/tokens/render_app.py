"""Rendering with no engine: as an HTTP app, and as a function."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import Body, FastAPI
from fastapi.responses import JSONResponse

from omni_rollout.routes.faults import answer_rollout_errors
from omni_rollout.tokens.render import Renderer

JsonBody = Annotated[dict[str, Any], Body()]


def build_render_app(config: Any, model_config: Any) -> FastAPI:
    """vLLM's two `/render` routes, for a server that has these configs."""
    app = render_routes(Renderer.open(config, model_config))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"state": "serving"}

    return app


def render(request: Any, config: Any, model_config: Any) -> Any:
    """What the routes would answer. This loads the processor: for many requests, keep a `Renderer.open`."""
    renderer = Renderer.open(config, model_config)
    # On a thread, since the caller's may have an event loop already.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, renderer.render(request)).result()


def render_routes(renderer: Renderer) -> FastAPI:
    app = FastAPI(title="omni-rollout")
    answer_rollout_errors(app)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": renderer.model_name, "object": "model", "owned_by": "omni-rollout"}]}

    @app.post("/v1/chat/completions/render")
    async def render_chat(body: JsonBody) -> JSONResponse:
        return JSONResponse(await renderer.render_chat(body))

    @app.post("/v1/completions/render")
    async def render_completion(body: JsonBody) -> JSONResponse:
        return JSONResponse(await renderer.render_completion(body))

    return app
