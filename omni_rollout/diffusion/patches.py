"""Changes to vllm-omni's transformers, for which it has no hook. Neither changes what is computed."""

import functools
import types
from typing import Any

from torch import Tensor, nn
from vllm_omni.diffusion.attention.layer import Attention


def keep_caches_in_instances(transformer: nn.Module) -> None:
    """A method under `lru_cache` keeps its module for ever, and with it memory that the next launch needs freed."""
    for module in transformer.modules():
        for name, method in vars(type(module)).items():
            if hasattr(method, "cache_parameters"):
                cache = functools.lru_cache(**method.cache_parameters())
                setattr(module, name, cache(types.MethodType(method.__wrapped__, module)))


def attend_with_masks_in_one_graph(transformer: nn.Module) -> None:
    """Padded passes use PyTorch's attention. FlashAttention would read the mask on the host, in every block."""
    module: Any
    for module in transformer.modules():
        sdpa = module.sdpa_fallback if isinstance(module, Attention) else None
        if sdpa is not None and not isinstance(module.attention, type(sdpa)):
            module.attention = _SdpaForMasks(module.attention, sdpa)


class _SdpaForMasks:
    def __init__(self, usual: Any, sdpa: Any) -> None:
        self.usual, self.sdpa = usual, sdpa

    def __getattr__(self, name: str) -> Any:
        return getattr(self.usual, name)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, metadata: Any = None) -> Tensor:
        masked = metadata is not None and metadata.attn_mask is not None
        return (self.sdpa if masked else self.usual).forward(query, key, value, metadata)
