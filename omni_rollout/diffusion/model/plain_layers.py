"""Norms and rotary embeddings in plain PyTorch, which the compiler fuses. Each kernel of upstream's is a pass apart."""

import functools
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm_omni.diffusion.layers.rope import RotaryEmbedding, RotaryEmbeddingWan

from omni_rollout.base.upstream import patch


def use_plain_layers(block: nn.Module) -> None:
    # Qwen-Image's own kernel for its norms and its rotary embedding is used only from so many tokens on.
    os.environ.setdefault("VLLM_OMNI_FUSED_QK_NORM_ROPE_MIN_TOKENS", str(2**62))
    for module in block.modules():
        if type(module) is RMSNorm and module.variance_size_override is None:
            patch(module, "_forward_method", functools.partial(_rms_norm, module))
        elif type(module) is RotaryEmbeddingWan:
            patch(module, "_forward_method", rotated)
        elif type(module) is RotaryEmbedding and module.interleaved and module.half_head_dim:
            patch(module, "_forward_method", functools.partial(_rotated_by_position, module))


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each pair of neighbours, by its angle. Without a `stack`, each value is written by the thread that normed it."""
    pairs = x.float().unflatten(-1, (-1, 2))
    sign = 2 * torch.arange(2, device=x.device) - 1
    return (pairs * cos[..., None] + pairs.flip(-1) * sin[..., None] * sign).flatten(-2).to(x.dtype)


def _rotated_by_position(rope: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Like upstream's, it takes a batch's tables to be alike."""
    if 2 * cos.shape[-1] != x.shape[-1]:
        return rope.forward_native(x, cos, sin)
    return rotated(x, *((table[0] if table.ndim == 3 else table)[:, None] for table in (cos, sin)))


def _rms_norm(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if residual is not None:
        return norm.forward_native(x, residual)
    weight = norm.weight.float() if norm.has_weight else None
    return F.rms_norm(x.float(), x.shape[-1:], weight, norm.variance_epsilon).to(x.dtype)
