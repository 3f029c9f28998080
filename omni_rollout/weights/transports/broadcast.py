"""One collective broadcast to the workers of replicas on other machines: NCCL between GPUs, and otherwise gloo.

vLLM's own weight transfer needs CUDA, and keeps one group for good. Here each update has a group of its own, so a lost
replica spoils that update alone.
"""

import contextlib
import json
import logging
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from omni_rollout.base.devices import gpu_id, wait_for
from omni_rollout.base.errors import TransferFailed
from omni_rollout.weights.address import SyncLink
from omni_rollout.weights.manifest import Manifest
from omni_rollout.weights.sources import Source
from omni_rollout.weights.transports import POLL_SECONDS, Offer, Patience, fill
from omni_rollout.weights.transports.collective import CONNECT_SECONDS, Collective

logger = logging.getLogger(__name__)

LEAST_BYTES_FOR_NCCL = 2**30
"""A smaller update is not worth the setting up of a communicator."""
HOST = torch.device("cpu")


def suits_nccl(gpus: Sequence[str], size: int) -> bool:
    """It needs a different GPU for each party. One on the host has an empty id."""
    return all(gpus) and len(set(gpus)) == len(gpus) and size >= LEAST_BYTES_FOR_NCCL


class BroadcastSender:
    def __init__(self, links: Sequence[SyncLink], manifest: Manifest, allows_nccl: bool) -> None:
        import ray

        self._links, self._buckets, self._host = links, manifest.buckets(), ray.util.get_node_ip_address()
        self._allows_nccl, self._timeout = allows_nccl, max(link.timeout for link in links)
        # The store's own socket would listen on every interface.
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        listener = socket.create_server((self._host, 0), family=family)
        address = self._host, listener.getsockname()[1]
        self._store: Any = dist.TCPStore(
            *address,
            is_master=True,
            timeout=timedelta(seconds=CONNECT_SECONDS),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        offer = Offer(manifest=manifest, update_id=uuid.uuid4().hex, rendezvous=address)
        self.offers = [offer.model_copy(update={"member": member}) for member in range(len(links))]

    def send(self, source: Source, calls: Sequence[Future]) -> None:
        if not (members := self._gather(calls)):
            return
        gpus = [self._store.get(f"ready/{member}/{rank}").decode() for member, rank in members]
        sizes = [bucket.size for bucket in self._buckets]
        on_gpus = self._allows_nccl and suits_nccl([gpu_id(source.device), *gpus], sum(sizes))
        buffer = torch.empty(max(sizes), dtype=torch.uint8, device=source.device if on_gpus else HOST)
        self._store.set("plan", json.dumps([members, on_gpus]))
        taking_part = {calls[member] for member, _ in members}

        def check() -> None:
            if any(call.done() and call.exception() for call in taking_part):
                raise TransferFailed("a replica left the broadcast")

        try:
            with Collective(self._store, 0, 1 + len(members), buffer.device, self._host, self._timeout, check) as group:
                for bucket in self._buckets:
                    fill(buffer, bucket, source)
                    group.broadcast(buffer[: bucket.size])
            # A worker takes a closed store for a lost sender.
            wait(taking_part, self._timeout, "FIRST_EXCEPTION")
        except TransferFailed as error:
            logger.warning("%s. Each replica that it reached reports its own error", error)

    def close(self) -> None:
        # A group that is stuck on a silent node keeps the store open, and the other workers would wait for it.
        self._store.set("sender_has_left", "")
        self._store = None

    def _gather(self, calls: Sequence[Future]) -> list[tuple[int, int]]:
        """The workers of the replicas that become ready. That takes as long as their running samples do."""
        workers = [[(member, rank) for rank in range(link.ranks)] for member, link in enumerate(self._links)]
        patience, ready = {member: Patience(self._timeout) for member in range(len(workers))}, []
        while patience:
            for member, own in list(patience.items()):
                if self._store.check([f"ready/{member}/{rank}" for _, rank in workers[member]]):
                    ready += workers[member]
                elif not calls[member].done() and not own.has_run_out(self._store.add(f"alive/{member}", 0)):
                    continue
                del patience[member]
            # Those that are ready wait as long as this does.
            self._store.add("alive/sender", 1)
            if patience:
                time.sleep(POLL_SECONDS / 10)
        return sorted(worker for worker in ready if not calls[worker[0]].done())


def give_sign_of_life(offer: Offer, link: SyncLink) -> None:
    # The update's own steps report a sender that has gone.
    with contextlib.suppress(OSError, RuntimeError):
        _reach(offer)[0].add(f"alive/{offer.member}", 1)


def receive_broadcast(
    offer: Offer, rank: int, timeout: float, device: torch.device, take: Callable[[dict[str, Tensor]], None]
) -> None:
    """After a failure in `take` it goes on receiving, since other workers get their buckets through this one."""
    buckets, failure = offer.manifest.buckets(), None
    # First, so that a worker with no room for it never joins.
    buffer = torch.empty(max(bucket.size for bucket in buckets), dtype=torch.uint8, device=device)
    try:
        store, host = _reach(offer)
        store.set(f"ready/{offer.member}/{rank}", gpu_id(device))
        members, on_gpus = _await_plan(store, timeout)
    except (OSError, RuntimeError) as error:
        raise TransferFailed(f"the sender at {offer.rendezvous} could not be reached: {error!s:.200}") from None
    if [offer.member, rank] not in members:
        raise TransferFailed(f"the sender had waited {timeout} s for this replica, and went on (sync_timeout)")
    buffer = buffer if on_gpus else torch.empty_like(buffer, device=HOST)
    place = 1 + members.index([offer.member, rank])

    def check() -> None:
        if _sender_has_left(store):
            raise TransferFailed("the broadcast was cut short: its sender has left it")

    with Collective(store, place, 1 + len(members), buffer.device, host, timeout, check) as group:
        for bucket in buckets:
            group.broadcast(buffer[: bucket.size])
            try:
                if failure is None:
                    take({entry.name: entry.view(buffer, offset) for entry, offset in bucket.offsets.items()})
                    wait_for(device)
            except Exception as error:
                failure = error
    if failure is not None:
        raise failure


def _reach(offer: Offer) -> tuple[Any, str]:
    """The sender's store, and this machine's address on the way to it."""
    assert offer.rendezvous is not None
    # The store itself would keep trying a closed port.
    with socket.create_connection(offer.rendezvous, CONNECT_SECONDS) as probe:
        host = probe.getsockname()[0]
    return dist.TCPStore(*offer.rendezvous, timeout=timedelta(seconds=CONNECT_SECONDS)), host


def _sender_has_left(store: Any) -> bool:
    try:
        return bool(store.check(["sender_has_left"]))
    except RuntimeError:
        # Its store has gone with it.
        return True


def _await_plan(store: Any, timeout: float) -> Any:
    patience = Patience(timeout)
    while not store.check(["plan"]):
        if patience.has_run_out(store.add("alive/sender", 0)):
            raise TransferFailed(f"the broadcast did not begin within {timeout} s (sync_timeout)")
        time.sleep(POLL_SECONDS / 10)
    return json.loads(store.get("plan"))
