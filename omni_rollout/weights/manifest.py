"""What a sender and the workers tell each other before any tensor moves."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from omni_rollout.weights.lora_config import LoraSettings

ALIGNMENT = 16


class HeldWeights(BaseModel):
    """What an engine has now."""

    architecture: str
    dtype: str
    device_type: str
    components: list[str]
    """The transformers of a diffusers checkpoint, whose names prefix their tensors'. Empty for a token policy."""
    checksums: dict[str, int | None]
    """None for a tensor that it needs. One that is not listed is the checkpoint's, with no checksum taken."""


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    checksum: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize

    def view(self, buffer: Tensor, offset: int) -> Tensor:
        return buffer[offset : offset + self.nbytes].view(getattr(torch, self.dtype)).view(self.shape)


class Bucket(NamedTuple):
    offsets: Mapping[Entry, int]
    size: int


class Manifest(BaseModel):
    """A whole update, without its values."""

    entries: list[Entry]
    adapter: LoraSettings | None
    bucket_bytes: int

    def placeholders(self) -> dict[str, Tensor]:
        return {e.name: torch.empty(e.shape, dtype=getattr(torch, e.dtype), device="meta") for e in self.entries}

    def buckets(self) -> list[Bucket]:
        """At least one. A tensor that is larger than a bucket goes alone."""
        return list(_fill(self.entries, self.bucket_bytes))


def _fill(entries: Sequence[Entry], limit: int) -> Iterator[Bucket]:
    offsets: dict[Entry, int] = {}
    size = 0
    for entry in entries:
        room = -(-entry.nbytes // ALIGNMENT) * ALIGNMENT
        if offsets and size + room > limit:
            yield Bucket(offsets, max(size, ALIGNMENT))
            offsets, size = {}, 0
        offsets[entry], size = size, size + room
    yield Bucket(offsets, max(size, ALIGNMENT))
