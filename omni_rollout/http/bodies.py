"""The request bodies, which may come as JSON or as safetensors, and their OpenAPI description."""

import asyncio
from typing import Any, Literal, TypeVar

from fastapi import Request, Response
from pydantic import Field, PositiveInt

from omni_rollout.base.errors import InputError, TransferFailed
from omni_rollout.base.validation import Strict, parse
from omni_rollout.http.wire import DIGEST, JSON, SAFETENSORS, digest_of, pack, unpack
from omni_rollout.weights.lora_config import LoraSettings

IMAGES = 'A list of encoded images, each {"$bytes": BASE64}, or of tensors. Never a URL or a path.'
CLIPS = 'A list of sound files, each {"$bytes": BASE64}, of 16 kHz waveforms, or of [waveform, rate] pairs.'
VIDEOS = 'A list of video files, each {"$bytes": BASE64}, or of tensors of frames.'
BINARY = {"schema": {"type": "string", "format": "binary", "description": "The JSON is in the metadata, under `json`."}}


class SampleBody(Strict):
    prompt_ids: Any = Field(None, description="Token ids in the model's template, as /v1/tokenize gives them.")
    sampling_params: dict[str, Any] = {}
    request_id: str | None = Field(None, description="What /v1/abort takes.")
    image_data: Any = Field(None, description=IMAGES)
    video_data: Any = Field(None, description=VIDEOS)
    audio_data: Any = Field(None, description=CLIPS)
    mm_processor_kwargs: dict[str, Any] | None = None
    negative_prompt_ids: Any = None
    prompt_mask: Any = None
    extra_prompt_ids: dict[str, Any] | None = None
    negative_extra_prompt_ids: dict[str, Any] | None = None
    priority: int = Field(0, description="Lower goes first.")
    resume_from: Any = Field(None, description="The `partial` of an aborted output.")


class GroupBody(SampleBody):
    n: PositiveInt = 1
    branch_points: list[int] | None = None


class TokenizeBody(Strict):
    prompt: str | list[dict[str, Any]] = Field(description="Text, or chat messages for an autoregressive policy.")
    negative_prompt: str | None = None
    image_data: Any = Field(None, description=IMAGES)
    audio_data: Any = Field(None, description=CLIPS)
    video_data: Any = Field(None, description=VIDEOS)


class AbortBody(Strict):
    request_id: str


class WakeBody(Strict):
    tags: list[Literal["weights", "kv_cache"]] | None = None


class StepBody(Strict):
    global_steps: int


class VersionBody(Strict):
    version: int | None = Field(None, description="The new policy version: one more than the last by default.")


class WeightsBody(VersionBody):
    path: str | None = Field(None, description="A safetensors file or folder inside --weights-dir.")
    tensors: dict[str, Any] | None = Field(None, description="A state dict, in a safetensors body.")
    peft_config: dict[str, Any] | None = None
    adapter: LoraSettings | None = Field(None, description="What our client sends in place of peft_config.")
    component: str | None = Field(None, description="Which transformer it is for, where the model has two.")


B = TypeVar("B", bound=Strict)


def documented(kind: type[Strict]) -> dict[str, Any]:
    """The options of a route that reads its body with `read_body`."""
    return {
        "openapi_extra": {"requestBody": {"content": {JSON: {"schema": kind.model_json_schema()}, SAFETENSORS: BINARY}}}
    }


async def read_body(request: Request, kind: type[B]) -> B:
    body = await request.body()
    digest = request.headers.get(DIGEST, "")
    if digest.startswith("sha-256=") and await asyncio.to_thread(digest_of, body) not in digest:
        raise TransferFailed(f"does not match its {DIGEST}, so it changed on the way", "body", changed_nothing=True)
    values = await asyncio.to_thread(unpack, body, request.headers.get("content-type"))
    if not isinstance(values, dict):
        raise InputError(f"must be an object, not a {type(values).__name__}", "body")
    return parse(kind, values)


async def packed_response(value: Any, status: int = 200) -> Response:
    body, media_type = await asyncio.to_thread(pack, value)
    return Response(body, status, media_type=media_type)


CONTROLS: dict[str, tuple[str, type[Strict] | None]] = {
    "cancel": ("/v1/pause", None),
    "resume": ("/v1/resume", None),
    "sleep": ("/v1/sleep", None),
    "wake_up": ("/v1/wake", WakeBody),
    "reset_prefix_cache": ("/v1/reset_prefix_cache", None),
    "set_global_steps": ("/v1/global_steps", StepBody),
    "remove_lora": ("/v1/remove_lora", VersionBody),
}
"""The pool's methods that are a route as they stand, each with the body that holds its arguments."""
