"""The kernels that a compiled graph would launch on an H100, and what each would take. None of them runs.

Inductor plans its own kernels for fake CUDA tensors, and is stopped before it writes their code. The products and
the attention, which it leaves to libraries, are noted while the graph runs on the meta device.
"""

import contextlib
import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch._inductor import config, scheduler
from torch._inductor.compile_fx import compile_fx
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omni_rollout.base.errors import EngineError
from omni_rollout.base.upstream import patched
from omni_rollout.bench.tally import WITHOUT_A_KERNEL
from omni_rollout.diffusion.model.fused_linear import compute_linear
from omni_rollout.weights.lora import compute_change

aten, ours = torch.ops.aten, torch.ops.omni_rollout
BYTES_A_SECOND = 2.9e12
FLOPS = {"product": 700e12, "FP8 product": 1300e12, "attention": 570e12, "masked attention": 170e12}
"""These rates are assumed, from others' benchmarks of an H100 SXM. None was measured here."""
SUMS = (aten.addmm, aten.addmm_, aten._addmm_activation, aten.baddbmm, aten.baddbmm_)
PRODUCTS = (aten.mm, aten.bmm, aten._scaled_mm, *SUMS)
OPENED: dict[Any, Callable[..., Any]] = {ours.linear: compute_linear, ours.lora_change: compute_change}
GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    max_threads_per_block=1024,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
)

torch.library.define("omni_rollout::counted_attention", "(Tensor q, Tensor k, Tensor v, Tensor? mask) -> Tensor")
torch.library.register_fake(
    "omni_rollout::counted_attention",
    lambda q, k, v, mask: q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2),
)


@dataclass(frozen=True)
class Kernel:
    kind: str
    name: str
    moved: int
    """Bytes, with each buffer read or written once."""
    flops: int = 0

    @property
    def seconds(self) -> float:
        return max(self.moved / BYTES_A_SECOND, self.flops / FLOPS.get(self.kind, math.inf))


class KernelList(list[Kernel]):
    def backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """For `torch.compile`. Each call of the graph adds its kernels, and must have the first one's sizes."""
        for node in graph.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            given = dict(zip(("query", "key", "value", "attn_mask"), node.args, strict=False)) | node.kwargs
            node.target, node.kwargs = ours.counted_attention.default, {}
            node.args = given["query"], given["key"], given["value"], given.get("attn_mask")
        graph.recompile()
        fused = _inductors_own(graph)

        def run(*arguments: Any) -> Any:
            self.extend(fused)
            with _LibraryCalls(self):
                return graph(*arguments)

        return run

    __hash__ = object.__hash__  # type: ignore[assignment]


class _LibraryCalls(TorchDispatchMode):
    def __init__(self, kernels: list[Kernel]) -> None:
        super().__init__()
        self.kernels, self.is_inside = kernels, False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, operation.overloadpacket
        if kind in OPENED:
            with self, patched(self, "is_inside", True):
                return OPENED[kind](*args, **kwargs)
        if operation.namespace == "aten" and operation._can_decompose():
            with self:
                return operation.decompose(*args, **kwargs)
        result = operation(*args, **kwargs)
        if kind in PRODUCTS:
            self.kernels.append(_product(kind, args, kwargs, result))
        elif kind is ours.counted_attention:
            query, key, value, mask = args
            name, flops = f"{query.shape[2]} x {key.shape[2]}", 4 * query.numel() * key.shape[2]
            attention = "attention" if mask is None else "masked attention"
            self.kernels.append(Kernel(attention, name, _bytes(query, key, value, result), flops))
        elif self.is_inside and not operation.is_view and kind not in WITHOUT_A_KERNEL:
            read = () if kind is aten.new_zeros else args
            self.kernels.append(Kernel("unfused", kind.__name__, _bytes(read, result)))
        return result


