"""verl's delta sync: a first update of whole tensors, and then only the values that have changed.

It travels as ordinary named tensors. Each flush is a spec, its positions if it has any, and its values.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import BaseModel, NonNegativeInt, ValidationError
from torch import Tensor

from omni_rollout.base.errors import TransferFailed, WeightSyncError
from omni_rollout.weights.checksums import checked_checksums
from omni_rollout.weights.loader import WeightLoader

PART = re.compile(r"__(?P<role>delta_spec|positions|values)__(?P<flush>#\d+)?")
NO_BASE = "a delta needs the weights that the last one left, and this replica does not have them: send all weights"


class _SpecEntry(BaseModel):
    name: str
    shape: list[NonNegativeInt]
    pos_start: NonNegativeInt
    pos_end: NonNegativeInt
    pos_width: Literal[4]
    val_start: NonNegativeInt
    val_end: NonNegativeInt


class _Spec(BaseModel):
    encoding: Literal["dense", "indices"]
    params: list[_SpecEntry]
    checksum: int


@dataclass(frozen=True)
class _Change:
    positions: Tensor
    """In the flattened tensor."""
    values: Tensor


class IncomingDelta:
    """Whole tensors are handed on as they come. Changes wait on the host until all of them have been checked."""

    def __init__(self, loader: WeightLoader, has_base: bool) -> None:
        self._loader, self._has_base = loader, has_base
        self._parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self._changes: dict[str, list[_Change]] = defaultdict(list)
        self._fault: WeightSyncError | None = None
        self._has_whole_tensors = False

    def take(self, parts: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """The whole tensors of each flush that is complete."""
        for name, tensor in parts.items():
            if (match := PART.fullmatch(name)) is None:
                raise WeightSyncError(f"{name} came among the parts of a delta")
            flush = self._parts[match["flush"]]
            flush[match["role"]] = tensor
            if match["role"] != "values":
                # The sender reuses its buffer, and the values may come in the next bucket.
                flush[match["role"]] = tensor.to("cpu", copy=True)
            elif self._fault is None:
                try:
                    yield self._read(self._parts.pop(match["flush"]))
                except WeightSyncError as error:
                    # It is raised at the end, where the other ranks wait for this one.
                    self._fault = error

    def finish(self) -> Iterator[dict[str, Tensor]]:
        """Each changed tensor, whole. If any rank has found a fault, every rank raises before the first."""
        if self._fault is None and self._parts:
            self._fault = TransferFailed("a flush of the delta never got its values")
        if self._loader.on_any_rank(self._fault is not None):
            raise self._fault or TransferFailed("another rank refused its copy of the delta")
        for name, changes in self._changes.items():
            tensor = self._loader.held_whole(name)
            for change in changes:
                tensor.view(-1)[change.positions.to(tensor.device)] = change.values.to(tensor)
            yield {name: tensor}

    def _read(self, flush: Mapping[str, Tensor]) -> dict[str, Tensor]:
        positions, values = flush.get("positions", torch.empty(0, dtype=torch.uint8)), flush["values"]
        try:
            spec = _Spec.model_validate_json(flush["delta_spec"].numpy().tobytes())
        except (KeyError, ValidationError) as error:
            raise WeightSyncError(f"a flush of the delta has no spec that can be read: {error}") from None
        if _hash(positions) ^ (_hash(values) << 1) != spec.checksum:
            raise TransferFailed("a flush of the delta did not arrive with the values that its sender announced")
        whole = {}
        for entry in spec.params:
            own = values[entry.val_start : entry.val_end]
            if spec.encoding == "indices":
                self._keep(entry, positions[entry.pos_start : entry.pos_end], own)
            elif len(own) == math.prod(entry.shape):
                whole[entry.name], self._has_whole_tensors = own.view(entry.shape), True
            else:
                raise WeightSyncError(f"{entry.name} has {len(own)} values for the shape {tuple(entry.shape)}")
        return whole

    def _keep(self, entry: _SpecEntry, position_bytes: Tensor, values: Tensor) -> None:
        if not self._has_base or self._has_whole_tensors:
            raise WeightSyncError(NO_BASE)
        like = torch.empty(entry.shape, dtype=values.dtype, device="meta")
        name = self._loader.check_base({entry.name: like})[entry.name]
        if self._loader.read_back(name, like) is None:
            raise WeightSyncError(f"{entry.name} cannot be read back, which a delta needs: use the nccl backend")
        if len(position_bytes) != entry.pos_width * len(values):
            raise WeightSyncError(f"{entry.name} has {len(values)} values for {len(position_bytes)} bytes of positions")
        positions = position_bytes.clone().view(torch.int32)
        if len(positions) and not 0 <= int(positions.min()) <= int(positions.max()) < like.numel():
            raise WeightSyncError(f"{entry.name} has a position outside its {like.numel()} values")
        checked_checksums([(entry.name, values)], self._loader.dtype)
        self._changes[name].append(_Change(positions, values.to("cpu", copy=True)))


def _hash(tensor: Tensor) -> int:
    return int(torch.hash_tensor(tensor).item()) if tensor.numel() else 0
