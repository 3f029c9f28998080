"""The `verl.plugins` entry point. Importing it makes `rollout.name=omni_rollout` known to verl."""

import pkgutil

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

NAME = "omni_rollout"

RolloutReplicaRegistry.register(NAME, lambda: pkgutil.resolve_name("omni_rollout.verl.replica:OmniRolloutReplica"))
_ROLLOUT_REGISTRY[NAME, "async"] = "verl.workers.rollout.vllm_rollout.ServerAdapter"
