"""What a trainer's worker calls its replica with."""

import gc
from typing import Any

import ray
from verl.workers.rollout.vllm_rollout import ServerAdapter

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.weights.address import unique_job_id


class OmniRolloutAdapter(ServerAdapter):
    """verl's own, with a socket for weights that no other cluster can have."""

    zmq_handle: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        verls_job = f"-{ray.get_runtime_context().get_job_id()}-replica-"
        if verls_job not in self.zmq_handle:
            raise WeightSyncError(f"this verl names its socket for weights in a new way: {self.zmq_handle}")
        self.zmq_handle = self.zmq_handle.replace(verls_job, f"-{unique_job_id()}-replica-")
        # verl collects garbage twice in each sync, and would walk through every imported module each time.
        gc.collect()
        gc.freeze()
