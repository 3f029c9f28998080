"""The sender's end of verl's bucket protocol, for replicas on this machine."""

import contextlib
import ctypes
import mmap
import os
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import zmq

from omni_rollout.base.errors import UpdateRefused
from omni_rollout.weights.address import SyncLink
from omni_rollout.weights.manifest import Bucket, Manifest
from omni_rollout.weights.sources import Source
from omni_rollout.weights.transports import POLL_SECONDS, Offer, Patience, fill

MFD_CLOEXEC = 1


class SharedMemorySender:
    """It fills one half of its buffer while the workers read the other."""

    def __init__(self, links: Sequence[SyncLink], manifest: Manifest) -> None:
        self._buckets, self._timeout = manifest.buckets(), max(link.timeout for link in links)
        self.offers = [Offer(manifest=manifest, update_id=uuid.uuid4().hex)] * len(links)
        self._half = max(bucket.size for bucket in self._buckets)
        size = self._half * min(2, len(self._buckets))
        with contextlib.ExitStack() as stack:
            descriptor = _open_nameless_memory()
            stack.callback(os.close, descriptor)
            try:
                # Reserved now: writing to a page that cannot be supplied kills the process.
                os.posix_fallocate(descriptor, 0, size)
            except OSError as error:
                raise UpdateRefused(f"there is no shared memory for {size} bytes of buckets: {error}") from None
            self._handshake = {"pid": os.getpid(), "descriptor": descriptor, "size": size}
            self._buffer = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
            self._sockets: dict[zmq.Socket, tuple[int, Path]] = {}
            for index, link in enumerate(replace(link, update_id=self.offers[0].update_id) for link in links):
                for path in map(link.path, range(link.ranks)):
                    socket: zmq.Socket = stack.enter_context(zmq.Context.instance().socket(zmq.REQ))
                    socket.linger, self._sockets[socket] = 0, (index, link.path(0))
                    socket.bind(f"ipc://{path}")
                    stack.callback(path.unlink, missing_ok=True)
            self.close = stack.pop_all().close

    def send(self, source: Source, calls: Sequence[Future]) -> None:
        # A worker connects only once running requests have drained.
        self._wait(zmq.POLLOUT, calls)
        self._say(self._handshake)
        for number, bucket in enumerate(self._buckets):
            if not self._sockets:
                return
            start = number % 2 * self._half
            fill(self._buffer[start:], bucket, source)
            self._wait(zmq.POLLIN, calls)
            self._say({"bucket_meta": _describe(bucket, start), "is_last": number == len(self._buckets) - 1})
        self._wait(zmq.POLLIN, calls)

    def _say(self, message: dict[str, Any]) -> None:
        for socket in list(self._sockets):
            try:
                socket.send_pyobj(message, zmq.NOBLOCK)
            except zmq.Again:
                self._leave_out(socket)

    def _wait(self, event: int, calls: Sequence[Future]) -> None:
        for socket, (index, touched) in list(self._sockets.items()):
            patience = Patience(self._timeout)
            while not socket.poll(int(1000 * POLL_SECONDS), event):
                sign = touched.stat().st_mtime_ns if event == zmq.POLLOUT and touched.exists() else None
                if calls[index].done() or patience.has_run_out(sign):
                    self._leave_out(socket)
                    break
            else:
                if event == zmq.POLLIN:
                    socket.recv()

    def _leave_out(self, socket: zmq.Socket) -> None:
        """Its worker has refused, died or stalled. That replica's call says which, and the others go on."""
        del self._sockets[socket]
        socket.close()


def give_sign_of_life(offer: Offer, link: SyncLink) -> None:
    # The update's own steps report a sender that has gone.
    with contextlib.suppress(FileNotFoundError):
        os.utime(link.path(0))


def _open_nameless_memory() -> int:
    """It goes with the last process that has it open, however that ends. conda's Python has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"omni_rollout_weights", MFD_CLOEXEC)
    if descriptor < 0:
        raise UpdateRefused(f"there is no shared memory for the buckets: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _describe(bucket: Bucket, start: int) -> dict[str, Any]:
    return {
        entry.name: {
            "name": entry.name,
            "shape": entry.shape,
            "dtype": getattr(torch, entry.dtype),
            "offset": start + at,
        }
        for entry, at in bucket.offsets.items()
    }
