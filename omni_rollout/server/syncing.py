"""The server's methods for changing the weights."""

import asyncio
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from omni_rollout.api.engine import Engine
from omni_rollout.base.errors import RolloutError, WeightSyncError
from omni_rollout.server.supervisor import Lifecycle
from omni_rollout.weights.address import SyncLink, machine_id
from omni_rollout.weights.lora_config import plain_lora_config
from omni_rollout.weights.receiver import release_sender
from omni_rollout.weights.report import SyncReport
from omni_rollout.weights.sender import send_weights
from omni_rollout.weights.sources import read_source

# An update has many messages, each of which has `sync_timeout` to arrive.
UPDATE_DEADLINE_IN_TIMEOUTS = 3


class WeightSyncing:
    _life: Lifecycle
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
        return await self._life.ask(method, lambda engine: engine.rpc(method, *args, **kwargs), timeout)

    async def update_weights(self, weights: Any, peft_config: Any = None, version: int | None = None) -> SyncReport:
        """Load a state dict, an adapter, or a safetensors file or folder on the server's machine."""
        source = await asyncio.to_thread(read_source, weights, peft_config)
        link = await self.get_sync_link(uuid.uuid4().hex)
        abandoned = threading.Event()
        return await self._receive(
            source.peft_config,
            base_sync_done=source.peft_config is not None,
            use_shm=True,
            zmq_update_id=link.update_id,
            version=version,
            send=lambda: send_weights(source, link, abandoned.is_set),
            abandon=abandoned.set,
        )

    async def remove_lora(self, version: int | None = None) -> SyncReport:
        """Go back to the base weights. This counts as an update."""
        return await self._life.update(
            lambda _: self._life.ask("remove_lora", lambda engine: engine.rpc("remove_adapter")), version
        )

    async def get_sync_link(self, update_id: str | None = None) -> SyncLink:
        """Where a sender on this machine meets the workers."""
        engine = self._life.engine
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
        send: Callable[[], None] | None = None,
        abandon: Callable[[], None] | None = None,
    ) -> SyncReport:
        """`send` is given when the sender is this process, and starts once the workers are about to listen."""
        drained = False

        async def apply(engine: Engine) -> list[Any]:
            nonlocal drained
            self._stop_rescue.set()
            link = await self.get_sync_link(zmq_update_id)
            arguments = plain_lora_config(peft_config), base_sync_done, use_shm, zmq_update_id, vars(link)
            sending = asyncio.ensure_future(asyncio.to_thread(send or (lambda: None)))
            try:
                reports = await self._life.ask(
                    "a weight update",
                    lambda engine: engine.rpc("update_weights_from_ipc", *arguments),
                    deadline or UPDATE_DEADLINE_IN_TIMEOUTS * link.timeout,
                )
                drained = True
            finally:
                if abandon and not (drained and not any(report.get("error") for report in reports)):
                    abandon()
                await asyncio.wait([sending])
            if (fault := sending.exception()) is not None:
                raise WeightSyncError(f"the weights could not be sent: {fault}") from fault
            return reports

        try:
            return await self._life.update(apply, version)
        except RolloutError:
            if send is None and not drained:
                self._rescue(zmq_update_id)
            raise

    def _rescue(self, update_id: str | None) -> None:
        """verl's sender has no timeout, and sees this call's error only after its last bucket is acknowledged."""
        self._stop_rescue = threading.Event()
        link = SyncLink(self._job_id, self._replica_rank, update_id)
        threading.Thread(target=release_sender, args=(link, self._stop_rescue), daemon=True).start()
