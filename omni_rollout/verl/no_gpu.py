"""verl's trainer on a machine with no GPU. Name this module in `VERL_USE_EXTERNAL_MODULES`, as `rehearse` does.

Ray's resource stays `GPU`, so that a config places its workers as it would on a cluster.
"""

import contextlib
import functools
import os
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA

from omni_rollout.base.upstream import patch


def _nothing(*_: Any, **__: Any) -> None:
    """For calls that only a GPU needs."""


def _no_bytes(*_: Any) -> int:
    return 0


class _HostDevice:
    """What verl calls on `torch.cuda`."""

    empty_cache = ipc_collect = set_device = synchronize = reset_peak_memory_stats = staticmethod(_nothing)
    memory_allocated = memory_reserved = max_memory_allocated = max_memory_reserved = staticmethod(_no_bytes)
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    get_rng_state, set_rng_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)

    def is_available(self) -> bool:
        return True

    def get_device_name(self, *_: Any) -> str:
        return "CPU"

    def get_device_properties(self, *_: Any) -> Any:
        return SimpleNamespace(total_memory=psutil.virtual_memory().total)

    def mem_get_info(self, *_: Any) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total


class _DeviceName(str):
    """verl passes the current device to `.to()`, and also formats it as the index in `name:index`."""

    def __format__(self, spec: str) -> str:
        return "0"


class NoGpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = _HostDevice()
    set_device = synchronize = empty_cache = set_allocator_settings = profiler_start = profiler_stop = _nothing

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return _DeviceName("cpu")

    def device_count(self) -> int:
        return 1

    def get_device_uuid(self, device_id: Any) -> str:
        return "CPU"

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_ipc_supported(self) -> bool:
        """Weights then go through shared memory."""
        return False

    def nvtx_range(self, msg: str) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()


def _fix_argument(owner: Any, method: str, name: str, value: Any) -> None:
    @functools.wraps(function := getattr(owner, method))
    def changed(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **(kwargs | {name: value} if name in kwargs else kwargs))

    patch(owner, method, changed)


# Importing verl has chosen a platform already, and `set_platform` would warn of that in every process.
patch(platform_manager, "_current_platform", NoGpuPlatform())
# verl's training engines are registered by device.
os.environ.setdefault("VERL_ENGINE_DEVICE", "cuda")
# verl asks for `cpu:gloo,cpu:gloo`, which torch refuses.
_fix_argument(torch.distributed, "init_process_group", "backend", "gloo")
# FSDP2 pins the weights of a reference model or a teacher, which needs a GPU's driver.
patch(torch.Tensor, "pin_memory", lambda tensor, *_: tensor)
# FSDP1 broadcasts its first weights only between GPUs. Every rank has loaded them anyway.
_fix_argument(FullyShardedDataParallel, "__init__", "sync_module_states", False)
