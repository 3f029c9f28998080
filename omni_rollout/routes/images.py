"""OpenAI's `/v1/images/generations`, on whatever can roll out a text."""

import base64
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field

from omni_rollout.base.errors import InputError, UnavailableError
from omni_rollout.base.media import png_bytes, to_image
from omni_rollout.routes.faults import answer_rollout_errors

Generate = Callable[[str, str | None, dict[str, Any], int], Awaitable[list[Any]]]
"""(prompt, negative prompt, sampling settings, n) to n `DiffusionOutput`s."""


class ImageRequest(BaseModel):
    """OpenAI's fields. Any other is a sampling setting."""

    model_config = ConfigDict(extra="allow")

    prompt: str
    negative_prompt: str | None = None
    n: Annotated[int, Field(ge=1, le=10)] = 1
    size: Annotated[str, Field(pattern=r"^(auto|\d{1,5}x\d{1,5})$")] = "auto"
    response_format: Literal["b64_json"] = "b64_json"
    output_format: Literal["png"] = "png"
    model: str | None = None
    user: str | None = None


def add_image_route(app: FastAPI, generate: Generate) -> None:
    answer_rollout_errors(app)

    @app.post("/v1/images/generations")
    async def generate_images(body: ImageRequest) -> dict[str, Any]:
        settings = {**(body.model_extra or {}), "trajectory": False, "logprobs": False, "output_type": "image"}
        if body.size != "auto":
            settings["width"], settings["height"] = map(int, body.size.split("x"))
        samples = await generate(body.prompt, body.negative_prompt, settings, body.n)
        if any(sample.stop_reason != "completed" for sample in samples):
            raise UnavailableError("the request was aborted")
        return {"created": int(time.time()), "data": [{"b64_json": _png(sample)} for sample in samples]}


def _png(sample: Any) -> str:
    pixels = getattr(sample, "diffusion_output", None)
    if pixels is None or pixels.ndim != 3:
        raise InputError("does not make still images", "model")
    return base64.b64encode(png_bytes(to_image(pixels))).decode()
