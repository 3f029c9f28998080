"""Chat messages, before a template sees them."""

import base64
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from omni_rollout.base.audio import SAMPLE_RATE, flac_bytes
from omni_rollout.base.errors import InputError

PLACES = {"image": ("image",), "audio": ("audio", "audio_url")}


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


def with_media(messages: Any, images: Sequence[Any], clips: int = 0) -> list[dict[str, Any]]:
    """Put each item where `<image>`, `<audio>` or a part of that type stands, or else before the first user's text."""
    _check_shape(messages, "prompt")
    # A template needs only a clip's place.
    media = {"audio": [_silent_part()] * clips, "image": [{"type": "image_pil", "image_pil": x} for x in images]}
    if not (kinds := [kind for kind in media if media[kind]]):
        return [dict(message) for message in messages]
    turns = [{**message, "content": _parts(message.get("content"), kinds)} for message in messages]
    for kind in kinds:
        parts = (part for turn in turns for part in turn["content"] if isinstance(part, dict))
        places = [part for part in parts if part.get("type") in PLACES[kind]]
        if not places:
            places = [{} for _ in media[kind]]
            next((turn for turn in turns if turn["role"] == "user"), turns[0])["content"][:0] = places
        if len(places) != len(media[kind]):
            found = f"has {len(media[kind])} {'images' if kind == 'image' else 'clips'}"
            raise InputError(f"{found}, and the prompt has places for {len(places)}", f"{kind}_data")
        for place, part in zip(places, media[kind], strict=True):
            place.clear()
            place.update(part)
    return turns


@functools.cache
def _silent_part() -> dict[str, Any]:
    silence = flac_bytes(np.zeros(SAMPLE_RATE), SAMPLE_RATE)
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(silence).decode(), "format": "flac"}}


def _check_shape(messages: Any, field: str) -> None:
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise InputError(f"must be a list of messages, each with a role (got {messages!r:.80})", field)
    if not messages:
        raise InputError("is empty", field)


def _parts(content: Any, kinds: list[str]) -> list[Any]:
    if isinstance(content, list | tuple):
        # A table's rows give every part every column.
        return [{k: v for k, v in p.items() if v is not None} if isinstance(p, Mapping) else p for p in content]
    marks = {f"<{kind}>": kind for kind in kinds}
    pieces = filter(None, re.split(f"({'|'.join(marks)})", str(content or "")))
    return [{"type": marks[piece]} if piece in marks else {"type": "text", "text": piece} for piece in pieces]
