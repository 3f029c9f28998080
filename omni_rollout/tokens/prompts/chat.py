"""Chat messages, before a template sees them. Their media are taken out unread, and only a place is left for each."""

import base64
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm.multimodal.media.base import MediaIO

from omni_rollout.base.errors import NOUNS, InputError

KINDS = ("audio", "video", "image")
HOLDERS = {f"{kind}_{form}": kind for kind in KINDS for form in ("url", "data")}
HOLDERS |= {"image_pil": "image", "input_audio": "audio"}
"""The keys of a part that hold an item. Those that end in `_data` are ours, and hold it as `generate` takes it."""
PLACES = {"image": ("image",), "video": ("video",), "audio": ("audio", "audio_url")}
Fetch = Callable[[str, MediaIO], Any]


class _LeftUnread(MediaIO):
    def load_bytes(self, data: bytes) -> bytes:
        return data

    def load_base64(self, media_type: str, data: str) -> Any:
        files = [base64.b64decode(piece, validate=True) for piece in data.split(",")]
        # vLLM's way to send a video's frames, one a second.
        return (files, {"fps": 1.0}) if media_type.lower() == "video/jpeg" else b"".join(files)

    def load_file(self, filepath: Path) -> bytes:
        return filepath.read_bytes()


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
        for url in (_url(part.get(f"{kind}_url")) for kind in KINDS):
            if url is not None and not may_fetch and not str(url).startswith(("data:", "file:")):
                message = "send media as data: URLs, or set engine_kwargs.vllm_omni.allowed_media_domains"
                raise InputError(f"{url!r:.80} is not fetched: {message}", field)


def take_media(
    messages: Iterable[Mapping[str, Any]], fetch: Fetch
) -> tuple[list[dict[str, Any]], dict[str, list[Any]]]:
    """The messages with a place for each item, and the items of each kind."""
    media: dict[str, list[Any]] = {}

    def place(part: Any) -> Any:
        key = next((key for key in HOLDERS if isinstance(part, Mapping) and part.get(key) is not None), None)
        if key is None:
            return part
        if key == "input_audio":
            item = base64.b64decode(part[key]["data"], validate=True)
        else:
            item = fetch(_url(part[key]), _LeftUnread()) if key.endswith("_url") else part[key]
        media.setdefault(HOLDERS[key], []).append(item)
        return _place(HOLDERS[key])

    def turn(message: Mapping[str, Any]) -> dict[str, Any]:
        is_text = isinstance(content := message.get("content"), str | None)
        return dict(message) if is_text else {**message, "content": [place(part) for part in content or ()]}

    return [turn(message) for message in messages], media


def with_media(messages: Any, media: Mapping[str, Sequence[Any]], usable: Collection[str]) -> list[dict[str, Any]]:
    """Put each item at `<image>`, `<video>`, `<audio>` or a part of that type, or else before the first user's text.

    `usable` are the kinds that the model takes. The marks of any other kind are text.
    """
    _check_shape(messages, "prompt")
    turns = [{**message, "content": _parts(message.get("content"), usable)} for message in messages]
    for kind in (kind for kind in KINDS if kind in usable):
        count, parts = len(media.get(kind, ())), (x for turn in turns for x in turn["content"] if isinstance(x, dict))
        places = [part for part in parts if part.get("type") in (PLACES[kind] if count else (kind,))]
        if not places:
            places = [{} for _ in range(count)]
            next((turn for turn in turns if turn["role"] == "user"), turns[0])["content"][:0] = places
        if len(places) != count:
            hint = "" if count else f". If <{kind}> is meant as text, give the content as a list of parts"
            raise InputError(
                f"has {count} {NOUNS[kind]}, and the prompt has places for {len(places)}{hint}", f"{kind}_data"
            )
        for place, item in zip(places, media.get(kind, ()), strict=True):
            place.clear()
            place[f"{kind}_data"] = item
    # A template may read text in another way than a list of parts.
    return turns if any(media.values()) else [dict(message) for message in messages]


def _place(kind: str) -> dict[str, Any]:
    """vLLM takes an item with an id and no data for one that it has cached, and does not read it."""
    return {"type": f"{kind}_url", f"{kind}_url": None, "uuid": kind}


def _url(held: Any) -> Any:
    return held.get("url") if isinstance(held, Mapping) else held


def _check_shape(messages: Any, field: str) -> None:
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise InputError(f"must be a list of messages, each with a role (got {messages!r:.80})", field)
    if not messages:
        raise InputError("is empty", field)


def _parts(content: Any, kinds: Collection[str]) -> list[Any]:
    if isinstance(content, list | tuple):
        # A table's rows give every part every column.
        return [{k: v for k, v in p.items() if v is not None} if isinstance(p, Mapping) else p for p in content]
    marks = {f"<{kind}>": kind for kind in kinds}
    pieces = filter(None, re.split(f"({'|'.join(marks)})", str(content or "")) if marks else [content])
    return [{"type": marks[piece]} if piece in marks else {"type": "text", "text": piece} for piece in pieces]
