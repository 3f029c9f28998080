"""A LoRA on an engine's layers, computed as PEFT computes it.

It is not merged into the weights: in bfloat16, merging would round away a young adapter's small changes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_rollout.base.upstream import patch
from omni_rollout.weights.shards import LoraTarget, first_output, is_linear, own_inputs, own_outputs

RANK_ALIGNMENT = 8
"""cuBLAS has its fast kernels only for an inner dimension that this divides."""
_LAYERS: WeakValueDictionary[int, Any] = WeakValueDictionary()


@dataclass(frozen=True)
class LoraPair:
    down: Tensor
    up: Tensor
    scale: float
    first_column: int
    bias: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def make_pair(
    target: LoraTarget,
    down: Tensor,
    up: Tensor,
    scale: float,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> LoraPair:
    """This rank's share of an adapter's two matrices."""
    layer = target.layer
    like = {"dtype": dtype or getattr(layer, "params_dtype", None) or layer.weight.dtype, "device": layer.weight.device}
    own_down, own_up = own_inputs(target, down).to(**like).contiguous(), own_outputs(target, up).to(**like, copy=True)
    own_bias = own_outputs(target, bias).to(**like, copy=True) if bias is not None and adds_bias(target, down) else None
    return LoraPair(own_down, own_up, scale, first_output(target), own_bias)


def adds_bias(target: LoraTarget, down: Tensor) -> bool:
    """Where the inputs are sharded, the ranks' outputs are summed, so only one may add it."""
    return own_inputs(target, down).shape == down.shape or target.layer.tp_rank == 0


def expect_adapter(module: nn.Module, in_graph: Callable[..., Tensor] | None = None) -> None:
    """Before compiling. `in_graph` computes a layer with its `lora_joined`, in a way that holds for any adapter."""
    layer: Any
    for layer in filter(is_linear, module.modules()):
        set_pairs(layer, getattr(layer, "lora_pairs", []))
        if in_graph is not None:
            layer.in_graph = in_graph
            set_pairs(layer, layer.lora_pairs)


def layer_of(handle: Tensor) -> Any:
    return _LAYERS[int(handle)]


def set_pairs(layer: Any, pairs: list[LoraPair]) -> None:
    """Replace the layer's adapter. The first time, this makes the layer look for one."""
    if not hasattr(layer, "lora_pairs"):
        if isinstance(layer, nn.Linear):
            # Compiled blocks share a graph that checks a layer's class, and would pass over a hook.
            layer.__class__ = _with_lora(type(layer))  # type: ignore[arg-type]
        else:
            # Wrapped inside the layer's own collectives, so that a sharded adapter needs none.
            patch(layer, "quant_method", _WithLora(layer.quant_method))
        # In a tensor, since a number would be a constant of the graph that all blocks share.
        layer.lora_handle, _LAYERS[id(layer)] = torch.tensor([id(layer)], device="cpu"), layer
        # Another way to compute the layer with its adapter, which is taken while its `is_on()`.
        layer.shortcut = layer.in_graph = None
    layer.lora_pairs = pairs
    # A fused layer has a pair for each of its outputs, and all read the same input.
    layer.lora_down = torch.cat([pair.down for pair in pairs]) if pairs[1:] else pairs[0].down if pairs else None
    is_in_use = bool(pairs) and layer.in_graph is not None and pairs[0].down.device == layer.weight.device
    layer.lora_joined = joined(layer, pairs, layer.lora_down) if is_in_use else None


