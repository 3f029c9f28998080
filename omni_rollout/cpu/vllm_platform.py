"""vLLM's CPU platform, for a wheel that was built without CPU kernels."""

from vllm.platforms.cpu import CpuPlatform


class PlainCpuPlatform(CpuPlatform):
    pass
