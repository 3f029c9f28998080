"""The `verl.plugins` entry point. Importing it makes `rollout.name=omni_rollout` known to verl.

Every process that imports verl imports this, whichever engine it uses. So the rest is imported only when it is needed.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig
from verl.utils import device
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from omni_rollout.verl.whole_config import NAME, ROLLOUT, setting


def _judging_first(auto_set_device: Callable[..., Any]) -> Callable[..., Any]:
    """Each trainer's `main` begins by handing its whole config to this function. verl has no hook for that."""

    @functools.wraps(auto_set_device)
    def judge_and_set_device(config: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(config, DictConfig) and setting(config, f"{ROLLOUT}.name") == NAME:
            pkgutil.resolve_name("omni_rollout.verl.launch:prepare_launch")(config)
        return auto_set_device(config, *args, **kwargs)

    return judge_and_set_device


RolloutReplicaRegistry.register(NAME, lambda: pkgutil.resolve_name("omni_rollout.verl.replica:OmniRolloutReplica"))
_ROLLOUT_REGISTRY[NAME, "async"] = "omni_rollout.verl.server_adapter.OmniRolloutAdapter"
# Without it, each replica still judges what it can see.
if hasattr(device, "auto_set_device"):
    device.auto_set_device = _judging_first(device.auto_set_device)
