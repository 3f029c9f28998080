"""The workers of one replica. They make the same passes in the same order, so they must agree on every failure."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.utils._pytree import tree_map_only

from omni_rollout.base.devices import wait_for

logger = logging.getLogger(__name__)


class Ranks:
    def __init__(self, device: torch.device, world: Any = None) -> None:
        """`world` is vllm-omni's group of them all. Without one, this worker is alone."""
        self.device, self._world = device, world
        self.count: int = world.world_size if world else 1
        self.own: int = world.rank_in_group if world else 0

    def attempt(self, work: Callable[[], None]) -> list[str]:
        """Do work that has no collective in it. Every rank gets the error of each rank on which it failed."""
        error = None
        try:
            work()
        except Exception as failure:
            logger.warning("A request failed", exc_info=True)
            error = repr(failure)
        if error is not None:
            wait_for(self.device)
        if self.count == 1:
            return [error] if error else []
        failures = torch.tensor(int(error is not None), device="cpu")
        dist.all_reduce(failures, group=self._world.cpu_group)
        errors: list[str | None] = [None] * self.count
        if failures:
            dist.all_gather_object(errors, error, self._world.cpu_group)
        return [f"{error} (on rank {rank})" for rank, error in enumerate(errors) if error]

    def share(self, values: Any, source: int) -> Any:
        """What one rank has, on all of them. It may hold tensors of the device, in lists, tuples and dicts."""
        if self.count == 1:
            return values
        sender, is_own = self._world.ranks[source], source == self.own
        outline = [tree_map_only(Tensor, _Outline, values) if is_own else None]
        dist.broadcast_object_list(outline, sender, self._world.cpu_group)

        def passed(tensor: Tensor) -> Tensor:
            dist.broadcast(tensor.contiguous(), sender, self._world.device_group)
            return tensor

        if not is_own:
            values = tree_map_only(_Outline, lambda each: each.empty(self.device), outline[0])
        return tree_map_only(Tensor, passed, values)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """A rank that fails in here leaves the others in a collective, where they would take its next one for it."""
        try:
            yield
        except Exception:
            if self.count == 1:
                raise
            logger.exception("One of the replica's ranks failed, so it stops; for memory, lower max_batch_tokens")
            os._exit(1)


class _Outline:
    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)
