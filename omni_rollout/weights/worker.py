"""The methods that every engine's workers gain: weight sync, tracing and a ping."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from omni_rollout.base.devices import wait_for
from omni_rollout.base.errors import RolloutError
from omni_rollout.weights.address import SyncLink
from omni_rollout.weights.lora_config import plain_lora_config
from omni_rollout.weights.policy import Policy
from omni_rollout.weights.transports import Offer
from omni_rollout.weights.transports.broadcast import receive_broadcast
from omni_rollout.weights.transports.bucket_protocol import receive_buckets
from omni_rollout.weights.update import IncomingUpdate, report_of

logger = logging.getLogger(__name__)


class ColocatedWorker:
    """Mixed into an engine's worker class, whose constructor does not call ours."""

    device: torch.device
    local_rank: int
    _pending_lora: dict[str, Any] | None = None
    _trace: tuple[torch.profiler.profile, str] | None = None

    def rollout_policy(self) -> Policy:
        """The same object each time."""
        raise NotImplementedError

    def ping(self) -> int:
        """Raises if an earlier error has left the device unusable."""
        wait_for(self.device)
        return os.getpid()

    def park_adapter(self, parked: bool) -> None:
        self.rollout_policy().move_adapter(torch.device("cpu") if parked else self.device)

    def set_pending_lora_peft_config(self, peft_config: Any) -> None:
        """Make the next update a LoRA."""
        self._pending_lora = plain_lora_config(peft_config)

    def update_weights_from_ipc(
        self,
        peft_config: Any = None,
        base_sync_done: bool = False,
        use_shm: bool = False,
        zmq_update_id: str | None = None,
        link: dict[str, Any] | None = None,
        was_seen: bool = False,
    ) -> dict[str, Any]:
        """From verl's sender. The handshake, not `use_shm`, says how the tensors come."""
        pending, self._pending_lora = self._pending_lora, None
        lora = plain_lora_config(peft_config) if peft_config and base_sync_done else pending
        job, replica = os.environ.get("VERL_RAY_JOB_ID", "0"), int(os.environ.get("VERL_REPLICA_RANK", "0"))
        place = SyncLink(**link) if link else SyncLink(job, replica, zmq_update_id)

        def receive() -> dict[str, Any]:
            update = IncomingUpdate(self.rollout_policy(), lora)
            receive_buckets(place.path(self.local_rank), place.timeout, self.device, update.take, was_seen)
            return update.finish()

        return self._reporting_errors(receive)

    def receive_offer(self, offered: dict[str, Any], link: dict[str, Any] | None) -> dict[str, Any]:
        """From our own sender. Without a link, the offer is only checked."""

        def receive() -> dict[str, Any]:
            offer = Offer(**offered)
            update = IncomingUpdate(self.rollout_policy(), offer.manifest.peft_config, offer.manifest)
            update.check()
            if link is None:
                return {"unchanged": True}
            place = SyncLink(**link)
            if offer.rendezvous is None:
                receive_buckets(place.path(self.local_rank), place.timeout, self.device, update.take, was_seen=True)
            else:
                receive_broadcast(offer, self.local_rank, place.timeout, self.device, update.take)
            return update.finish()

        return self._reporting_errors(receive)

    def describe_weights(self) -> dict[str, Any]:
        return self.rollout_policy().describe().model_dump()

    @torch.no_grad()
    def remove_adapter(self) -> dict[str, Any]:
        self.rollout_policy().set_adapter({}, None)
        return report_of(self.rollout_policy(), "lora", [])

    def start_trace(self, stem: str) -> None:
        if self._trace is None:
            Path(stem).parent.mkdir(parents=True, exist_ok=True)
            self._trace = torch.profiler.profile(record_shapes=True), stem
            self._trace[0].start()

    def stop_trace(self) -> str | None:
        if self._trace is None:
            return None
        (profiler, stem), self._trace = self._trace, None
        profiler.stop()
        path = f"{stem}-rank-{self.local_rank}-{time.time_ns()}.trace.json"
        profiler.export_chrome_trace(path)
        return path

    @torch.no_grad()
    def _reporting_errors(self, update: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A failed update's report has its `error`, and says whether the weights are `unchanged`."""
        before = self.rollout_policy().changes
        try:
            return update()
        except Exception as error:
            logger.warning("The weight update failed: %r", error, exc_info=not isinstance(error, RolloutError))
            message = str(error) if isinstance(error, RolloutError) else repr(error)
            return {"error": message, "unchanged": self.rollout_policy().changes == before}
