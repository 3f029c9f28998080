"""The platform entry points. Each answers only where no accelerator and no other plugin does."""

import importlib.metadata
import os
from collections.abc import Callable, Iterable, Mapping

from omni_rollout.base.quiet import hide

EXPECTED_WARNINGS = {
    "torch.utils.cpp_extension": "No CUDA runtime",
    "vllm.config.vllm": "Inductor compilation was disabled|requires Triton",
    "vllm_omni.diffusion.worker.diffusion_model_runner": "does not support torch inductor",
    "vllm_omni.worker.gpu_memory_utils": "NVML init failed",
}
"""By logger. They say only that there is no GPU."""
OUR_NAME = "omni_rollout_cpu"
Probe = Callable[[], str | None]


def vllm_platform() -> str | None:
    from vllm.platforms import builtin_platform_plugins

    # A native CPU build of vLLM answers its own probe, and so keeps its kernels.
    if _is_claimed(builtin_platform_plugins, "vllm.platform_plugins"):
        return None
    # A library that vLLM 0.27 imports would compile a CUDA extension in the background, in every process.
    os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")
    for logger, message in EXPECTED_WARNINGS.items():
        hide(logger, message)
    return "omni_rollout.cpu.vllm_platform.PlainCpuPlatform"


def omni_platform() -> str | None:
    from vllm.platforms import current_platform
    from vllm_omni.platforms import builtin_omni_platform_plugins

    if not current_platform.is_cpu() or _is_claimed(builtin_omni_platform_plugins, "vllm_omni.platform_plugins"):
        return None
    return "omni_rollout.cpu.omni_platform.CpuOmniPlatform"


def _is_claimed(built_in: Mapping[str, Probe], group: str) -> bool:
    others = [entry for entry in importlib.metadata.entry_points(group=group) if entry.name != OUR_NAME]
    probes: Iterable[Probe] = [*built_in.values(), *(lambda entry=entry: entry.load()() for entry in others)]
    return any(map(_answers, probes))


def _answers(probe: Probe) -> bool:
    try:
        return probe() is not None
    except Exception:
        # vLLM runs the same probes, logs what they raise, and takes it for a no.
        return False
