"""What a trainer's worker calls its replica with."""

import gc
from typing import Any

import ray
from verl.workers.rollout.vllm_rollout import ServerAdapter

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.verl.recovery.sync import Sync
from omni_rollout.weights.address import SyncLink, unique_job_id

SYNC_ARGUMENTS = ("peft_config", "base_sync_done", "use_shm", "zmq_update_id")


class OmniRolloutAdapter(ServerAdapter):
    """verl's own, with a socket for weights that no other cluster can have, and a sync that outlasts its replica."""

    zmq_handle: str
    _sync: Sync | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        verls_job = f"-{ray.get_runtime_context().get_job_id()}-replica-"
        if verls_job not in self.zmq_handle:
            raise WeightSyncError(f"this verl names its socket for weights in a new way: {self.zmq_handle}")
        self.zmq_handle = self.zmq_handle.replace(verls_job, f"-{unique_job_id()}-replica-")
        # verl collects garbage twice in each sync, and would walk through every imported module each time.
        gc.collect()
        gc.freeze()

    async def _execute_method(
        self,
        method: str,
        non_block: bool = False,
        timeout: float | None = None,
        args: tuple = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if method != "update_weights_from_ipc" or not self._ensure_server_handle():
            return await super()._execute_method(method, non_block, timeout, args, kwargs)
        arguments = dict(zip(SYNC_ARGUMENTS, args, strict=False)) | (kwargs or {})
        server, ranks = self.server_handle, self.config.tensor_model_parallel_size
        update = await server.plan_update.remote(arguments.get("peft_config"), bool(arguments.get("base_sync_done")))
        if self._sync is not None:
            self._sync.make_way()
        link = SyncLink(unique_job_id(), self.replica_rank, arguments.get("zmq_update_id"), ranks)
        self._sync = Sync(server, update, link, arguments)
        return self._sync if non_block else await self._sync
