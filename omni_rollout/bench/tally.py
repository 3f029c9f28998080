"""Counting the work that tensors on the meta device stand for."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
WITHOUT_A_KERNEL = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view)
H100_FLOPS = {torch.bfloat16: 989e12, torch.float8_e4m3fn: 1979e12, torch.float32: 495e12}
H100_BYTES = 3.35e12
"""In a second: NVIDIA's dense peaks for the SXM part, with TF32 for float32."""
MERGING_BYTES = 5
"""For each element of a weight, at the least: it and the adapter's change are read, and the result is written."""
FLOPS = flop_registry | {aten.addmm_: flop_registry[aten.addmm]}


@contextlib.contextmanager
def counting(counts: Counter[str]) -> Iterator[None]:
    """Adds `flops`, `launches`, `waits` and `floor_ps`. Only products, convolutions and attention count as arithmetic.

    The floor gives each of those the longer of its arithmetic and its traffic at an H100's peaks. All else is free,
    as if perfectly fused, except merging a weight.
    """
    with torch.no_grad(), _Functions(counts), _Kernels(counts):
        yield


def counted_once(function: Callable[..., Any], counts: Counter[str], mode: Callable[[], Any]) -> Callable[..., Any]:
    """A call with the shapes and the `mode` of an earlier one adds that one's counts, and takes no time."""
    known: dict[str, tuple[Any, Counter[str]]] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        key = repr([x.shape if isinstance(x, Tensor) else x for x in tree_leaves((args, kwargs, mode()))])
        if key in known:
            counts.update(known[key][1])
        else:
            before = counts.copy()
            known[key] = function(*args, **kwargs), counts - before
        return known[key][0]

    return call


class _Kernels(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, operation.overloadpacket
        if kind is aten._local_scalar_dense and args[0].is_meta:
            self.counts["waits"] += 1
            return 1
        if kind is aten._to_copy and (target := kwargs.get("device", args[0].device)) != args[0].device:
            self.counts.update(launches=1, waits=not kwargs.get("non_blocking"))
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=target)
        result = operation(*args, **kwargs)
        if any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves(result)):
            self.counts["launches"] += not operation.is_view and kind not in WITHOUT_A_KERNEL
            if kind in FLOPS:
                is_summed = kind is aten.addmm_ and kwargs.get("beta", 1)
                operands = args[1:3] if kind in (aten.addmm, aten.addmm_) else args[:2]
                flops = FLOPS[kind](*args, **kwargs, out_val=result)
                _count_product(self.counts, flops, [*operands, *[result] * (1 + bool(is_summed))])
            elif not operation.is_view and kind in (aten.add, aten._to_copy) and _is_weight(args[0]):
                self.counts["floor_ps"] += int(1e12 * MERGING_BYTES * args[0].numel() / H100_BYTES)
        return result


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and value.ndim == 2


def _count_product(counts: Counter[str], flops: int, tensors: Sequence[Tensor]) -> None:
    seconds = max(flops / H100_FLOPS[tensors[0].dtype], sum(tensor.nbytes for tensor in tensors) / H100_BYTES)
    counts.update(flops=flops, fp8_flops=flops * (tensors[0].itemsize == 1), floor_ps=int(1e12 * seconds))


class _Functions(TorchFunctionMode):
    """What the meta device takes apart, or does without an operation."""

    def __init__(self, counts: Counter[str]) -> None:
        self.counts = counts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            query, key = (*args, kwargs.get("query"), kwargs.get("key"))[:2]
            self.counts["launches"] += 1
            _count_product(self.counts, 4 * query.numel() * key.shape[-2], [query, key, key, query])
            return torch.empty_like(query)
        result = function(*args, **kwargs)
        self.counts["waits"] += function is torch.tensor and result.is_meta
        return result
