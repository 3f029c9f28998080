"""vllm-omni on a machine with no accelerator."""

from typing import Any

import psutil
import torch
from vllm.platforms.cpu import CpuPlatform
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum

from omni_rollout.cpu.cores import usable_cores
from omni_rollout.cpu.heap import return_freed_memory


def _always(answer: Any) -> Any:
    return staticmethod(lambda *_, **__: answer)


class CpuOmniPlatform(OmniPlatform, CpuPlatform):
    _omni_enum = OmniPlatformEnum.OOT
    max_batch_tokens = 8192
    """A larger pass runs no faster."""
    has_own_memory = False
    give_memory_back = staticmethod(return_freed_memory)

    is_available = _always(True)
    get_torch_device = _always(torch.device("cpu"))
    get_diffusion_worker_cls = _always("omni_rollout.cpu.diffusion_worker.CpuDiffusionWorker")
    get_default_stage_config_path = _always("vllm_omni/deploy")
    # Any number of ranks can share the cores.
    get_device_count = _always(max(8, usable_cores()))
    # Nothing runs ahead of the caller, and torch keeps neither a cache nor a peak for host memory.
    get_device_version = synchronize = empty_cache = reset_peak_memory_stats = record_device_event = _always(None)
    max_memory_allocated = max_memory_reserved = _always(0)
    get_device_total_memory = _always(psutil.virtual_memory().total)
    # Compiled blocks measured no faster here, and took minutes to compile.
    supports_torch_inductor = _always(False)
    # A trainer's config names a GPU kernel, and there is one backend here.
    validate_diffusion_attn_backend = _always(None)
    get_diffusion_attn_backend_cls = _always("omni_rollout.cpu.attention.CpuSdpaBackend")

    @classmethod
    def get_free_memory(cls, device: Any = None) -> int:
        return psutil.virtual_memory().available

    @classmethod
    def get_device_memory(cls, device: Any = None) -> tuple[int, int]:
        return cls.get_free_memory(), cls.get_device_total_memory()
