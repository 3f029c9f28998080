"""How buckets get from a sender to the workers. Each transport has a `Sender`, and a function that receives."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from pydantic import BaseModel
from torch import Tensor

from omni_rollout.weights.manifest import Bucket, Manifest
from omni_rollout.weights.sources import Source

POLL_SECONDS = 0.05


class Offer(BaseModel):
    """An update, and where one replica's workers get it. The sender listens there from before it makes the offer."""

    manifest: Manifest
    update_id: str
    rendezvous: tuple[str, int] | None = None
    """Of a broadcast. Without one, the workers meet the sender at their `SyncLink`."""
    backend: str = "gloo"
    member: int = 0


class Sender(Protocol):
    offers: list[Offer]
    """One for each replica."""

    def send(self, source: Source, calls: Sequence[Future]) -> None:
        """`calls` are the replicas' answers to the offers. One that has ended takes no further part."""

    def close(self) -> None: ...


def fill(buffer: Tensor, bucket: Bucket, source: Source) -> None:
    for entry, offset in bucket.offsets.items():
        entry.view(buffer, offset).copy_(source.fetch(entry.name))