def _product(kind: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> Kernel:
    start, (left, right) = (args[0], args[1:3]) if kind in SUMS else (None, args[:2])
    moved = _bytes(start if kwargs.get("beta", 1) else None, left, right, result)
    name, flops = f"{kind.__name__} {list(left.shape)} x {right.shape[-1]}", 2 * left.numel() * right.shape[-1]
    return Kernel("FP8 product" if left.itemsize == 1 else "product", name, moved, flops)


def _bytes(*values: Any) -> int:
    """An expanded tensor counts once."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_meta)
    return sum(x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step) for x in tensors)


class _PlannedError(Exception):
    """Ends a compilation once its kernels are known."""


def _inductors_own(graph: torch.fx.GraphModule) -> list[Kernel]:
    kernels: list[Kernel] = []

    def note(nodes: list[Any]) -> list[Any]:
        kernels.extend(_planned(node) for node in nodes if not _is_counted_elsewhere(node))
        raise _PlannedError

    moved = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for node in moved.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), _on_the_gpu)
    moved.recompile()
    examples = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    with cast(Any, torch._guards.TracingContext.get().fake_mode):
        fakes = [_on_the_gpu(example) for example in examples]
    settings = {"fx_graph_cache": False, "shape_padding": False, "joint_graph_constant_folding": False}
    with _as_on_an_h100(), config.patch(settings | {"_post_fusion_custom_pass": note}):
        try:
            compile_fx(moved, fakes)
        except Exception as error:
            if not isinstance(getattr(error, "inner_exception", error), _PlannedError):
                # After some errors of its own, PyTorch would run the graph eagerly, and so uncounted.
                raise EngineError(f"inductor cannot plan this graph: {error}") from error
    return kernels


def _on_the_gpu(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_meta:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=GPU)
    return GPU if isinstance(value, torch.device) and value.type == "meta" else value


@contextlib.contextmanager
def _as_on_an_h100() -> Iterator[None]:
    interface = torch._dynamo.device_interface.CudaInterface
    with (
        patched(scheduler, "has_triton", lambda: True),
        patched(torch.cuda, "get_device_properties", lambda *_: H100),
        patched(interface, "get_device_properties", staticmethod(lambda *_: H100)),
        patched(interface, "is_bf16_supported", staticmethod(lambda **_: True)),
        patched(interface, "get_compute_capability", staticmethod(lambda *_: 90)),
    ):
        yield


def _is_counted_elsewhere(node: Any) -> bool:
    if isinstance(node, scheduler.NopKernelSchedulerNode):
        return True
    if not node.is_extern():
        return False
    operation = getattr(node.node, "op_overload", None)
    if operation is None or operation.is_view:
        return True
    return operation.overloadpacket in (*PRODUCTS, *OPENED, ours.counted_attention)


def _planned(node: Any) -> Kernel:
    """What it reads of a buffer twice comes from the cache, and what only it uses is never stored."""
    members = node.get_nodes()
    if node.is_extern():
        return Kernel("unfused", str(node.node.op_overload), node.get_read_write_buffers_sizes())
    made = {buffer.get_name(): buffer for member in members for buffer in member.get_outputs()}
    moved = 0
    for write in (write for member in members for write in member.read_writes.writes):
        if any(user.node not in members for user in made[write.name].users):
            moved += write.numbytes_hint()
    reads: dict[str, dict[Any, int]] = defaultdict(dict)
    for read in (read for member in members for read in member.read_writes.reads):
        if isinstance(read, MemoryDep) and read.name not in made:
            # A value's neighbour is in the same region, where another slice of a fused layer's output is not.
            region = V.graph.sizevars.optimization_hint(read.get_offset()) // 16
            reads[read.name][region] = max(reads[read.name].get(region, 0), read.numbytes_hint())
    for name, regions in reads.items():
        whole = V.graph.sizevars.optimization_hint(V.graph.get_numel(name)) * V.graph.get_dtype(name).itemsize
        moved += min(whole, sum(regions.values()))
    origins = {origin.target for member in members for origin in member.node.get_origins()}
    return Kernel("fused", " ".join(sorted({str(x).split(".")[1] for x in origins if "." in str(x)})), moved)
