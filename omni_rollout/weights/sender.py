"""The trainer's end of verl's bucket protocol, over shared memory."""

import contextlib
import mmap
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import zmq

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.weights.address import SyncLink
from omni_rollout.weights.sources import Source

BUCKET_BYTES = 2**28
ALIGNMENT = 16


def send_weights(
    source: Source, link: SyncLink, abandoned: Callable[[], bool], bucket_bytes: int = BUCKET_BYTES
) -> None:
    """Send every tensor to every rank. Returns early once `abandoned` says that the receiver's call has ended."""
    sizes = [-(-size // ALIGNMENT) * ALIGNMENT for size in source.sizes]
    size = max(min(bucket_bytes, sum(sizes)), *sizes, ALIGNMENT)
    with contextlib.ExitStack() as stack, contextlib.suppress(_Abandoned):
        sockets = [_bind(link.path(rank), stack) for rank in range(link.ranks)]

        def exchange(message: dict[str, Any]) -> None:
            for socket in sockets:
                _wait(socket, zmq.POLLOUT, link.timeout, abandoned)
                socket.send_pyobj(message)
            for socket in sockets:
                _wait(socket, zmq.POLLIN, link.timeout, abandoned)
                socket.recv()

        with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="omni_rollout_weights_") as segment:
            try:
                # Reserved now: writing to a page that a full /dev/shm cannot supply kills the process.
                os.posix_fallocate(segment.fileno(), 0, size)
            except OSError as error:
                raise WeightSyncError(f"/dev/shm has no room for a bucket of {size} bytes: {error}") from None
            buffer = torch.frombuffer(mmap.mmap(segment.fileno(), size), dtype=torch.uint8)
            exchange({"name": Path(segment.name).name, "size": size})

        bucket: dict[str, Any] = {}
        offset = 0
        for (name, tensor), room in zip(source.tensors(), sizes, strict=True):
            if offset + room > size:
                exchange({"bucket_meta": bucket, "is_last": False})
                bucket, offset = {}, 0
            buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
            bucket[name] = {
                "name": name,
                "shape": tensor.shape,
                "dtype": tensor.dtype,
                "offset": offset,
                "handle": None,
            }
            offset += room
        exchange({"bucket_meta": bucket, "is_last": True})


class _Abandoned(Exception):
    pass


def _bind(path: Path, stack: contextlib.ExitStack) -> zmq.Socket:
    socket: zmq.Socket = stack.enter_context(zmq.Context.instance().socket(zmq.REQ))
    socket.linger = 0
    socket.bind(f"ipc://{path}")
    stack.callback(path.unlink, missing_ok=True)
    return socket


def _wait(socket: zmq.Socket, event: int, timeout: float, abandoned: Callable[[], bool]) -> None:
    # A worker connects only once running requests have drained, which the server bounds, and not this timeout.
    deadline = time.monotonic() + (timeout if event == zmq.POLLIN else float("inf"))
    while not socket.poll(50, event):
        if abandoned():
            raise _Abandoned
        if time.monotonic() > deadline:
            raise WeightSyncError(f"a worker did not take a bucket within {timeout} s (sync_timeout)")
