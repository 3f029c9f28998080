"""Reading a model that is sharded over a trainer's ranks. Rank 0 says which tensor all of them gather next."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.tensor import DTensor

from omni_rollout.base.errors import WeightSyncError

DONE, FAILED = -1, -2


def follows(weights: Any) -> bool:
    """On a rank other than 0 of a sharded model: take part in rank 0's gathers until it has finished."""
    if not (shards := _shards(weights)) or dist.get_rank() == 0:
        return False
    while (index := _announce(shards, DONE)) >= 0:
        whole(shards[index])
    if index == FAILED:
        raise WeightSyncError("the update failed on rank 0, whose error says why")
    return True


@contextlib.contextmanager
def gathering(weights: Any) -> Iterator[Callable[[Tensor], Tensor]]:
    """Gives a function that makes any of the tensors whole. The other ranks are let go however the block ends."""
    shards, ending = _shards(weights), FAILED
    indices = {id(shard): index for index, shard in enumerate(shards)}

    def announced(tensor: Tensor) -> Tensor:
        return whole(shards[_announce(shards, indices[id(tensor)])]) if isinstance(tensor, DTensor) else tensor

    try:
        yield announced
        ending = DONE
    finally:
        if shards:
            _announce(shards, ending)


def _shards(weights: Any) -> list[DTensor]:
    if isinstance(weights, nn.Module):
        weights = dict(weights.named_parameters())
    return (
        [tensor for tensor in weights.values() if isinstance(tensor, DTensor)] if isinstance(weights, Mapping) else []
    )


def _announce(shards: list[DTensor], index: int) -> int:
    """Rank 0's index, on every rank."""
    message = torch.tensor(index, device=shards[0].device_mesh.device_type)
    dist.broadcast(message, 0)
    return int(message)


def whole(tensor: Tensor) -> Tensor:
    """Every rank of a sharded tensor must ask for it."""
    if not isinstance(tensor, DTensor):
        return tensor
    # An offloaded shard is on the host, where NCCL cannot gather it.
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
