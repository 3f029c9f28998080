"""Diffusion attention on a CPU."""

from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend, SDPAImpl


class CpuSdpaImpl(SDPAImpl):
    # Upstream's CUDA branch is plain PyTorch.
    forward = SDPAImpl.forward_cuda


class CpuSdpaBackend(SDPABackend):
    @staticmethod
    def get_impl_cls() -> type[SDPAImpl]:
        return CpuSdpaImpl
