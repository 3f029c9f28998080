"""This rank's share of one of the trainer's tensors, and where the engine's layers keep it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class LoraTarget:
    """Where one of the trainer's layers is in the engine, which fuses some of them and shards most."""

    layer: Any
    part: int | None = 0
    """Which of a fused layer's outputs. None where the trainer's layer is the whole of the engine's."""


class ReadBack(NamedTuple):
    held: Tensor
    """A view of the engine's memory."""
    due: Tensor
    """The part of the sent tensor that belongs there."""


def is_linear(layer: Any) -> bool:
    return isinstance(layer, nn.Linear) or hasattr(layer, "input_size") and hasattr(layer, "quant_method")  # noqa: RUF021


def first_output(target: LoraTarget) -> int:
    """The target's first column in its layer's output."""
    return sum(target.layer.output_partition_sizes[: target.part]) if target.part else 0


def own_outputs(target: LoraTarget, tensor: Tensor) -> Tensor:
    """Of a weight, a bias or a LoRA's up-projection, whose first axis is the layer's outputs."""
    layer = target.layer
    widths = getattr(layer, "output_partition_sizes", [len(tensor)])
    if target.part is not None:
        return _shard(layer, tensor, 0, widths[target.part])
    if sum(widths) == len(tensor):
        return tensor
    pieces = tensor.split(getattr(layer, "output_sizes", None) or len(tensor))
    return torch.cat([_shard(layer, piece, 0, width) for piece, width in zip(pieces, widths, strict=True)])


def own_inputs(target: LoraTarget, matrix: Tensor) -> Tensor:
    """Of a weight or a LoRA's down-projection."""
    return _shard(target.layer, matrix, 1, getattr(target.layer, "input_size_per_partition", matrix.shape[1]))


def memory_of(target: LoraTarget, attribute: str) -> Tensor:
    held = getattr(target.layer, attribute).data
    widths = getattr(target.layer, "output_partition_sizes", None)
    return held.split(widths)[target.part] if target.part is not None and widths else held


def read_back(target: LoraTarget, attribute: str, sent: Tensor, rank: int) -> ReadBack | None:
    """None if the layer keeps the tensor in a way that is not known here."""
    held = memory_of(target, attribute)
    if vocabulary := getattr(target.layer, "shard_indices", None):
        # Each rank's rows are padded to a round number.
        due = sent[vocabulary.org_vocab_start_index : vocabulary.org_vocab_end_index]
        return ReadBack(held[: len(due)], due)
    if held.numel() == sent.numel():
        return ReadBack(held.view(sent.shape), sent)
    if is_linear(target.layer):
        due = own_outputs(target, sent)
        return ReadBack(held, own_inputs(target, due) if due.ndim == 2 else due)
    if sent.ndim == 1 and len(sent) % len(held) == 0:
        # A norm over all heads, of which this rank has some.
        return ReadBack(held, sent.split(len(held))[rank])
    return None


def _shard(layer: Any, matrix: Tensor, axis: int, size: int) -> Tensor:
    if (shards := matrix.shape[axis] // size) == 1:
        return matrix
    # With fewer key heads than ranks, neighbouring ranks hold the same shard.
    return matrix.narrow(axis, layer.tp_rank * shards // layer.tp_size * size, size)
