"""How buckets get from a sender to the workers. Each transport has a `Sender`, and a function that receives."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from pydantic import BaseModel
from torch import Tensor

from omni_rollout.weights.address import SyncLink
from omni_rollout.weights.manifest import Bucket, Manifest
from omni_rollout.weights.sources import Source

POLL_SECONDS = 0.05


class Offer(BaseModel):
    """An update, and where one replica's workers get it. The sender listens there from before it makes the offer."""

    manifest: Manifest
    update_id: str
    rendezvous: tuple[str, int] | None = None
    """Of a broadcast. Without one, the workers meet the sender at their `SyncLink`."""
    member: int = 0


class Transfer(BaseModel):
    """What a server tells its workers to receive."""

    link: SyncLink
    offer: Offer | None = None
    """verl's sender makes none."""
    peft_config: dict[str, Any] | None = None
    """Of verl's adapter. An offer describes its own."""
    sender_was_seen: bool = False


class Patience:
    """A deadline that each new sign of life puts off."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._since = seconds, time.monotonic()
        self._sign: object = None

    def has_run_out(self, sign: object = None) -> bool:
        if sign != self._sign:
            self._sign, self._since = sign, time.monotonic()
        return time.monotonic() > self._since + self._seconds


class Sender(Protocol):
    offers: list[Offer]
    """One for each replica."""

    def send(self, source: Source, calls: Sequence[Future]) -> None:
        """`calls` are the replicas' answers to the offers. One that has ended takes no further part."""

    def close(self) -> None: ...


def fill(buffer: Tensor, bucket: Bucket, source: Source) -> None:
    for entry, offset in bucket.offsets.items():
        entry.view(buffer, offset).copy_(source.fetch(entry.name))
