"""Chat messages, before a template sees them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from omni_rollout.base.errors import InputError

IMAGE_MARK = "<image>"


def check_messages(messages: Any, may_fetch: bool, field: str = "messages") -> None:
    """vLLM would render an empty turn, and fetch any address that a message names."""
    _check_shape(messages, field)
    contents = [message.get("content") for message in messages]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    texts += [content or "" for content in contents if not isinstance(content, list)]
    if all(isinstance(text, str) and not text.strip() for text in texts):
        raise InputError("is empty", field)
    for part in (part for part in parts if isinstance(part, Mapping)):
        for key in ("image_url", "video_url", "audio_url"):
            url = part[key].get("url") if isinstance(part.get(key), Mapping) else part.get(key)
            if url is not None and not may_fetch and not str(url).startswith(("data:", "file:")):
                message = "send media as data: URLs, or set engine_kwargs.vllm_omni.allowed_media_domains"
                raise InputError(f"{url!r:.80} is not fetched: {message}", field)


def with_images(messages: Any, images: Sequence[Any]) -> list[dict[str, Any]]:
    """Put the images where `<image>` or a bare image part stands, or else at the start of the first user's turn."""
    _check_shape(messages, "prompt")
    if not images:
        return [dict(message) for message in messages]
    turns = [{**message, "content": _parts(message.get("content"))} for message in messages]
    places = [part for turn in turns for part in turn["content"] if part == {"type": "image"}]
    if not places:
        places = [{} for _ in images]
        next((turn for turn in turns if turn["role"] == "user"), turns[0])["content"][:0] = places
    if len(places) != len(images):
        raise InputError(f"has {len(images)} images, and the prompt has places for {len(places)}", "image_data")
    for place, image in zip(places, images, strict=True):
        place.update(type="image_pil", image_pil=image)
    return turns


def _check_shape(messages: Any, field: str) -> None:
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise InputError(f"must be a list of messages, each with a role (got {messages!r:.80})", field)
    if not messages:
        raise InputError("is empty", field)


def _parts(content: Any) -> list[Any]:
    if isinstance(content, list | tuple):
        # A table's rows give every part every column.
        return [{k: v for k, v in p.items() if v is not None} if isinstance(p, Mapping) else p for p in content]
    pieces = filter(None, re.split(f"({IMAGE_MARK})", str(content or "")))
    return [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]
