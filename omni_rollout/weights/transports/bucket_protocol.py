"""The worker's end of verl's bucket protocol. docs/reference/weight-sync.md describes the messages."""

import contextlib
import io
import math
import mmap
import os
import pickle
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import zmq
from torch import Tensor

from omni_rollout.base.devices import wait_for
from omni_rollout.base.errors import TransferFailed, WeightSyncError
from omni_rollout.weights.address import SyncLink, is_listening, is_our_socket

# What a CUDA handle and a bucket's description are made of, beside dtypes.
PICKLED_TYPES = {
    ("torch", "Size"),
    ("torch", "Tensor"),
    ("torch.nn.parameter", "Parameter"),
    ("torch.storage", "TypedStorage"),
    ("torch.storage", "UntypedStorage"),
    ("torch.multiprocessing.reductions", "rebuild_cuda_tensor"),
}
DEVICE_ARGUMENT = 6
RESCUE_SECONDS = 60
MAX_RANKS = 16
SENDER_GONE = "the sender went away before its last bucket"


class _ProtocolUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in PICKLED_TYPES or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise WeightSyncError(f"a message holds {module}.{name}, which is no part of the protocol")


def read_message(raw: bytes) -> Any:
    return _ProtocolUnpickler(io.BytesIO(raw)).load()


def receive_buckets(
    path: Path, timeout: float, device: torch.device, take: Callable[[dict[str, Tensor]], None], was_seen: bool = False
) -> None:
    """Pass each bucket to `take`, which must copy what it keeps. `was_seen` says that the sender has listened before.

    After a failure the remaining messages are still acknowledged, so that the sender ends, and then it is raised.
    """
    failure: Exception | None = None
    with _SenderSocket(path, timeout, was_seen) as connection:
        buffer: Tensor | None = None
        last = False
        while not last:
            try:
                raw = connection.receive()
            except WeightSyncError:
                # verl's sender leaves after its last bucket, which an unreadable message may have been.
                if failure is None:
                    raise
                break
            try:
                message = read_message(raw)
                if isinstance(message, dict) and "bucket_meta" in message:
                    last = message["is_last"]
                    if failure is None:
                        take({name: _view(meta, buffer, device) for name, meta in message["bucket_meta"].items()})
                else:
                    buffer = _open_buffer(message, device)
            except Exception as error:
                failure = failure or error
            try:
                # The sender overwrites the buffer as soon as it has the reply, even to a bucket that failed midway.
                wait_for(device)
            except Exception as error:
                failure = failure or error
            if last:
                buffer = None
            connection.reply()
    if failure is not None:
        raise failure


def release_sender(link: SyncLink, stop: threading.Event) -> None:
    """Acknowledge whatever the senders of `link` say, when no worker will, until they have gone."""
    addresses, deadline = [link.path(rank) for rank in range(MAX_RANKS)], time.monotonic() + RESCUE_SECONDS
    sockets: dict[Path, zmq.Socket] = {}
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        while not stop.wait(0.01) and time.monotonic() < deadline:
            paths = list(filter(is_our_socket, addresses))
            if len(sockets) >= link.ranks and not paths:
                return
            for path in paths:
                if path not in sockets:
                    # A ROUTER that names its peer may reply unasked, to a message that a dead worker took.
                    sockets[path] = stack.enter_context(context.socket(zmq.ROUTER))
                    sockets[path].linger, sockets[path].connect_routing_id = 0, b"sender"
                    sockets[path].connect(f"ipc://{path}")
                with contextlib.suppress(zmq.Again):
                    sockets[path].send_multipart([b"sender", b"", b""], zmq.NOBLOCK)
                    sockets[path].recv_multipart(zmq.NOBLOCK)
                    deadline = time.monotonic() + RESCUE_SECONDS


class _SenderSocket:
    def __init__(self, path: Path, timeout: float, was_seen: bool) -> None:
        self.path, self.timeout, self.was_seen = path, timeout, was_seen

    def __enter__(self) -> "_SenderSocket":
        deadline = time.monotonic() + self.timeout
        while not self._has_sender():
            if self.was_seen:
                raise TransferFailed(SENDER_GONE)
            if time.monotonic() > deadline:
                raise TransferFailed(f"no sender appeared at {self.path} within {self.timeout} s (sync_timeout)")
            time.sleep(0.002)
        self.socket: zmq.Socket[bytes] = zmq.Socket(zmq.Context.instance(), zmq.REP)
        self.socket.linger, self.socket.reconnect_ivl = 1000, 5
        self.departures = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://{os.urandom(8).hex()}")
        self.socket.connect(f"ipc://{self.path}")
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.disable_monitor()
        self.departures.close()
        self.socket.close()

    def receive(self) -> bytes:
        deadline = time.monotonic() + self.timeout
        while time.monotonic() < deadline:
            ready, _, _ = zmq.select([self.socket, self.departures], [], [], min(1, self.timeout))
            if self.socket in ready and is_our_socket(self.path):
                return self.socket.recv()
            # One that dies before the connection is made causes no departure.
            if ready or not self._has_sender():
                raise TransferFailed(SENDER_GONE)
        raise TransferFailed(f"the sender said nothing for {self.timeout} s (sync_timeout)")

    def _has_sender(self) -> bool:
        return is_our_socket(self.path) and is_listening(self.path)

    def reply(self) -> None:
        self.socket.send(b"")


def _open_buffer(handshake: Any, device: torch.device) -> Tensor:
    if not isinstance(handshake, dict):
        return _open_device_handle(handshake, device)
    # Mapped by hand: SharedMemory would have this process unlink the trainer's segment when it exits.
    if "name" in handshake:
        path = Path("/dev/shm") / Path(handshake["name"]).name
    else:
        path = Path(f"/proc/{int(handshake['pid'])}/fd/{int(handshake['descriptor'])}")
    with path.open("r+b") as segment:
        return torch.frombuffer(mmap.mmap(segment.fileno(), handshake["size"]), dtype=torch.uint8)


def _open_device_handle(handle: Any, device: torch.device) -> Tensor:
    rebuild, arguments = handle
    if device.type != "cuda":
        raise WeightSyncError(f"the sender offers CUDA memory to a worker on {device.type}: send with use_shm=True")
    # The two processes may number the same GPU differently.
    return rebuild(*arguments[:DEVICE_ARGUMENT], device.index, *arguments[DEVICE_ARGUMENT + 1 :])


def _view(meta: dict[str, Any], buffer: Tensor | None, device: torch.device) -> Tensor:
    if meta.get("handle") is not None:
        return _open_device_handle(meta["handle"], device)
    start, dtype = meta["offset"], meta["dtype"]
    end = start + math.prod(meta["shape"]) * dtype.itemsize
    if buffer is None or not 0 <= start <= end <= len(buffer):
        raise WeightSyncError(f"{meta['name']} lies outside the sender's buffer")
    # Some senders do not align their offsets, and torch cannot view those bytes as a wider type.
    data = buffer[start:end].clone() if start % dtype.itemsize else buffer[start:end]
    return data.view(dtype).view(meta["shape"])
