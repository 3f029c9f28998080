"""Sending one update to any number of replicas, each by the transport that reaches it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, Literal

from omni_rollout.base.errors import TransferFailed, UnavailableError
from omni_rollout.base.validation import read_integer
from omni_rollout.weights.address import SyncLink, machine_id
from omni_rollout.weights.manifest import Manifest
from omni_rollout.weights.sources import Source
from omni_rollout.weights.transports import Offer, Sender
from omni_rollout.weights.transports.broadcast import BroadcastSender
from omni_rollout.weights.transports.shared_memory import SharedMemorySender

logger = logging.getLogger(__name__)

BUCKET_BYTES = 2**28
ATTEMPTS = 3
TransportChoice = Literal["auto", "broadcast", "gloo"]


def send_update(
    source: Source,
    links: Sequence[SyncLink],
    offer: Callable[[int, Offer], Future],
    transport: TransportChoice = "auto",
    bucket_bytes: int = BUCKET_BYTES,
) -> list[Future]:
    """`offer` starts `receive_update` on the replica of that index. Returns each one's last call, which has ended."""
    size = read_integer(bucket_bytes, "bucket_bytes", least=1)
    manifest = Manifest(entries=source.entries, adapter=source.adapter, bucket_bytes=size)
    calls: dict[int, Future] = {}
    waiting = dict(enumerate(links))
    for attempt in range(1, ATTEMPTS + 1):
        # The last attempt does without NCCL, in case that is what fails.
        allows_nccl = transport != "gloo" and attempt < ATTEMPTS
        near = {index: link for index, link in waiting.items() if transport == "auto" and link.machine == machine_id()}
        if near:
            calls |= _send(SharedMemorySender(list(near.values()), manifest), source, near, offer)
        if far := {index: link for index, link in waiting.items() if index not in near}:
            calls |= _send(BroadcastSender(list(far.values()), manifest, allows_nccl), source, far, offer)
        _end_within(max((link.whole_timeout for link in waiting.values()), default=0), calls)
        waiting = {index: links[index] for index in waiting if isinstance(calls[index].exception(), TransferFailed)}
        if attempt < ATTEMPTS:
            for index in waiting:
                cause = str(calls[index].exception()).splitlines()[-1]
                logger.warning("Sending the update to replica %d again: %s", links[index].replica_rank, cause)
    return [calls[index] for index in range(len(links))]


def _send(
    sender: Sender, source: Source, links: Mapping[int, SyncLink], offer: Callable[[int, Offer], Future]
) -> dict[int, Future]:
    with contextlib.closing(sender):
        calls = {index: offer(index, each) for index, each in zip(links, sender.offers, strict=True)}
        sender.send(source, list(calls.values()))
    return calls


def _end_within(seconds: float, calls: dict[int, Future]) -> None:
    silent = wait(calls.values(), seconds).not_done
    for index in [index for index, call in calls.items() if call in silent]:
        calls[index] = Future()
        calls[index].set_exception(UnavailableError(f"a replica left an update unanswered for {seconds} s"))


def on_this_loop() -> Callable[[Coroutine[Any, Any, Any]], Future]:
    """For a sender, which blocks, to call back from its thread."""
    loop = asyncio.get_running_loop()
    return lambda work: asyncio.run_coroutine_threadsafe(work, loop)
