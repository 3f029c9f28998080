"""A sync, in the trainer's worker. That process outlives the replica's, so it keeps the copy of the update."""

import asyncio
import functools
import logging
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from verl.workers.rollout.utils import ensure_async_iterator
from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

from omni_rollout.api.failure import ReplicaLost
from omni_rollout.base.errors import RolloutError
from omni_rollout.base.upstream import patch
from omni_rollout.verl.recovery.record import SyncedUpdate
from omni_rollout.weights.address import SyncLink
from omni_rollout.weights.delta import PART
from omni_rollout.weights.report import SyncReport
from omni_rollout.weights.transports.bucket_protocol import release_sender

logger = logging.getLogger(__name__)

FILE_BYTES = 2**28
_syncs: dict[str, "Sync"] = {}
"""Those whose sender has not begun, by its address."""


class Sync:
    def __init__(self, server: Any, update: SyncedUpdate, link: SyncLink, arguments: dict[str, Any]) -> None:
        """verl's sender follows at once. Awaiting it gives the report, or None if the replica is away."""
        _copy_what_is_sent()
        self._server, self._update, self._link = server, update, link
        self._stop_releasing = threading.Event()
        self._answer: Future = server.take_update.remote(update, arguments).future()
        # verl's sender blocks this thread's loop, and waits for ever for a receiver that has died.
        self._answer.add_done_callback(self._release_the_sender_if_lost)
        _syncs[f"ipc://{link.path(0)}"] = self

    def __await__(self) -> Any:
        return self.finish().__await__()

    async def finish(self) -> SyncReport | None:
        report = None
        try:
            report = await asyncio.wrap_future(self._answer)
        except ReplicaLost:
            self._update.was_missed = True
        except RolloutError:
            self._update.remove_files()
            raise
        await self._server.record_update.remote(self._update)
        return report

    def make_way(self) -> None:
        """For the next one, whose sender may have the same address."""
        self._stop_releasing.set()

    async def copying(self, weights: Any) -> AsyncIterator[tuple[str, Tensor]]:
        is_kept, unsaved, size = self._update.folder is not None, dict[str, Tensor](), 0
        files: list[str] = []
        async for name, tensor in ensure_async_iterator(weights):
            # A delta is of no use without every one before it.
            if is_kept := is_kept and not PART.fullmatch(name):
                unsaved[name] = tensor.detach().to("cpu", copy=True).contiguous()
                if (size := size + tensor.nbytes) >= FILE_BYTES:
                    is_kept, unsaved, size = self._save(unsaved, files), {}, 0
            yield name, tensor
        if is_kept and (not unsaved or self._save(unsaved, files)):
            self._update.files = files

    def _save(self, tensors: dict[str, Tensor], files: list[str]) -> bool:
        file = Path(str(self._update.folder), f"{len(files)}.safetensors")
        try:
            file.parent.mkdir(exist_ok=True)
            save_file(tensors, file)
        except (OSError, SafetensorError) as error:
            logger.warning("If its replica dies, it must wait for the next update: %s was not written: %s", file, error)
            self._update.remove_files()
            return False
        files.append(str(file))
        return True

    def _release_the_sender_if_lost(self, answer: Future) -> None:
        error = answer.exception()
        # A server that refuses an update releases the sender itself.
        if error is not None and (isinstance(error, ReplicaLost) or not isinstance(error, RolloutError)):
            threading.Thread(target=release_sender, args=(self._link, self._stop_releasing), daemon=True).start()


@functools.cache
def _copy_what_is_sent() -> None:
    """verl-omni sends an adapter with a sender of its own making, so no method of ours is handed the tensors."""
    send = BucketedWeightSender.async_send_weights

    @functools.wraps(send)
    async def copy_and_send(sender: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        sync = _syncs.pop(sender.zmq_handle, None)
        return await send(sender, weights if sync is None else sync.copying(weights), *args, **kwargs)

    patch(BucketedWeightSender, "async_send_weights", copy_and_send)
