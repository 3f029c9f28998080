"""The server's methods for changing the weights."""

import asyncio
import threading
import uuid
from collections.abc import Sequence
from typing import Any

from omni_rollout.base.errors import RolloutError, WeightSyncError
from omni_rollout.server.supervisor import Supervisor
from omni_rollout.weights.address import SyncLink, machine_id
from omni_rollout.weights.lora_config import plain_lora_config
from omni_rollout.weights.receiver import release_sender
from omni_rollout.weights.report import SyncReport
from omni_rollout.weights.sender import send_weights
from omni_rollout.weights.sources import Source, read_source

# An update has many messages, each of which has `sync_timeout` to arrive.
UPDATE_DEADLINE_IN_TIMEOUTS = 3


class WeightSyncing:
    _supervisor: Supervisor
    _replica_rank: int
    _job_id: str
    _stop_rescue = threading.Event()

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Each worker's result, or a weight update's report. A failure on any worker raises."""
        kwargs = dict(kwargs or {})
        if method == "update_weights_from_ipc":
            return await self._receive(*args, **kwargs, deadline=timeout)
        if method == "set_pending_lora_peft_config":
            args, kwargs = [plain_lora_config(*args, **kwargs)], {}
        return await self._supervisor.ask(method, self._supervisor.engine.rpc(method, *args, **kwargs), timeout)

    async def update_weights(self, weights: Any, peft_config: Any = None, version: int | None = None) -> SyncReport:
        """Load a state dict, an adapter, or a safetensors file or folder on the server's machine."""
        source = await asyncio.to_thread(read_source, weights, peft_config)
        is_lora = source.peft_config is not None
        return await self._receive(source.peft_config, is_lora, True, uuid.uuid4().hex, version=version, source=source)

    async def remove_lora(self, version: int | None = None) -> SyncReport:
        """Go back to the base weights. This counts as an update."""
        return await self._supervisor.update(lambda: self._supervisor.rpc("remove_adapter"), version)

    async def get_sync_link(self, update_id: str | None = None) -> SyncLink:
        """Where a sender on this machine meets the workers."""
        engine = self._supervisor.engine
        timeout = engine.config.options.sync_timeout
        return SyncLink(self._job_id, self._replica_rank, update_id, engine.ranks, timeout, machine_id())

    async def _receive(
        self,
        peft_config: Any = None,
        base_sync_done: bool = False,
        use_shm: bool = False,
        zmq_update_id: str | None = None,
        *,
        version: int | None = None,
        deadline: float | None = None,
        source: Source | None = None,
    ) -> SyncReport:
        """With a `source`, this process is the sender, and starts once the workers are about to listen."""
        received, over = False, threading.Event()

        async def apply() -> list[Any]:
            nonlocal received
            self._stop_rescue.set()
            link = await self.get_sync_link(zmq_update_id)
            arguments = plain_lora_config(peft_config), base_sync_done, use_shm, zmq_update_id, vars(link)
            receiving = self._supervisor.engine.rpc("update_weights_from_ipc", *arguments)
            limit = deadline or UPDATE_DEADLINE_IN_TIMEOUTS * link.timeout
            send = asyncio.to_thread(send_weights, source, link, over.is_set) if source else asyncio.sleep(0)
            sending = asyncio.create_task(send)
            try:
                reports, received = await self._supervisor.ask("a weight update", receiving, limit), True
            finally:
                over.set()
                await asyncio.wait([sending])
            if (fault := sending.exception()) is not None:
                raise WeightSyncError(f"the weights could not be sent: {fault}") from fault
            return reports

        try:
            return await self._supervisor.update(apply, version)
        except RolloutError:
            if source is None and not received:
                self._rescue(zmq_update_id)
            raise

    def _rescue(self, update_id: str | None) -> None:
        """verl's sender has no timeout, and sees this call's error only after its last bucket is acknowledged."""
        self._stop_rescue = threading.Event()
        link = SyncLink(self._job_id, self._replica_rank, update_id)
        threading.Thread(target=release_sender, args=(link, self._stop_rescue), daemon=True).start()
