"""vllm-omni on a machine with no accelerator."""

from typing import Any

import psutil
import torch
from vllm.platforms.cpu import CpuPlatform
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum

from omni_rollout.cpu.cores import usable_cores


class CpuOmniPlatform(OmniPlatform, CpuPlatform):
    _omni_enum = OmniPlatformEnum.OOT
    max_batch_tokens = 8192
    """A larger pass runs no faster."""

    @classmethod
    def get_torch_device(cls, local_rank: int | None = None) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def get_device_count(cls) -> int:
        # Any number of ranks can share the cores.
        return max(8, usable_cores())

    @classmethod
    def get_device_version(cls) -> None:
        return None

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def synchronize(cls) -> None:
        """Nothing runs ahead of the caller."""

    @classmethod
    def empty_cache(cls) -> None:
        """torch caches no host memory."""

    @classmethod
    def get_free_memory(cls, device: Any = None) -> int:
        return psutil.virtual_memory().available

    @classmethod
    def get_device_memory(cls, device: Any = None) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def reset_peak_memory_stats(cls, device: Any = None) -> None:
        """torch keeps no peak for host memory, so the two calls below report none."""

    @classmethod
    def max_memory_allocated(cls, device: Any = None) -> int:
        return 0

    max_memory_reserved = max_memory_allocated

    @classmethod
    def supports_torch_inductor(cls) -> bool:
        # Compiled blocks measured no faster here, and took minutes to compile.
        return False

    @classmethod
    def validate_diffusion_attn_backend(cls, selected_backend: str) -> None:
        """A trainer's config names a GPU kernel, and there is one backend here."""

    @classmethod
    def get_diffusion_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "omni_rollout.cpu.attention.CpuSdpaBackend"

    @classmethod
    def get_diffusion_worker_cls(cls) -> str:
        return "omni_rollout.cpu.diffusion_worker.CpuDiffusionWorker"
