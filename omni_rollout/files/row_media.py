"""The contents of the images, clips and videos that a row names."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from omni_rollout.base.digests import digest_of_values
from omni_rollout.base.errors import InputError
from omni_rollout.files.folder import FolderWriter, group_path
from omni_rollout.files.group import open_group
from omni_rollout.files.rows import PromptRow


@dataclass(frozen=True)
class RowMedia:
    images: list[bytes]
    audios: list[bytes]
    videos: list[bytes]

    @classmethod
    def read(cls, row: PromptRow) -> "RowMedia":
        return cls(_contents(row.images, "image"), _contents(row.audios, "audio"), _contents(row.videos, "video"))

    @property
    def arguments(self) -> list[list[bytes] | None]:
        """Those of `tokenize` that follow the texts."""
        return [files or None for files in (self.images, self.audios, self.videos)]

    @property
    def digest(self) -> str | None:
        if not any(self.arguments):
            return None
        return digest_of_values([[xxhash.xxh3_128_hexdigest(file) for file in files or ()] for files in self.arguments])


def refuse_changed_media(writer: FolderWriter, rows: Iterable[PromptRow]) -> None:
    """Only stored groups count, so a file on which its prompt failed can be mended."""
    for index, row in enumerate(rows):
        if not (row.images or row.audios or row.videos) or not writer.has(index):
            continue
        with open_group(folder := group_path(writer.path, index)) as (record, _):
            stored = record.get("media_digest")
        if stored not in (None, RowMedia.read(row).digest):
            message = f"was made from other media than prompt {index + 1} has now"
            raise InputError(f"{message}; delete it to sample it again, or choose another folder", str(folder))


def _contents(files: tuple[Path | bytes, ...], kind: str) -> list[bytes]:
    try:
        return [file if isinstance(file, bytes) else file.read_bytes() for file in files]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}", kind) from None
