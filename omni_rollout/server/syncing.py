"""The server's methods for changing the weights."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from omni_rollout.base.errors import RolloutError, UnavailableError, UpdateRefused
from omni_rollout.server.supervisor import Supervisor
from omni_rollout.server.updates import AdapterRemoval, OfferedUpdate, VerlUpdate
from omni_rollout.weights.address import SyncLink, machine_id, remove_dead_sockets
from omni_rollout.weights.lora_config import plain_lora_config
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.report import SyncReport
from omni_rollout.weights.sending import on_this_loop, send_update
from omni_rollout.weights.sources import open_source
from omni_rollout.weights.transports import Offer
from omni_rollout.weights.transports.bucket_protocol import release_sender


class WeightSyncing:
    _supervisor: Supervisor
    _replica_rank: int
    _job_id: str
    _sending: asyncio.Lock
    _calling: asyncio.Lock
    _stop_rescue = threading.Event()

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Call a method of every worker. Gives each one's result, or a weight update's report. Any failure raises."""
        kwargs = dict(kwargs or {})
        if method == "set_pending_lora_peft_config":
            args, kwargs = [plain_lora_config(*args, **kwargs)], {}
        if method == "update_weights_from_ipc":
            work: Any = self._receive_from_verl(*args, **kwargs)
        else:
            work = self._call_workers(method, timeout, args, kwargs)
        try:
            # A late answer fails this call alone. The work goes on, since a worker cannot be interrupted.
            return await asyncio.wait_for(asyncio.shield(work), timeout)
        except TimeoutError:
            raise UnavailableError(
                f"{method} did not end within {timeout} s, and is still running", "timeout"
            ) from None

    async def update_weights(
        self, weights: Any, peft_config: Any = None, version: int | None = None, component: str | None = None
    ) -> SyncReport:
        """Load a state dict, a module, an adapter, or a safetensors file or folder on the server's machine."""
        link, start = await self.get_sync_link(), on_this_loop()

        def describe() -> HeldWeights:
            return start(self.describe_weights()).result()

        def make_offer(_: int, offer: Offer) -> Future:
            return start(self.receive_update(offer, version))

        def send() -> SyncReport:
            with open_source(weights, peft_config, component, describe) as source:
                [call] = send_update(source, [link], make_offer)
                return call.result()

        # Senders that waited for their turn in threads could take every thread there is.
        async with self._sending:
            return await asyncio.to_thread(send)

    async def remove_lora(self, version: int | None = None) -> SyncReport:
        """Go back to the base weights. This counts as an update."""
        return await self._supervisor.update(AdapterRemoval(self._supervisor), version)

    async def get_sync_link(self, update_id: str | None = None) -> SyncLink:
        """Where a sender on this machine meets the workers."""
        engine = self._supervisor.engine
        timeout = engine.config.options.sync_timeout
        return SyncLink(self._job_id, self._replica_rank, update_id, engine.ranks, timeout, machine_id())

    async def describe_weights(self) -> HeldWeights:
        """What the engine holds, for our own senders."""
        return await self._supervisor.describe_weights()

    async def set_restoring(self, restoring: bool) -> None:
        """For the pool: hold requests back across several updates."""
        self._supervisor.gate.enter(self._supervisor.life.restore(restoring))

    async def receive_update(self, offer: Offer, version: int | None = None) -> SyncReport:
        """Take the update that one of our own senders offers."""
        update = OfferedUpdate(self._supervisor, await self.get_sync_link(offer.update_id), offer)
        try:
            with update.keeping_the_sender_waiting():
                return await self._supervisor.update(update, version)
        finally:
            await asyncio.to_thread(remove_dead_sockets, update.link)

    async def _call_workers(
        self, method: str, timeout: float | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[Any]:
        # A crowd of these waits here, and not ahead of an abort or a ping.
        async with self._calling:
            engine = self._supervisor.engine
            deadline = max(timeout or 0, engine.config.options.stall_timeout)
            return await self._supervisor.ask(method, lambda: engine.rpc(method, *args, **kwargs), deadline)

    async def _receive_from_verl(
        self,
        peft_config: Any = None,
        base_sync_done: bool = False,
        use_shm: bool = False,
        zmq_update_id: str | None = None,
        *,
        version: int | None = None,
        **unknown: Any,
    ) -> SyncReport:
        """The handshake, not `use_shm`, says how the tensors come."""
        self._stop_rescue.set()
        update = None
        try:
            if asked := [name for name, value in unknown.items() if value not in (None, False)]:
                message = "is not known here, and may change what the tensors mean. Send whole tensors"
                raise UpdateRefused(message, asked[0])
            link, lora = await self.get_sync_link(zmq_update_id), plain_lora_config(peft_config)
            update = VerlUpdate(self._supervisor, link, lora if peft_config and base_sync_done else None)
            return await self._supervisor.update(update, version)
        except RolloutError:
            if update is None or not update.was_received:
                self._rescue(zmq_update_id)
            raise

    def _rescue(self, update_id: str | None) -> None:
        """verl's sender has no timeout, and sees this call's error only after its last bucket is acknowledged."""
        self._stop_rescue = threading.Event()
        link = SyncLink(self._job_id, self._replica_rank, update_id)
        threading.Thread(target=release_sender, args=(link, self._stop_rescue), daemon=True).start()
