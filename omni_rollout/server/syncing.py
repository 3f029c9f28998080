"""The server's methods for changing the weights."""

import asyncio
import threading
from collections.abc import Sequence
from typing import Any

from omni_rollout.base.errors import RolloutError, UnavailableError, UpdateRefused
from omni_rollout.server.supervisor import Supervisor
from omni_rollout.weights.address import SyncLink, is_listening, machine_id, remove_dead_sockets
from omni_rollout.weights.lora_config import plain_lora_config
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.report import SyncReport, combine_reports
from omni_rollout.weights.sending import on_this_loop, send_update
from omni_rollout.weights.sources import open_source
from omni_rollout.weights.transports import Offer
from omni_rollout.weights.transports.bucket_protocol import SENDER_GONE, release_sender

# An update has many messages, each of which has `sync_timeout` to arrive.
UPDATE_DEADLINE_IN_TIMEOUTS = 3


class WeightSyncing:
    _supervisor: Supervisor
    _replica_rank: int
    _job_id: str
    _sending: asyncio.Lock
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
        if method == "set_pending_lora_peft_config":
            args, kwargs = [plain_lora_config(*args, **kwargs)], {}
        if method == "update_weights_from_ipc":
            work: Any = self._receive_from_verl(*args, **kwargs)
        else:
            engine = self._supervisor.engine
            deadline = max(timeout or 0, engine.config.options.stall_timeout)
            work = self._supervisor.ask(method, engine.rpc(method, *args, **kwargs), deadline)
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

        def send() -> SyncReport:
            with open_source(
                weights, peft_config, component, lambda: start(self.describe_weights()).result()
            ) as source:
                return send_update(source, [link], lambda _, offer: start(self.receive_update(offer, version)))[
                    0
                ].result()

        # Senders that waited for their turn in threads could take every thread there is.
        async with self._sending:
            return await asyncio.to_thread(send)

    async def remove_lora(self, version: int | None = None) -> SyncReport:
        """Go back to the base weights. This counts as an update."""
        return await self._supervisor.update(lambda: self._supervisor.rpc("remove_adapter"), version)

    async def get_sync_link(self, update_id: str | None = None) -> SyncLink:
        """Where a sender on this machine meets the workers."""
        engine = self._supervisor.engine
        timeout = engine.config.options.sync_timeout
        return SyncLink(self._job_id, self._replica_rank, update_id, engine.ranks, timeout, machine_id())

    async def describe_weights(self) -> HeldWeights:
        """For our own senders, as `receive_update` is."""
        return await self._supervisor.describe_weights()

    async def set_restoring(self, restoring: bool) -> None:
        """For the pool: hold requests back across several updates."""
        self._supervisor.gate.enter(self._supervisor.life.restore(restoring))

    async def receive_update(self, offer: Offer, version: int | None = None) -> SyncReport:
        link, offered, is_checked = await self.get_sync_link(offer.update_id), offer.model_dump(mode="json"), False

        async def check() -> None:
            nonlocal is_checked
            if not await asyncio.to_thread(is_listening, offer.rendezvous or link.path(0)):
                raise UpdateRefused(SENDER_GONE)
            if not is_checked:
                is_checked, reports = True, await self._supervisor.rpc("receive_offer", offered, None)
                if any("error" in report for report in reports):
                    combine_reports(reports, 0)

        try:
            return await self._supervisor.update(
                lambda: self._receive("receive_offer", offered, vars(link)), version, check
            )
        finally:
            await asyncio.to_thread(remove_dead_sockets, link)

    async def _receive_from_verl(
        self,
        peft_config: Any = None,
        base_sync_done: bool = False,
        use_shm: bool = False,
        zmq_update_id: str | None = None,
        *,
        version: int | None = None,
    ) -> SyncReport:
        """verl's sender makes this call first and listens afterwards, so only one that was seen can have gone."""
        self._stop_rescue.set()
        was_seen = was_received = False

        async def check() -> None:
            nonlocal was_seen
            if not (is_there := is_listening(link.path(0))) and was_seen:
                raise UpdateRefused(SENDER_GONE)
            was_seen = is_there

        async def apply() -> list[Any]:
            nonlocal was_received
            arguments = plain_lora_config(peft_config), base_sync_done, use_shm, zmq_update_id, vars(link), was_seen
            reports, was_received = await self._receive("update_weights_from_ipc", *arguments), True
            return reports

        try:
            link = await self.get_sync_link(zmq_update_id)
            plain_lora_config(peft_config)
            return await self._supervisor.update(apply, version, check)
        except RolloutError:
            if not was_received:
                self._rescue(zmq_update_id)
            raise

    async def _receive(self, method: str, *arguments: Any) -> list[Any]:
        engine = self._supervisor.engine
        deadline = UPDATE_DEADLINE_IN_TIMEOUTS * engine.config.options.sync_timeout
        return await self._supervisor.ask("a weight update", engine.rpc(method, *arguments), deadline)

    def _rescue(self, update_id: str | None) -> None:
        """verl's sender has no timeout, and sees this call's error only after its last bucket is acknowledged."""
        self._stop_rescue = threading.Event()
        link = SyncLink(self._job_id, self._replica_rank, update_id)
        threading.Thread(target=release_sender, args=(link, self._stop_rescue), daemon=True).start()
