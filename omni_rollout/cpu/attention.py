"""Diffusion attention on a CPU."""

from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend, SDPAImpl

from omni_rollout.base.upstream import patch

# Upstream's method raises on a CPU, and its CUDA branch is plain PyTorch. A subclass would not do: some releases
# build this class themselves for float32.
patch(SDPAImpl, "forward", SDPAImpl.forward_cuda)


class CpuSdpaBackend(SDPABackend):
    """Naming it to vllm-omni imports this module."""
