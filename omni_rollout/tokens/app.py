"""A replica's OpenAI-style app. Completions go through the server, and so through its gate."""

import time
from typing import Any

from fastapi import FastAPI

from omni_rollout.api.token_output import TokenOutput
from omni_rollout.base.errors import InputError, UnavailableError
from omni_rollout.tokens.generation.submit import all_or_none
from omni_rollout.tokens.render import Rendered, Renderer
from omni_rollout.tokens.render_app import JsonBody, render_routes


def build_token_app(renderer: Renderer, server: Any) -> FastAPI:
    app = render_routes(renderer)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        await server.check_health()
        return await server.get_status()

    @app.post("/v1/chat/completions")
    async def chat(body: JsonBody) -> Any:
        return await complete([await renderer.render_chat(body)], "chat.completion")

    @app.post("/v1/completions")
    async def completion(body: JsonBody) -> Any:
        return await complete(await renderer.render_completion(body), "text_completion")

    async def complete(requests: list[Rendered], kind: str) -> dict[str, Any]:
        if requests[0]["stream"]:
            raise InputError("is not served over HTTP: call the server's generate_stream", "stream")
        outputs = await all_or_none(
            server.generate(request, request_id=request["request_id"], priority=request["priority"])
            for request in requests
        )
        if any(output.stop_reason == "aborted" for output in outputs):
            raise UnavailableError("the request was aborted")
        samples = [sample for output in outputs for sample in output.samples()]
        read, written = sum(len(r["token_ids"]) for r in requests), sum(len(sample.token_ids) for sample in samples)
        return {
            "id": requests[0]["request_id"],
            "object": kind,
            "created": int(time.time()),
            "model": renderer.model_name,
            "choices": [{"index": index, **_choice(sample, kind)} for index, sample in enumerate(samples)],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    return app


def _choice(sample: TokenOutput, kind: str) -> dict[str, Any]:
    text = sample.extra_fields["text"]
    said = {"text": text} if kind == "text_completion" else {"message": {"role": "assistant", "content": text}}
    finish_reason = sample.extra_fields["finish_reason"]
    return {**said, "finish_reason": finish_reason, "token_ids": sample.token_ids, "log_probs": sample.log_probs}
