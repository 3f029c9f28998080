"""Where a launch keeps the encoders, and the host's copy of the weights."""

import logging
from dataclasses import dataclass, field, replace

from ray._common.utils import get_system_memory
from ray._private.utils import get_used_memory
from vllm_omni.platforms import current_omni_platform

from omni_rollout.api.config import ServerConfig
from omni_rollout.base.devices import platform_setting
from omni_rollout.diffusion.launching.fitting import (
    GIB,
    PLACEMENTS,
    USABLE,
    Placement,
    best_placement,
    check_fit,
    lay_out,
)
from omni_rollout.diffusion.launching.launch import device_memory
from omni_rollout.pipelines.family import Family
from omni_rollout.weights.host_copy import SCRATCH

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MemoryPlan:
    encoders: Placement
    copy_is_in_memory: bool
    peaks: dict[Placement, int] = field(default_factory=dict)
    """What the first rank needs with the encoders in each place, if the choice is left to it."""

    def placement_on_this_device(self) -> Placement:
        """On a worker, before it loads. A colocated trainer has loaded first, and keeps some of the device."""
        if not self.peaks:
            return self.encoders
        placement = best_placement(self.peaks, free := current_omni_platform.get_free_memory())
        if placement != self.encoders:
            logger.warning("Only %.1f GiB of the device are free, so %s", free / GIB, PLACEMENTS[placement])
        return placement


def plan_memory(family: Family, config: ServerConfig, pass_tokens: int, sleeps: bool) -> MemoryPlan:
    """A launch that cannot fit even an empty device ends here, before any weights are read."""
    has_own_memory = platform_setting(current_omni_platform, "has_own_memory", True)
    unplanned = MemoryPlan("device" if config.encoders == "auto" else config.encoders, has_own_memory)
    if (memory := device_memory(config)) is None:
        return unplanned
    try:
        layout = lay_out(family, config, pass_tokens, memory)
    except (RuntimeError, TypeError, AttributeError, ValueError, OSError):
        # A family need not be able to load or decode on the meta device.
        logger.warning("The launch goes on without an estimate of its memory", exc_info=True)
        return unplanned
    check_fit(layout, family, config, memory)
    level = logging.INFO if layout.encoders in ("device", config.encoders) else logging.WARNING
    sizes = layout.peak() / GIB, memory / GIB
    logger.log(level, "A rank needs about %.1f of %.1f GiB, and %s", *sizes, PLACEMENTS[layout.encoders])
    is_open = config.encoders == "auto" and not config.options.device_memory
    # The worker may yet move the encoders to the host.
    on_host = (replace(layout, encoders="host") if is_open else layout).on_host(sleeps)
    in_memory = has_own_memory and _host_has_room(on_host, config)
    return MemoryPlan(layout.encoders, in_memory, layout.peaks() if is_open else {})


def _host_has_room(size: int, config: ServerConfig) -> bool:
    """For so many bytes of each replica that this node will have. Ray knows a container's limit too."""
    replicas = max(1, (config.given.get("n_gpus_per_node") or 1) // config.parallelism.ranks)
    free = get_system_memory() - get_used_memory()
    if replicas * size > USABLE * free:
        message = "%d replica(s) need %.1f GiB each for their weights, and the host has %.1f free; they go to %s"
        logger.warning(message, replicas, size / GIB, free / GIB, SCRATCH)
    return replicas * size <= USABLE * free
