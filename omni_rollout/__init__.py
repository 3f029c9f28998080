"""A rollout engine for reinforcement learning on diffusion and multimodal models."""

import importlib
from typing import TYPE_CHECKING, Any

from omni_rollout.errors import EngineError, InputError, RolloutError, UnavailableError, WeightSyncError
from omni_rollout.token_ids import normalize_token_ids

if TYPE_CHECKING:
    from omni_rollout.files.folder import load_rollouts
    from omni_rollout.http.client import RolloutClient
    from omni_rollout.local_ray import start_local_ray
    from omni_rollout.pool.failure import SamplingError
    from omni_rollout.pool.pool import RolloutPool
    from omni_rollout.replay import ReplayCheck, check_replay
    from omni_rollout.server.actor import RolloutServer
    from omni_rollout.server.config import RolloutMode
    from omni_rollout.server.outputs import DiffusionOutput, GroupOutput
    from omni_rollout.tokens.output import TokenOutput
    from omni_rollout.weights.push import push_weights

__all__ = [
    "DiffusionOutput",
    "EngineError",
    "GroupOutput",
    "InputError",
    "ReplayCheck",
    "RolloutClient",
    "RolloutError",
    "RolloutMode",
    "RolloutPool",
    "RolloutServer",
    "SamplingError",
    "TokenOutput",
    "UnavailableError",
    "WeightSyncError",
    "check_replay",
    "load_rollouts",
    "normalize_token_ids",
    "push_weights",
    "start_local_ray",
]

# These import torch or more, so they load on first use.
_MODULES = {
    "DiffusionOutput": "server.outputs",
    "GroupOutput": "server.outputs",
    "ReplayCheck": "replay",
    "RolloutClient": "http.client",
    "RolloutMode": "server.config",
    "RolloutPool": "pool.pool",
    "RolloutServer": "server.actor",
    "SamplingError": "pool.failure",
    "TokenOutput": "tokens.output",
    "check_replay": "replay",
    "load_rollouts": "files.folder",
    "push_weights": "weights.push",
    "start_local_ray": "local_ray",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
