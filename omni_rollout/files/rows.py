"""What goes into reading a prompt file, and what comes out."""

import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Messages = list[dict[str, Any]]
Record = tuple[str, Any]
"""A place in a file, such as "line 3", and the text or the mapping found there."""


class PromptFormat(enum.StrEnum):
    """The layouts that a prompt file may have."""

    TEXT = "text"
    CSV = "csv"
    TSV = "tsv"
    JSON = "json"
    JSONL = "jsonl"
    PARQUET = "parquet"


@dataclass(frozen=True)
class PromptOptions:
    """What settles an ambiguous file. None means that the reader works it out."""

    column: str | None = None
    negative_column: str | None = None
    """An empty name means that no column holds negative prompts."""
    image_column: str | None = None
    """An empty name means that no column holds input images."""
    format: PromptFormat | str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool = True
    quotes: bool = True
    skip_empty: bool = False
    image_folder: Path | str | None = None
    """Where the paths of images, clips and videos start from, if not the file's own folder."""
    audio_column: str | None = None
    """An empty name means that no column holds clips."""
    video_column: str | None = None
    """An empty name means that no column holds videos."""


@dataclass(frozen=True)
class PromptRow:
    """One row of a prompt file."""

    prompt: str
    """For a chat, the text of the last user message."""
    negative_prompt: str | None = None
    messages: Messages | None = None
    negative_messages: Messages | None = None
    images: tuple[Path | bytes, ...] = ()
    """Absolute paths, or the contents of image files that the row embeds."""
    extra: dict[str, Any] = field(default_factory=dict)
    """The other columns, as values that JSON can hold."""
    # A folder knows its prompts by their `repr`, which must not change for rows without clips or videos.
    audios: tuple[Path | bytes, ...] = field(default=(), repr=False)
    """As `images`, for sound files."""
    videos: tuple[Path | bytes, ...] = field(default=(), repr=False)
    """As `images`, for video files."""
