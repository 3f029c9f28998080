"""The images, clips and videos that a row of a prompt file names or embeds."""

import base64
import binascii
import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni_rollout.base.errors import NOUNS, InputError
from omni_rollout.files.rows import Messages, PromptRow

MOVIES = "mp4|m4v|mov|webm|mkv|avi|mpg|mpeg|wmv|flv|3gp|ts|ogv"
FILE_NAMES = {
    "audio": re.compile(rf"\.(wav|flac|mp3|ogg|oga|opus|aiff|aif|m4a|aac|wma|amr|caf|{MOVIES})\s*$", re.IGNORECASE),
    "video": re.compile(rf"\.(gif|{MOVIES})\s*$", re.IGNORECASE),
}
FRAME_CHOICES = {"fps": 2, "nframes": None, "video_start": 0, "video_end": None}
"""Keys of verl's video entries, each with the value that asks for nothing else than is done."""


def locate_attachment(source: Any, kind: str, folder: Path) -> Path | bytes:
    """`kind` is `image`, `audio` or `video`."""
    if isinstance(source, Mapping):
        if (modality := source.get("modality", kind)) != kind:
            only = "only images are read" if kind == "image" else f"this column is read as {kind}"
            raise InputError(f"has {modality!r:.40} media, and {only}; --{kind}-column '' leaves them")
        if chosen := [key for key, usual in FRAME_CHOICES.items() if source.get(key) not in (None, usual)]:
            remedy = "remove it, and set engine_kwargs.vllm_omni.media_io_kwargs.video.fps for all videos"
            raise InputError(f"the {kind} has its own {chosen[0]!r}, which is not read; {remedy}")
        if kind == "audio" and source.get("array") is not None and not source.get("bytes"):
            return _as_wav(source)
        if held := _held(source, kind):
            return locate_attachment(held, kind, folder)
    if isinstance(source, bytes):
        return source
    remedy = f"if the column holds no input {NOUNS[kind]}, pass --{kind}-column ''"
    if not isinstance(source, str):
        raise InputError(f"the {kind} {source!r:.60} is neither a path nor a file's bytes; {remedy}")
    if source.startswith("data:"):
        try:
            return base64.b64decode(source.partition(",")[2], validate=True)
        except (binascii.Error, ValueError):
            raise InputError(f"the {kind}'s data: URL is not valid base64") from None
    name = source.strip().removeprefix("file://")
    if "://" in name:
        raise InputError(f"the {kind} {name!r:.120} is a URL; download it and give its path, or {remedy}")
    try:
        if (path := folder / Path(name).expanduser()).is_file():
            return path.resolve()
    except (OSError, RuntimeError) as error:
        raise InputError(f"the {kind} {name!r:.120} cannot be read ({error!s:.80}); {remedy}") from None
    if "\\" in name:
        raise InputError(f"the {kind} {name!r:.120} is not a file; write its path with / in place of \\")
    start = f"(paths start from {folder}, unless --image-folder names another folder)"
    raise InputError(f"the {kind} {name!r:.120} is not a file {start}; {remedy}")


def is_file_of(kind: str, source: Any) -> bool:
    """As against a description, which a column called `audio` or `video` may also hold."""
    if isinstance(source, list):
        return any(is_file_of(kind, each) for each in source)
    if isinstance(source, str):
        return source.startswith("data:") or bool(FILE_NAMES[kind].search(source))
    if isinstance(source, Mapping):
        return (kind == "audio" and "array" in source) or is_file_of(kind, _held(source, kind))
    return isinstance(source, bytes)


def parts_of(prompt: Any, kind: str) -> list[Any]:
    """The parts of a chat's messages that carry an item of this kind."""
    contents = [message.get("content") for message in prompt] if isinstance(prompt, list) else []
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part for part in parts if isinstance(part, Mapping) and (part.get(kind) or part.get(f"{kind}_url"))]


def with_places_for_media(row: PromptRow) -> Messages | None:
    """Its chat, with a bare place for each part whose item the row has already located."""
    messages = copy.deepcopy(row.messages)
    for kind in (kind for kind in NOUNS if getattr(row, f"{kind}s")):
        for part in parts_of(messages, kind):
            part.clear()
            part["type"] = kind
    return messages


def _held(source: Mapping[str, Any], kind: str) -> Any:
    return next(filter(None, map(source.get, ("bytes", kind, f"{kind}_url", "path", "url", "uri"))), None)


def _as_wav(clip: Mapping[str, Any]) -> bytes:
    """A decoded clip of a Hugging Face data set. Its `path` is on the machine that made the data set."""
    from omni_rollout.base.audio import UnreadClip, sound_file

    if not isinstance(rate := clip.get("sampling_rate"), int | float):
        raise InputError("the audio has an array, and no sampling_rate")
    samples = UnreadClip((clip["array"], rate), "audio").read_channels(int(rate))
    return sound_file(samples, int(rate), "wav", "pcm_f32le")
