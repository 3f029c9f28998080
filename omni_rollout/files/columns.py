"""Which column holds what, and one record as a `PromptRow`."""

import base64
import datetime
import functools
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omni_rollout.base.errors import NOUNS, InputError, did_you_mean
from omni_rollout.files.attachments import is_file_of, locate_attachment, parts_of
from omni_rollout.files.rows import Messages, PromptOptions, PromptRow

MAX_PROMPT_CHARS = 100_000
# In each list the first name wins over the others, which are equals.
PROMPT_NAMES = (
    "prompt",
    *("prompts", "text", "caption", "instruction", "question", "messages"),
    *("prompttext", "textprompt", "positiveprompt"),
)
NEGATIVE_NAMES = ("negativeprompt", "negativeprompts", "negative", "negprompt")
IMAGE_NAMES = ("images", "image", "imagepath", "imagepaths", "inputimage", "sourceimage", "conditionimage")
RECORDING_NAMES = {
    "audio": ("audios", "audio", "audiopath", "audiopaths", "audiofile", "audiofilepath", "sound", "wav"),
    "video": ("videos", "video", "videopath", "videopaths", "videofile", "videofilepath"),
}


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that the prompt 1.50 does not become 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A column's name without case, spaces or separators."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", name).casefold()


def prompt_names(options: PromptOptions) -> tuple[str, ...]:
    return (fold(options.column),) if options.column else PROMPT_NAMES


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.replace("\u200b", "").strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def no_prompt_column(keys: Iterable[str], wanted: str | None) -> InputError:
    keys = list(keys)
    listed = ", ".join(f"{key!r:.40}" for key in keys[:12])
    if wanted:
        return InputError(f"no column {wanted!r} among {listed}{did_you_mean(wanted, keys)}")
    return InputError(f"no prompt column among {listed}; name it with --column")


class RowMaker:
    """Turns the records of one file into rows. The first record decides which column holds the prompt."""

    def __init__(self, folder: Path, options: PromptOptions) -> None:
        self._folder = folder
        self._options = options
        self._column = options.column
        self._recordings = {"audio": options.audio_column, "video": options.video_column}
        self._unseen = {x for x in (options.negative_column, options.image_column, *self._recordings.values()) if x}

    def make(self, record: Any) -> PromptRow | None:
        """None for a row that is to be passed over."""
        if not isinstance(record, Mapping):
            record = {self._column or "prompt": record}
        if all(is_blank(value) for value in record.values()):
            return None
        rest = dict(record)
        key = _find(rest, self._column, PROMPT_NAMES, "--column")
        if key is None and not (self._options.skip_empty and self._column):
            raise no_prompt_column(rest, self._column)
        value = None if key is None else rest.pop(key)
        self._column = self._column or key
        negative = self._take(rest, self._options.negative_column, NEGATIVE_NAMES, "--negative-column")
        sources = self._take(rest, self._options.image_column, IMAGE_NAMES, "--image-column")
        cells = {kind: self._take_recordings(rest, kind) for kind, name in self._recordings.items() if name != ""}
        cells = {"image": sources} | cells
        for kind in cells:
            if cells[kind] is None and getattr(self._options, f"{kind}_column") is None:
                cells[kind] = _take_listed(rest, kind)

        prompt, messages = _text_of(value, "the prompt")
        if prompt is None or is_blank(prompt):
            if self._options.skip_empty:
                return None
            raise InputError("the prompt is empty; pass --skip-empty to leave such rows out")
        negative_prompt, negative_messages = _text_of(negative, "the negative prompt")
        media = {kind: self._attachments(cell, value, kind) for kind, cell in cells.items()}
        for kind, files in media.items():
            if not files and self._misses(kind, record, prompt, messages):
                remedy = f"name the column with --{kind}-column, or pass --{kind}-column '' if the marker is text"
                raise InputError(f"the prompt has <{kind}>, and the row has no {NOUNS[kind]}; {remedy}")
            if files and messages:
                prompt = prompt.replace(f"<{kind}>", "")
        if negative_prompt:
            # A lone space is Qwen-Image's usual negative prompt.
            negative_prompt = negative_prompt.strip() or negative_prompt
        named = {f"{kind}s": files for kind, files in media.items()}
        return PromptRow(prompt.strip(), negative_prompt, messages, negative_messages, extra=json_safe(rest), **named)

    def finish(self) -> None:
        """Refuse a column that an option named and that no record had."""
        if self._unseen:
            raise InputError(f"has no column {min(self._unseen)!r}")

    def _misses(self, kind: str, record: Mapping[str, Any], prompt: str, messages: Messages | None) -> bool:
        """A marker stands for a medium in a chat's plain text, and beside a column for that medium."""
        if (column := getattr(self._options, f"{kind}_column")) == "":
            return False
        if messages:
            return any(isinstance(text := turn.get("content"), str) and f"<{kind}>" in text for turn in messages)
        names = (fold(column),) if column else RECORDING_NAMES.get(kind, IMAGE_NAMES)
        return f"<{kind}>" in prompt and any(fold(key) in names for key in record)

    def _take(self, record: dict[str, Any], given: str | None, names: tuple[str, ...], option: str) -> Any:
        key = None if given == "" else _find(record, given, names, option)
        if key is None:
            return None
        self._unseen -= {given}
        return record.pop(key)

    def _take_recordings(self, record: dict[str, Any], kind: str) -> Any:
        names, option = RECORDING_NAMES[kind], f"--{kind}-column"
        if self._recordings[kind] is not None:
            return self._take(record, self._recordings[kind], names, option)
        key = _find({key: value for key, value in record.items() if is_file_of(kind, value)}, None, names, option)
        return None if key is None else record.pop(key)

    def _attachments(self, cell: Any, prompt: Any, kind: str) -> tuple[Path | bytes, ...]:
        sources = [source for source in (cell if isinstance(cell, list) else [cell]) if not is_blank(source)]
        return tuple(locate_attachment(source, kind, self._folder) for source in sources or parts_of(prompt, kind))


