"""A mixture of experts in plain PyTorch, on weights that stay as they were loaded."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod


@CustomOp.register_oot(name=UnquantizedFusedMoEMethod.__name__)
class PlainExperts(UnquantizedFusedMoEMethod):
    repacks_weights = False
    is_monolithic = False
    unquantized_backend = None

    def __init__(self, moe: Any) -> None:
        # The parent's constructor looks for a native kernel.
        FusedMoEMethodBase.__init__(self, moe)

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.activation.value != "silu" or self.moe.has_bias or layer.apply_router_weight_on_input:
            raise NotImplementedError("experts other than plain SwiGLU need a GPU, or vLLM's native CPU build")

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        chosen = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        output = torch.zeros_like(x)
        # An expert on another rank is numbered -1.
        for expert in chosen[chosen >= 0].unique().tolist():
            tokens, places = torch.where(chosen == expert)
            gate, up = F.linear(x[tokens], layer.w13_weight[expert]).chunk(2, dim=-1)
            answers = F.linear(F.silu(gate) * up, layer.w2_weight[expert]) * topk_weights[tokens, places, None]
            output.index_add_(0, tokens, answers.to(x.dtype))
        return output