def joined(layer: Any, pairs: list[LoraPair], downs: Tensor) -> LoraPair:
    """One pair for the whole layer, in its dtype, that adds what these do. Its bias needs no scaling."""
    weight, scale = layer.weight, pairs[0].scale or 1.0
    spare = -len(downs) % RANK_ALIGNMENT
    down = (F.pad(downs, (0, 0, 0, spare)) if spare else downs).to(weight.dtype)
    if len(pairs) == 1 and pairs[0].up.shape == (len(weight), len(down)) and pairs[0].bias is None:
        return LoraPair(down, pairs[0].up.to(weight.dtype), pairs[0].scale, 0)
    up, bias, rank = down.new_zeros(len(weight), len(down)), down.new_zeros(len(weight)), 0
    for pair in pairs:
        rows = slice(pair.first_column, pair.first_column + len(pair.up))
        up[rows, rank : rank + len(pair.down)] = pair.up * (pair.scale / scale)
        if pair.bias is not None:
            bias[rows] += pair.bias * pair.scale
        rank += len(pair.down)
    return LoraPair(down, up, scale, 0, bias if any(pair.bias is not None for pair in pairs) else None)


@functools.cache
def _with_lora(linear: Any) -> type:
    def forward(layer: Any, x: Tensor) -> Tensor:
        if (other_way := _other_way(layer)) is not None:
            return other_way(layer, x, layer.bias)
        return _add_pairs(layer, x, linear.forward(layer, x))

    return type(f"{linear.__name__}WithLora", (linear,), {"forward": forward})


class _WithLora:
    def __init__(self, method: Any) -> None:
        self.method = method

    def __getattr__(self, name: str) -> Any:
        return getattr(self.method, name)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if (other_way := _other_way(layer)) is not None:
            return other_way(layer, x, bias)
        return _add_pairs(layer, x, self.method.apply(layer, x, bias))


def _other_way(layer: Any) -> Callable[..., Tensor] | None:
    if layer.shortcut is not None and layer.shortcut.is_on():
        return layer.shortcut
    return layer.in_graph if torch.compiler.is_compiling() else None


def _add_pairs(layer: Any, x: Tensor, output: Tensor) -> Tensor:
    if layer.lora_pairs:
        _add_in_place(layer, x, output := output.contiguous())
    return output


def _add_in_place(layer: Any, x: Tensor, output: Tensor) -> None:
    low_rank = F.linear(x.to(layer.lora_down.dtype), layer.lora_down).reshape(-1, len(layer.lora_down))
    for pair, own in zip(layer.lora_pairs, low_rank.split([len(t.down) for t in layer.lora_pairs], 1), strict=True):
        columns = output.view(-1, output.shape[-1]).narrow(1, pair.first_column, len(pair.up))
        if pair.bias is None and own.dtype == output.dtype:
            # The product is added as it is made, and never stored.
            columns.addmm_(own, pair.up.T, alpha=pair.scale)
        else:
            columns.add_(F.linear(own, pair.up, pair.bias), alpha=pair.scale)


def adapters_change(layer: Any) -> tuple[Tensor, Tensor]:
    """What merging its adapter would add to the layer's weight, and to its bias."""
    change = torch.ops.omni_rollout.lora_change if torch.compiler.is_compiling() else compute_change
    return change(layer.lora_handle, layer.weight)


torch.library.define("omni_rollout::lora_change", "(Tensor handle, Tensor weight) -> (Tensor, Tensor)")
torch.library.register_fake("omni_rollout::lora_change", lambda _, x: (x.new_empty(x.shape), x.new_empty(len(x))))


def compute_change(handle: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    pairs, bias = layer_of(handle).lora_pairs, weight.new_zeros(len(weight))
    # Each row is written once where the pairs lie side by side over the whole layer, as they mostly do.
    is_tiled = len({pair.first_column for pair in pairs}) == len(pairs) and sum(len(x.up) for x in pairs) == len(weight)
    change = weight.new_empty(weight.shape) if is_tiled else weight.new_zeros(weight.shape)
    for pair in pairs:
        rows = slice(pair.first_column, pair.first_column + len(pair.up))
        change[rows].addmm_(pair.up.to(weight), pair.down.to(weight), beta=int(not is_tiled), alpha=pair.scale)
        if pair.bias is not None:
            bias[rows].add_(pair.bias, alpha=pair.scale)
    return change, bias


torch.library.impl("omni_rollout::lora_change", "CompositeExplicitAutograd", compute_change)
