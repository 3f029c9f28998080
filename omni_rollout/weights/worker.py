"""The methods that every engine's workers gain: weight sync, tracing and a ping."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file

from omni_rollout.base.devices import wait_for
from omni_rollout.base.errors import RolloutError, TransferFailed
from omni_rollout.weights.address import SyncLink
from omni_rollout.weights.loader import WeightLoader
from omni_rollout.weights.lora_config import plain_lora_config
from omni_rollout.weights.report import RankFailure, RankReport
from omni_rollout.weights.transports import Offer, Transfer
from omni_rollout.weights.transports.broadcast import receive_broadcast
from omni_rollout.weights.transports.bucket_protocol import receive_buckets
from omni_rollout.weights.update import IncomingUpdate, report_of

logger = logging.getLogger(__name__)
Answer = TypeVar("Answer")


class ColocatedWorker:
    """Mixed into an engine's worker class, whose constructor does not call ours."""

    device: torch.device
    local_rank: int
    _pending_lora: dict[str, Any] | None = None
    _trace: tuple[torch.profiler.profile, str] | None = None

    def weight_loader(self) -> WeightLoader:
        """The same object each time."""
        raise NotImplementedError

    def ping(self) -> int:
        """Raises if an earlier error has left the device unusable."""
        wait_for(self.device)
        return os.getpid()

    def park_adapter(self, parked: bool) -> None:
        self.weight_loader().move_adapter(torch.device("cpu") if parked else self.device)

    def set_pending_lora_peft_config(self, peft_config: Any) -> None:
        """Make the next update a LoRA."""
        self._pending_lora = plain_lora_config(peft_config)

    def update_weights_from_ipc(
        self,
        peft_config: Any = None,
        base_sync_done: bool = False,
        use_shm: bool = False,
        zmq_update_id: str | None = None,
    ) -> RankReport | RankFailure:
        """For a server of verl's own, which calls its workers with this."""
        job, replica = os.environ.get("VERL_RAY_JOB_ID", "0"), int(os.environ.get("VERL_REPLICA_RANK", "0"))
        lora = plain_lora_config(peft_config) if peft_config and base_sync_done else None
        return self.receive_transfer({"link": SyncLink(job, replica, zmq_update_id), "peft_config": lora})

    def check_offer(self, offered: dict[str, Any]) -> RankFailure | None:
        manifest = Offer(**offered).manifest
        return self._reporting_errors(IncomingUpdate(self.weight_loader(), manifest.adapter, manifest).check)

    def receive_transfer(self, message: dict[str, Any]) -> RankReport | RankFailure:
        transfer = Transfer(**message)
        link, offer, lora = transfer.link, transfer.offer, transfer.peft_config
        if offer is None:
            lora, self._pending_lora = self._pending_lora if lora is None else lora, None

        def receive() -> RankReport:
            if offer is None:
                update = IncomingUpdate.from_verl(self.weight_loader(), lora)
            else:
                update = IncomingUpdate(self.weight_loader(), offer.manifest.adapter, offer.manifest)
            update.check()
            if offer is not None and offer.rendezvous is not None:
                receive_broadcast(offer, self.local_rank, link.timeout, self.device, update.take)
            else:
                path = link.path(self.local_rank)
                receive_buckets(path, link.timeout, self.device, update.take, transfer.sender_was_seen)
            return update.finish()

        return self._reporting_errors(receive)

    def replay_update(self, files: list[str], peft_config: dict[str, Any] | None) -> RankReport | RankFailure:
        """An update of verl's, from the files in which its buckets were kept. With none, it only reports."""

        def replay() -> RankReport:
            if not files:
                return report_of(self.weight_loader(), "lora", [])
            update = IncomingUpdate.from_verl(self.weight_loader(), peft_config)
            for file in files:
                update.take(load_file(file))
            return update.finish()

        return self._reporting_errors(replay)

    def describe_weights(self) -> dict[str, Any]:
        return self.weight_loader().describe().model_dump()

    @torch.no_grad()
    def remove_adapter(self) -> RankReport:
        self.weight_loader().set_adapter({}, None)
        return report_of(self.weight_loader(), "lora", [])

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
    def _reporting_errors(self, update: Callable[[], Answer]) -> Answer | RankFailure:
        loaded = self.weight_loader().loaded
        before = loaded.changes
        try:
            return update()
        except Exception as error:
            logger.warning("The weight update failed: %r", error, exc_info=not isinstance(error, RolloutError))
            message = str(error) if isinstance(error, RolloutError) else repr(error)
            is_in_transfer = isinstance(error, TransferFailed)
            return RankFailure(error=message, unchanged=loaded.changes == before, in_transfer=is_in_transfer)