def json_safe(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int) else str(value)


def _find(record: Mapping[str, Any], given: str | None, names: tuple[str, ...], option: str) -> str | None:
    if given in record:
        return given
    for wanted in [(fold(given),)] if given else [names[:1], names]:
        found = [key for key in record if fold(key) in wanted]
        if len(found) > 1:
            raise InputError(f"{' and '.join(map(repr, found))} could each be the column; choose one with {option}")
        if found:
            return found[0]
    return None


def _text_of(value: Any, what: str) -> tuple[str | None, Messages | None]:
    messages = None
    if not isinstance(value, str) and is_blank(value):
        return None, None
    if isinstance(value, list) and all(isinstance(item, Mapping) and "role" in item for item in value):
        messages = json_safe(value)
        turns = [message.get("content") for message in value if message["role"] == "user"]
        if not turns:
            raise InputError(f"{what} is a chat without a user message")
        value = turns[-1] or ""
        if isinstance(value, list):
            parts = (part.get("text") if isinstance(part, Mapping) else part for part in value)
            value = "".join(str(part) for part in parts if part is not None)
    if isinstance(value, list | Mapping):
        raise InputError(f"{what} must be text or chat messages with a role and a content, not {value!r:.60}")
    try:
        text = value.decode() if isinstance(value, bytes) else str(value).lower() if type(value) is bool else str(value)
        text.encode()
    except UnicodeError:
        raise InputError(f"{what} is not valid Unicode: {value!r:.60}") from None
    if len(text) > MAX_PROMPT_CHARS:
        raise InputError(f"{what} has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARS:,}")
    return text, messages


def _take_listed(record: dict[str, Any], kind: str) -> list[Any]:
    """From UniRL's list of media. Any other `media` column is the user's own."""
    items = record["media"] if isinstance(record.get("media"), list) else []
    taken = [item for item in items if isinstance(item, Mapping) and item.get("modality") == kind]
    if taken:
        record["media"] = [item for item in items if item not in taken]
        if not record["media"]:
            del record["media"]
    return taken
