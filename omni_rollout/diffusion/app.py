"""vllm-omni's OpenAI-style app, with image generation going through the server."""

import uuid
from typing import Any

from fastapi import FastAPI
from vllm_omni.entrypoints.openai.api_server import omni_init_app_state, router

from omni_rollout.base.upstream import module_of
from omni_rollout.routes.images import add_image_route

# Upstream's other routes would generate, sleep or load adapters behind the server's back.
KEPT_ROUTES = {"/health", "/v1/models"}


async def build_image_app(omni: Any, arguments: Any, server: Any) -> FastAPI:
    app = module_of("build_app").build_app(arguments, ("generate",))
    await omni_init_app_state(omni, app.state, arguments)
    app.router.routes[:] = [route for route in router.routes if route.path in KEPT_ROUTES]

    async def generate(prompt: str, negative_prompt: str | None, settings: dict[str, Any], n: int) -> list[Any]:
        request = await server.tokenize(prompt, negative_prompt)
        request |= {"sampling_params": settings, "request_id": uuid.uuid4().hex}
        group = await server.generate_group(**request, n=n, branch_points=())
        return group.samples()

    add_image_route(app, generate)
    return app
