"""The weights of a mixture of experts, under both of the trainers' spellings.

transformers stacks a layer's experts in two tensors. Checkpoints, and verl's sender, have three for each expert.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

STACKS = {"gate_up_proj": {"gate_proj": "w1", "up_proj": "w3"}, "down_proj": {"down_proj": "w2"}}
UNPACKED_KERNELS = ("TRITON", "BATCHED_TRITON")


@dataclass(frozen=True)
class Matrix:
    """One of an expert's three, or a router's."""

    whole: str
    """The name of transformers' tensor that holds it."""
    expert: int | None
    rows: slice
    parameter: Tensor
    load: Callable[[Tensor], Any]
    """Writes this rank's share of it into the parameter."""

    def within(self, whole: Tensor) -> Tensor:
        return whole if self.expert is None else whole[self.expert, self.rows]


Factors = tuple[Tensor, Tensor, float]
"""A LoRA's down and up matrices, and its scale."""


class Experts:
    def __init__(self) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.pieces: dict[str, list[str]] = defaultdict(list)
        """By the name of each of transformers' tensors, the matrices in it."""
        self.obstacle: str | None = None
        """Why these weights cannot be replaced, if so."""
        self._terms: dict[Tensor, dict[str, list[Factors]]] = {}
        self._bases: dict[Tensor, Tensor] = {}

    def add_layer(self, name: str, theirs: Any, block: Any) -> None:
        """`theirs` is transformers' module of that name. `block` is vLLM's, around the experts and the router."""
        ours = getattr(getattr(block, "experts", None), "routed_experts", None)
        if ours is None or not _is_plain_stack(theirs):
            self.obstacle = f"vLLM lays out {name} in a way that is not known here"
            return
        method = ours.quant_method
        kernel = getattr(getattr(method, "unquantized_backend", None), "name", "")
        if getattr(method, "repacks_weights", kernel not in UNPACKED_KERNELS):
            self.obstacle = "this kernel repacks the experts; on a GPU, set engine_kwargs.vllm_omni.moe_backend=triton"
            return
        for piece, stack, expert, rows, shard in _cut(name, theirs):
            self._add(piece, Matrix(f"{name}.{stack}", expert, rows, *_loader(ours, shard, expert)))

    def add_router(self, name: str, parameter: Tensor) -> None:
        self._add(name, Matrix(name, None, slice(None), parameter, parameter.copy_))

    def has(self, name: str) -> bool:
        return name in self.matrices or name in self.pieces

    @torch.no_grad()
    def write(self, tensors: Mapping[str, Tensor]) -> None:
        written = list(self._split(tensors))
        adapted = {matrix.parameter for matrix, _ in written} & self._bases.keys()
        for parameter in adapted:
            parameter.copy_(self._bases.pop(parameter))
        for matrix, tensor in written:
            matrix.load(tensor)
        for parameter in adapted:
            self._merge(parameter)

    @torch.no_grad()
    def set_adapter(self, pairs: Mapping[str, list[Factors]]) -> None:
        """Merged, as PEFT merges it for each pass. The base waits on the host, so that no rounding builds up."""
        self._terms = defaultdict(dict)
        for name, factors in pairs.items():
            self._terms[self.matrices[name].parameter][name] = factors
        for parameter in self._bases.keys() - self._terms.keys():
            parameter.copy_(self._bases.pop(parameter))
        for parameter in self._terms:
            self._merge(parameter)

    @property
    def is_adapted(self) -> bool:
        return bool(self._terms)

    def _add(self, name: str, matrix: Matrix) -> None:
        self.matrices[name] = matrix
        self.pieces[matrix.whole].append(name)

    def _split(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Matrix, Tensor]]:
        for name, tensor in tensors.items():
            for matrix in (self.matrices[piece] for piece in self.pieces.get(name, [name])):
                yield matrix, matrix.within(tensor) if name == matrix.whole else tensor

    def _merge(self, parameter: Tensor) -> None:
        if parameter not in self._bases:
            self._bases[parameter] = parameter.to("cpu", copy=True)
        # vLLM's loader then shards the change as it would a weight.
        parameter.zero_()
        like: dict[str, Any] = {"device": parameter.device, "dtype": torch.float32}
        for name, factors in self._terms[parameter].items():
            change = torch.stack([up.to(**like) @ down.to(**like) * scale for down, up, scale in factors]).sum(0)
            self.matrices[name].load(change)
        parameter.add_(self._bases[parameter].to(parameter.device))


def is_stack(module: nn.Module) -> bool:
    return any(parameter.ndim == 3 and name in STACKS for name, parameter in module.named_parameters(recurse=False))


def by_expert(model: nn.Module) -> dict[str, Tensor]:
    """Every stack of transformers' model, as checkpoints spell it."""
    return {
        piece: getattr(module, stack)[expert, rows]
        for name, module in model.named_modules()
        if _is_plain_stack(module)
        for piece, stack, expert, rows, _ in _cut(name, module)
    }


def _is_plain_stack(module: nn.Module) -> bool:
    return is_stack(module) and not getattr(module, "is_transposed", True) and not getattr(module, "has_bias", True)


def _cut(name: str, module: nn.Module) -> Iterator[tuple[str, str, int, slice, str]]:
    """Each matrix's name, its stack, its expert, its rows there, and vLLM's word for its kind."""
    for stack, members in STACKS.items():
        count, rows, _ = getattr(module, stack).shape
        for expert in range(count):
            for index, (member, shard) in enumerate(members.items()):
                own = slice(index * rows // len(members), (index + 1) * rows // len(members))
                yield f"{name}.{expert}.{member}.weight", stack, expert, own, shard


def _loader(layer: Any, shard: str, expert: int) -> tuple[Tensor, Callable[[Tensor], Any]]:
    name = "w2_weight" if shard == "w2" else "w13_weight"
    parameter = getattr(layer, name)
    return parameter, lambda tensor: layer.weight_loader(parameter, tensor, name, shard, expert)
