"""A process group for one update, apart from any that the process has. No wait in it is without a deadline."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from omni_rollout.base.environment import changed_environment
from omni_rollout.base.errors import TransferFailed
from omni_rollout.weights.transports import POLL_SECONDS

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 30
TEARDOWN_SECONDS = 30


class Collective:
    """NCCL on a GPU, and otherwise gloo. `check` raises once waiting is of no use: NCCL sees no dead peer."""

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        device: torch.device,
        host: str,
        timeout: float,
        check: Callable[[], Any],
    ) -> None:
        self._store, self._size = store, size
        self._device, self._timeout, self._check = device, timeout, check
        kind: Any = dist.ProcessGroupGloo if device.type == "cpu" else dist.ProcessGroupNCCL
        if device.type == "cpu":
            options = kind._Options()
            options._devices, options._threads = [kind.create_device(hostname=host)], 1
        else:
            options = kind.Options()
            # Only a communicator that does not block can be aborted while it connects.
            options.config.blocking = 0
        options._timeout = timedelta(seconds=CONNECT_SECONDS)
        try:
            # By default, an error in any NCCL group ends the whole process, which may be the trainer's.
            with changed_environment({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}):
                self._group: Any = kind(store, rank, size, options)
        except RuntimeError as error:
            raise TransferFailed(f"the broadcast could not be set up: {error!s:.200}") from None
        self._group.set_timeout(timedelta(seconds=timeout))

    def __enter__(self) -> "Collective":
        connecting = _in_a_thread(_connect, self._group, self._device)
        try:
            self._wait_until(connecting.done)
            if (failure := connecting.result()) is not None:
                raise TransferFailed(f"the broadcast could not be set up: {failure:.200}")
        except BaseException:
            self.__exit__(True)
            raise
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        """NCCL's teardown waits for the node's other ranks, so all parties begin it together."""
        is_clean = not failed and self._others_finish()
        last_reference, self._group = [self._group], None
        if not is_clean or not _ends_in_time(last_reference[0].shutdown):
            # NCCL's abort and gloo's destructor both wait for a call that is stuck on a silent node.
            _in_a_thread(lambda: last_reference.pop().abort())

    def broadcast(self, tensor: Tensor) -> None:
        try:
            work = self._group.broadcast([tensor], dist.BroadcastOptions())
            self._wait_until(lambda: work.is_completed())
            work.wait(timedelta(seconds=1))
        except RuntimeError as error:
            raise TransferFailed(f"the broadcast was cut short: {error!s:.200}") from None
        finally:
            # An error's traceback would keep it, and with it the group's connections.
            work = None

    def _others_finish(self) -> bool:
        """This party has all of the update by now, so one that never comes only costs a clean teardown."""
        try:
            self._store.add("finished", 1)
            self._wait_until(lambda: self._store.add("finished", 0) == self._size)
        except (TransferFailed, RuntimeError) as error:
            logger.warning("A party to the broadcast did not finish it: %s", error)
            return False
        return True

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        started = checked = time.monotonic()
        while not is_done():
            time.sleep(0.0005)
            if (now := time.monotonic()) > started + self._timeout:
                raise TransferFailed(f"the broadcast stood still for {self._timeout} s (sync_timeout)")
            if now > checked + POLL_SECONDS:
                checked = now
                self._check()


def _connect(group: Any, device: torch.device) -> None:
    """NCCL would otherwise connect inside the first bucket's call, and block there."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
        group.eager_connect_single_device(device)
    group.broadcast([torch.zeros(1, device=device)], dist.BroadcastOptions()).wait()


def _ends_in_time(shutdown: Callable[[], None]) -> bool:
    ending = _in_a_thread(shutdown)
    if wait([ending], TEARDOWN_SECONDS).not_done:
        logger.warning("The broadcast's group was not torn down within %s s, and is aborted", TEARDOWN_SECONDS)
        return False
    if (error := ending.result()) is not None:
        logger.warning("The broadcast's group was not torn down, and is aborted: %s", error)
    return error is None


def _in_a_thread(work: Callable[..., Any], *arguments: Any) -> "Future[str | None]":
    """Gives its error as text. A stuck thread does not keep the process from ending, as an executor's would."""
    outcome: Future[str | None] = Future()

    def run() -> None:
        try:
            work(*arguments)
        except Exception as error:
            return outcome.set_result(repr(error))
        return outcome.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return outcome
