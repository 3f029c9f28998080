"""Reading a model that is sharded over a trainer's ranks. Rank 0 says which tensor all of them gather next."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from omni_rollout.base.errors import WeightSyncError

DONE, FAILED, WAIT = -1, -2, -3
WAIT_SECONDS = 1


def follows(weights: Any) -> bool:
    """On a rank other than 0 of a sharded model: take part in rank 0's gathers until it has finished."""
    if (shards := _shards(weights)) is None or dist.get_rank() == 0:
        return False
    while (index := _announce(WAIT)) not in (DONE, FAILED):
        if index != WAIT:
            whole(shards[index])
    if index == FAILED:
        raise WeightSyncError("the update failed on rank 0, whose error says why")
    return True


@contextlib.contextmanager
def gathering(weights: Any) -> Iterator[Callable[[Tensor], Tensor]]:
    """Gives a function that makes any of the tensors whole. The other ranks are let go however the block ends."""
    if (shards := _shards(weights)) is None:
        yield whole
        return
    indices, ending = {id(shard): index for index, shard in enumerate(shards)}, FAILED
    speaking, is_over = threading.Lock(), threading.Event()

    def announced(tensor: Tensor) -> Tensor:
        with speaking:
            return whole(shards[_announce(indices[id(tensor)])]) if isinstance(tensor, DTensor) else tensor

    def keep_waiting() -> None:
        """Running samples can take longer than the timeout of the collective in which the other ranks wait."""
        while not is_over.wait(WAIT_SECONDS):
            with speaking:
                _announce(WAIT)

    (keeper := threading.Thread(target=keep_waiting, daemon=True)).start()
    try:
        yield announced
        ending = DONE
    finally:
        is_over.set()
        keeper.join()
        _announce(ending)


def _shards(weights: Any) -> list[DTensor] | None:
    """None if it is not sharded. After a forward pass, FSDP2 may hold every parameter whole."""
    is_fsdp = isinstance(weights, nn.Module) and any(isinstance(each, FSDPModule) for each in weights.modules())
    tensors = dict(weights.named_parameters()) if isinstance(weights, nn.Module) else weights
    shards = [x for x in tensors.values() if isinstance(x, DTensor)] if isinstance(tensors, Mapping) else []
    return shards if shards or is_fsdp else None


def _announce(index: int) -> int:
    """Rank 0's index, on every rank."""
    message = [index]
    dist.broadcast_object_list(message, 0)
    return message[0]


def whole(tensor: Tensor) -> Tensor:
    """Every rank of a sharded tensor must ask for it."""
    if not isinstance(tensor, DTensor):
        return tensor
    # An offloaded shard is on the host, where NCCL cannot gather it.
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
