"""Counting the work that tensors on the meta device stand for."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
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
FLOPS = flop_registry | {aten.addmm_: flop_registry[aten.addmm]}


@contextlib.contextmanager
def counting(counts: Counter[str]) -> Iterator[None]:
    """Adds `flops`, `launches` and `waits`. Only products, convolutions and attention count as arithmetic."""
    with torch.no_grad(), _Functions(counts), _Kernels(counts):
        yield


def counted_once(function: Callable[..., Any], counts: Counter[str]) -> Callable[..., Any]:
    """A call with the shapes of an earlier one adds that one's counts, and takes no time."""
    known: dict[str, tuple[Any, Counter[str]]] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        key = repr([x.shape if isinstance(x, Tensor) else x for x in tree_leaves((args, kwargs))])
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
                self.counts["flops"] += FLOPS[kind](*args, **kwargs, out_val=result)
        return result


class _Functions(TorchFunctionMode):
    """What the meta device takes apart, or does without an operation."""

    def __init__(self, counts: Counter[str]) -> None:
        self.counts = counts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            query, key = (*args, kwargs.get("query"), kwargs.get("key"))[:2]
            self.counts.update(launches=1, flops=4 * query.numel() * key.shape[-2])
            return torch.empty_like(query)
        result = function(*args, **kwargs)
        self.counts["waits"] += function is torch.tensor and result.is_meta
        return result
