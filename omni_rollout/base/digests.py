"""Knowing values and files by their content."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

logger = logging.getLogger(__name__)

SLICES, SLICE_BYTES = 64, 2**16
REMEMBERED_BYTES = 2**26
"""A file of this size or more is read once, and its digest is kept until the file changes."""


def digest_of_values(values: Any) -> str:
    """Of plain values and tensors. A trip through JSON keeps it, though that loses tuples and may write 1.0 as 1."""
    text = json.dumps(values, sort_keys=True, default=_describe_tensor)
    return xxhash.xxh3_128_hexdigest(repr(json.loads(text, parse_float=_plain_number)).encode())


def sampled_digest(files: Iterable[Path]) -> str:
    """Of 4 MiB from all over each file. That tells models apart, and need not notice a change of a few values."""
    digest = xxhash.xxh3_128()
    for file in files:
        with file.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            digest.update(size.to_bytes(8, "little"))
            for start in range(0, size, max(SLICE_BYTES, size // SLICES)):
                digest.update(os.pread(stream.fileno(), SLICE_BYTES, start))
    return digest.hexdigest()


def file_state(file: Path) -> tuple[str, int, int, int, int]:
    """Any write changes it, even one that sets the file's modification time back."""
    status = file.stat()
    return str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(file: Path) -> str:
    """Of every byte."""
    if file.stat().st_size < REMEMBERED_BYTES:
        return _read_digest(file)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "omni_rollout" / "digests"
    entry = cache / digest_of_values(file_state(file))
    try:
        return str(entry.readlink())
    except OSError:
        digest = _read_digest(file)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # A link is made whole or not at all.
        entry.symlink_to(digest)
    except OSError as error:
        logger.info("The digest of %s is not kept, so the next run reads it again: %s", file, error)
    return digest


def _read_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _describe_tensor(tensor: Any) -> list[Any]:
    import torch

    values = torch.as_tensor(tensor).detach().cpu().contiguous()
    data = values.reshape(-1).view(torch.uint8).numpy()
    return [str(values.dtype), list(values.shape), xxhash.xxh3_128_hexdigest(data.data)]


def _plain_number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number
