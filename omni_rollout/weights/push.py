"""Sending weights to a server actor in one call."""

from typing import Any

import ray

from omni_rollout.base.errors import InputError
from omni_rollout.weights.report import read_version
from omni_rollout.weights.sending import BUCKET_BYTES, send_update
from omni_rollout.weights.sharded import follows
from omni_rollout.weights.sources import open_source


def push_weights(
    server: Any,
    weights: Any,
    peft_config: Any = None,
    *,
    version: int | None = None,
    bucket_bytes: int = BUCKET_BYTES,
    component: str | None = None,
) -> Any:
    """Load a state dict, a module, a PEFT adapter or a safetensors path into a `RolloutServer` actor. Gives a report.

    Every rank of a model that FSDP2 has sharded calls this. Rank 0 sends, and the others get None.
    """
    if follows(weights):
        return None

    def describe() -> Any:
        if server is None:
            raise InputError("may be None only on the other ranks of a sharded model", "server")
        return ray.get(server.describe_weights.remote())

    with open_source(weights, peft_config, component, describe) as source:
        version, links = read_version(version), [ray.get(server.get_sync_link.remote())]
        [call] = send_update(
            source, links, lambda _, offer: server.receive_update.remote(offer, version).future(), "auto", bucket_bytes
        )
        return call.result()
