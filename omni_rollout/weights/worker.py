"""The methods that every engine's workers gain: weight sync, tracing and a ping."""

import logging
import os
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omni_rollout.base.devices import wait_for
from omni_rollout.base.errors import RolloutError, WeightSyncError
from omni_rollout.weights.address import SyncLink
from omni_rollout.weights.lora_config import LoraSettings, plain_lora_config
from omni_rollout.weights.policy import Policy
from omni_rollout.weights.receiver import receive_buckets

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
    ) -> dict[str, Any]:
        """The report has an `error` if the update failed. The handshake, not `use_shm`, says how it comes."""
        pending, self._pending_lora = self._pending_lora, None
        lora = plain_lora_config(peft_config) if peft_config and base_sync_done else pending
        if link is None:
            job, replica = os.environ.get("VERL_RAY_JOB_ID", "0"), int(os.environ.get("VERL_REPLICA_RANK", "0"))
            link = vars(SyncLink(job, replica, zmq_update_id))
        try:
            with torch.no_grad():
                return self._receive_update(SyncLink(**link), lora)
        except Exception as error:
            logger.exception("The weight update failed")
            return {"error": str(error) if isinstance(error, RolloutError) else repr(error)}

    def remove_adapter(self) -> dict[str, Any]:
        self.rollout_policy().set_adapter({}, None)
        return self._report("lora", [])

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

    def _receive_update(self, link: SyncLink, lora: dict[str, Any] | None) -> dict[str, Any]:
        buckets: list[list[int]] = []
        adapter: dict[str, Tensor] = {}
        written: set[str] = set()

        def take(bucket: dict[str, Tensor]) -> None:
            buckets.append([tensor.nbytes for tensor in bucket.values()])
            if lora is None:
                written.update(self.rollout_policy().load(bucket))
            else:
                adapter.update({name: tensor.clone() for name, tensor in bucket.items()})

        receive_buckets(link.path(self.local_rank), link.timeout, self.device, take)
        if not any(buckets):
            raise WeightSyncError("the update held no tensors")
        if lora is not None:
            self.rollout_policy().set_adapter(adapter, LoraSettings.read(lora))
        self.rollout_policy().untrusted -= written
        return self._report("full" if lora is None else "lora", buckets)

    def _report(self, kind: str, buckets: list[list[int]]) -> dict[str, Any]:
        policy = self.rollout_policy()
        return {
            "kind": kind,
            "tensors": sum(map(len, buckets)),
            "bytes": sum(map(sum, buckets)),
            "buckets": sum(map(bool, buckets)),
            "missing": len(policy.untrusted),
            "fingerprint": policy.fingerprint(),
        }
