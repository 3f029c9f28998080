"""Sending one update to any number of replicas, each by the transport that reaches it."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, wait
from typing import Any, Literal

from omni_rollout.base.validation import read_integer
from omni_rollout.weights.address import SyncLink, machine_id
from omni_rollout.weights.manifest import Manifest
from omni_rollout.weights.sources import Source
from omni_rollout.weights.transports import Offer, Sender
from omni_rollout.weights.transports.broadcast import BroadcastSender
from omni_rollout.weights.transports.shared_memory import SharedMemorySender

BUCKET_BYTES = 2**28
TransportChoice = Literal["auto", "broadcast"]


def send_update(
    source: Source,
    links: Sequence[SyncLink],
    offer: Callable[[int, Offer], Future],
    transport: TransportChoice = "auto",
    bucket_bytes: int = BUCKET_BYTES,
) -> list[Future]:
    """`offer` starts `receive_update` on the replica of that index. Returns those calls, once all have ended."""
    size = read_integer(bucket_bytes, "bucket_bytes", least=1)
    manifest = Manifest(entries=source.entries, peft_config=source.peft_config, bucket_bytes=size)
    is_near = [transport == "auto" and link.machine == machine_id() for link in links]
    kinds: dict[bool, Callable[..., Sender]] = {True: SharedMemorySender, False: BroadcastSender}
    calls: dict[int, Future] = {}
    for near, kind in kinds.items():
        if indices := [index for index in range(len(links)) if is_near[index] == near]:
            with contextlib.closing(kind([links[index] for index in indices], manifest, source)) as sender:
                calls |= {index: offer(index, each) for index, each in zip(indices, sender.offers, strict=True)}
                sender.send(source, [calls[index] for index in indices])
    wait(calls.values())
    return [calls[index] for index in range(len(links))]


def on_this_loop() -> Callable[[Coroutine[Any, Any, Any]], Future]:
    """For a sender, which blocks, to call back from its thread."""
    loop = asyncio.get_running_loop()
    return lambda work: asyncio.run_coroutine_threadsafe(work, loop)
