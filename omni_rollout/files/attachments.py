"""The images and clips that a row of a prompt file names or embeds."""

import base64
import binascii
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni_rollout.base.errors import InputError

SOUND_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".m4a", ".aac")
"""The last two cannot be decoded. They are here to be refused, and not passed over."""


def locate_attachment(source: Any, kind: str, folder: Path) -> Path | bytes:
    """`kind` is `image` or `audio`."""
    if isinstance(source, Mapping):
        if (modality := source.get("modality", kind)) != kind:
            only = "only images are read" if kind == "image" else "this column is read as audio"
            raise InputError(f"has {modality!r:.40} media, and {only}; --{kind}-column '' leaves them")
        if held := _held(source, kind):
            return locate_attachment(held, kind, folder)
    if isinstance(source, bytes):
        return source
    remedy = f"if the column holds no input {'images' if kind == 'image' else 'clips'}, pass --{kind}-column ''"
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
        # Windows has its own separator, and macOS its own form of an accent.
        slashed = name.replace("\\", "/")
        for spelling in (name, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))):
            if (path := folder / Path(spelling).expanduser()).is_file():
                return path.resolve()
    except (OSError, RuntimeError) as error:
        raise InputError(f"the {kind} {name!r:.120} cannot be read ({error!s:.80}); {remedy}") from None
    start = f"(paths start from {folder}, unless --image-folder names another folder)"
    raise InputError(f"the {kind} {name!r:.120} is not a file {start}; {remedy}")


def is_sound(source: Any) -> bool:
    """As against a description of one, which a column called `audio` may also hold."""
    if isinstance(source, list):
        return any(map(is_sound, source))
    if isinstance(source, str):
        return source.startswith("data:") or source.strip().lower().endswith(SOUND_SUFFIXES)
    return isinstance(source, bytes) or (isinstance(source, Mapping) and is_sound(_held(source, "audio")))


def parts_of(prompt: Any, kind: str) -> list[Any]:
    """The parts of a chat's messages that carry an item of this kind."""
    contents = [message.get("content") for message in prompt] if isinstance(prompt, list) else []
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part for part in parts if isinstance(part, Mapping) and (part.get(kind) or part.get(f"{kind}_url"))]


def _held(source: Mapping[str, Any], kind: str) -> Any:
    return next(filter(None, map(source.get, ("bytes", kind, f"{kind}_url", "path", "url", "uri"))), None)
