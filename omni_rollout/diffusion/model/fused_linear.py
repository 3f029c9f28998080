"""A linear layer of a compiled block, with its LoRA and its GELU, in as few passes over its output as cuBLAS allows.

The compiler does not look inside the operator, so a new adapter compiles nothing.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_rollout.weights.lora import LoraPair, layer_of

WITH_GELU_EPILOGUE = ("cuda", "meta")
"""Devices whose `_addmm_activation` has the GELU with tanh. `meta` stands for a GPU in the benchmark's counts."""
FEW_TOKENS = 256
"""A batched product of fewer tokens for each row leaves the kernel's tiles part empty."""

torch.library.define(
    "omni_rollout::linear", "(Tensor handle, Tensor x, Tensor weight, Tensor? bias, bool gelu) -> Tensor"
)
torch.library.register_fake(
    "omni_rollout::linear", lambda handle, x, weight, bias, gelu: x.new_empty(*x.shape[:-1], len(weight))
)


def fused_linear(layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.omni_rollout.linear.default(layer.lora_handle, x, layer.weight, bias, False)


def fold_gelus(graph: torch.fx.GraphModule) -> None:
    """Move each GELU into the layer before it, where nothing else reads that layer's output."""
    for node in graph.graph.find_nodes(op="call_function", target=F.gelu):
        layer = node.all_input_nodes[0]
        is_ours = layer.target is torch.ops.omni_rollout.linear.default
        if is_ours and len(layer.users) == 1 and node.kwargs == {"approximate": "tanh"}:
            layer.update_arg(4, True)
            node.replace_all_uses_with(layer)
            graph.graph.erase_node(node)
    graph.recompile()


def compute_linear(handle: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    pair, shape = layer_of(handle).lora_joined, (*x.shape[:-1], len(weight))
    if pair is not None and pair.bias is not None:
        bias = pair.bias if bias is None else bias + pair.bias
    # Widening copies the weight, which pays only for more tokens than it has columns.
    if gelu and (pair is None or x.shape[:-1].numel() >= weight.shape[1]):
        return _with_gelu(*_widened(x.reshape(-1, x.shape[-1]), weight, pair), bias).view(shape)
    output = F.linear(x, weight, bias).contiguous() if pair is None else _adapter_first(x, weight, bias, pair)
    return (F.gelu(output, approximate="tanh") if gelu else output).view(shape)


torch.library.impl("omni_rollout::linear", "CompositeExplicitAutograd", compute_linear)


def _adapter_first(x: Tensor, weight: Tensor, bias: Tensor | None, pair: LoraPair) -> Tensor:
    """The large product adds itself to the adapter's, and reads that while it is busy with its arithmetic."""
    # A slice of a joint attention's output would be copied to become one matrix.
    is_batched = x.ndim == 3 and not x.is_contiguous() and x.shape[1] >= FEW_TOKENS
    x = x if is_batched else x.reshape(-1, x.shape[-1])
    low_rank = F.linear(x, pair.down).reshape(-1, len(pair.down))
    output = torch.addmm(x.new_zeros(len(weight)) if bias is None else bias, low_rank, pair.up.T, alpha=pair.scale)
    if is_batched:
        return output.view(*x.shape[:2], -1).baddbmm_(x, weight.T.expand(len(x), -1, -1))
    return output.addmm_(x, weight.T)


def _widened(rows: Tensor, weight: Tensor, pair: LoraPair | None) -> tuple[Tensor, Tensor]:
    """The operands of one product that includes the adapter: its inner dimension is longer by the rank."""
    if pair is None:
        return rows, weight
    return torch.cat([rows, F.linear(rows, pair.down) * pair.scale], 1), torch.cat([weight, pair.up], 1)


def _with_gelu(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The epilogue's tanh is too coarse for float32.
    if rows.device.type in WITH_GELU_EPILOGUE and bias is not None and rows.itemsize == 2:
        return torch._addmm_activation(bias, rows, weight.T, use_gelu=True)
    return F.gelu(F.linear(rows, weight, bias), approximate="tanh")
