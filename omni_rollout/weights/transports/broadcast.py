"""One collective broadcast to the workers of replicas on other machines: NCCL between GPUs, and otherwise gloo.

vLLM's own weight transfer needs CUDA, and keeps one group for good. Here each update has a group of its own, apart
from any that either process has, so a lost replica spoils that update alone.
"""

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

from omni_rollout.base.devices import wait_for
from omni_rollout.base.environment import changed_environment
from omni_rollout.base.errors import WeightSyncError
from omni_rollout.weights.address import SyncLink
from omni_rollout.weights.manifest import Manifest
from omni_rollout.weights.sources import Source
from omni_rollout.weights.transports import POLL_SECONDS, Offer, fill

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 30
LEAST_BYTES_FOR_NCCL = 2**30
"""A smaller update is not worth the setting up of a communicator."""


class BroadcastSender:
    def __init__(self, links: Sequence[SyncLink], manifest: Manifest, source: Source) -> None:
        import ray

        self._links, self._buckets, self._host = links, manifest.buckets(), ray.util.get_node_ip_address()
        on_gpus = source.held.device_type == "cuda" and torch.cuda.is_available()
        is_large = sum(bucket.size for bucket in self._buckets) >= LEAST_BYTES_FOR_NCCL
        self._backend = "nccl" if on_gpus and is_large else "gloo"
        # The store's own socket would listen on every interface.
        listener = socket.create_server(
            (self._host, 0), family=socket.AF_INET6 if ":" in self._host else socket.AF_INET
        )
        address = self._host, listener.getsockname()[1]
        self._store: Any = dist.TCPStore(
            *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        offer = Offer(manifest=manifest, update_id=uuid.uuid4().hex, rendezvous=address, backend=self._backend)
        self.offers = [offer.model_copy(update={"member": member}) for member in range(len(links))]

    def send(self, source: Source, calls: Sequence[Future]) -> None:
        workers = {(member, rank) for member, link in enumerate(self._links) for rank in range(link.ranks)}
        # A worker is ready only once running requests have drained, which the server bounds.
        while not all(
            calls[member].done() or self._store.check([f"ready/{member}/{rank}"]) for member, rank in workers
        ):
            time.sleep(POLL_SECONDS / 10)
        if not (members := sorted(worker for worker in workers if not calls[worker[0]].done())):
            return
        self._store.set("members", json.dumps(members))
        taking_part = {calls[member] for member, _ in members}

        def check() -> None:
            if any(call.done() and call.exception() for call in taking_part):
                raise WeightSyncError("a replica left the broadcast")

        timeout = max(link.timeout for link in self._links)
        try:
            with _Collective(self._store, 0, 1 + len(members), self._backend, self._host, timeout, check) as group:
                buffer = torch.empty(
                    max(bucket.size for bucket in self._buckets), dtype=torch.uint8, device=group.device
                )
                for bucket in self._buckets:
                    fill(buffer, bucket, source)
                    group.broadcast(buffer[: bucket.size])
                # A worker may still be passing the last bucket on, and takes a closed store for a lost sender.
                wait(taking_part, timeout, "FIRST_EXCEPTION")
        except WeightSyncError as error:
            logger.warning("%s. Each replica that it reached reports its own error", error)

    def close(self) -> None:
        self._store = None


def receive_broadcast(
    offer: Offer, rank: int, timeout: float, device: torch.device, take: Callable[[dict[str, Tensor]], None]
) -> None:
    """After a failure in `take` it goes on receiving, since other workers get their buckets through this one."""
    assert offer.rendezvous is not None
    with socket.create_connection(offer.rendezvous, CONNECT_SECONDS) as probe:
        host = probe.getsockname()[0]
    store = dist.TCPStore(*offer.rendezvous, timeout=timedelta(seconds=CONNECT_SECONDS))
    store.set(f"ready/{offer.member}/{rank}", "")
    deadline, failure = time.monotonic() + timeout, None
    while not store.check(["members"]):
        if time.monotonic() > deadline:
            raise WeightSyncError(f"the broadcast did not begin within {timeout} s (sync_timeout)")
        time.sleep(POLL_SECONDS / 10)
    members, buckets = json.loads(store.get("members")), offer.manifest.buckets()
    place = 1 + members.index([offer.member, rank])
    with _Collective(store, place, 1 + len(members), offer.backend, host, timeout, store.num_keys, device) as group:
        buffer = torch.empty(max(bucket.size for bucket in buckets), dtype=torch.uint8, device=group.device)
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


class _Collective:
    """`check` raises once waiting is of no use. gloo sees a dead peer by itself, and NCCL does not."""

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        backend: str,
        host: str,
        timeout: float,
        check: Callable[[], Any],
        gpu: torch.device | None = None,
    ) -> None:
        self._timeout, self._check = timeout, check
        self.device = (gpu or torch.device("cuda")) if backend == "nccl" else torch.device("cpu")
        kind: Any = dist.ProcessGroupNCCL if backend == "nccl" else dist.ProcessGroupGloo
        options = kind.Options() if backend == "nccl" else kind._Options()
        options._timeout = timedelta(seconds=CONNECT_SECONDS)
        if backend == "gloo":
            options._devices, options._threads = [kind.create_device(hostname=host)], 1
        try:
            # By default, an error in any NCCL group ends the whole process, which may be the trainer's.
            with changed_environment({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}):
                self._group: Any = kind(store, rank, size, options)
        except RuntimeError as error:
            raise WeightSyncError(f"the broadcast could not be set up: {error!s:.200}") from None
        self._group.set_timeout(timedelta(seconds=timeout))

    def __enter__(self) -> "_Collective":
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        self._group.abort() if failed else self._group.shutdown()
        # Closing its connections is what tells the peers that still wait.
        self._group = None

    def broadcast(self, tensor: Tensor) -> None:
        deadline = time.monotonic() + self._timeout
        try:
            work, checked = self._group.broadcast([tensor], dist.BroadcastOptions()), time.monotonic()
            while not work.is_completed() and (now := time.monotonic()) < deadline:
                time.sleep(0.0005)
                if now > checked + POLL_SECONDS:
                    checked = now
                    self._check()
            work.wait(timedelta(seconds=1))
        except RuntimeError as error:
            raise WeightSyncError(f"the broadcast was cut short: {error!s:.200}") from None
        finally:
            # An error's traceback would keep it, and with it the group's connections.
            work = None
