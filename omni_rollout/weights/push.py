"""Sending weights to a server actor in one call."""

import uuid
from typing import Any

import ray

from omni_rollout.weights.address import machine_id
from omni_rollout.weights.report import SyncReport
from omni_rollout.weights.sender import BUCKET_BYTES, send_weights
from omni_rollout.weights.sources import read_source


def push_weights(
    server: Any, weights: Any, peft_config: Any = None, *, version: int | None = None, bucket_bytes: int = BUCKET_BYTES
) -> SyncReport:
    """Load a state dict, a module, a PEFT adapter or a safetensors path into a `RolloutServer` actor.

    On the actor's machine the tensors stream through shared memory. From another, they go through Ray.
    """
    source = read_source(weights, peft_config)
    link = ray.get(server.get_sync_link.remote(uuid.uuid4().hex))
    if link.machine != machine_id():
        tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in source.tensors()}
        return ray.get(server.update_weights.remote(tensors, source.peft_config, version))
    arguments = {
        "peft_config": source.peft_config,
        "base_sync_done": source.peft_config is not None,
        "use_shm": True,
        "zmq_update_id": link.update_id,
        "version": version,
    }
    update = server.collective_rpc.remote("update_weights_from_ipc", kwargs=arguments)
    send_weights(source, link, lambda: bool(ray.wait([update], timeout=0)[0]), bucket_bytes)
    return ray.get(update)
