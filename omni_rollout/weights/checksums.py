"""A tensor's identity and soundness, taken where the tensor is, at the speed of its memory."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from omni_rollout.base.errors import TransferFailed, WeightSyncError
from omni_rollout.weights.lora import LoraPair

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
ODD = 0x2545F4914F6CDD1D


def checksum(tensor: Tensor) -> Tensor:
    """One int64 from the row and column sums of the bits. Equal tensors give the same on any device."""
    rows = torch.atleast_2d(tensor.detach()).flatten(1).contiguous()
    width = 8 if rows.shape[1] * rows.itemsize % 8 == 0 and rows.numel() else rows.itemsize
    bits = (rows.clone() if rows.storage_offset() * rows.itemsize % width else rows).view(INTEGERS[width])
    # In this order, the slower of the two finds the bits in the cache.
    by_row = bits.sum(1)
    sums = torch.cat([bits.sum(0), by_row])
    mixed = (sums + torch.arange(len(sums), device=sums.device)) * ODD
    return ((mixed ^ (mixed >> 29)) * ODD).sum()


def to_host(values: list[Tensor]) -> list:
    """With one wait for the device. An engine that offloads has tensors in more than one place."""
    return torch.stack([value.to(values[0].device) for value in values]).tolist() if values else []


def checked_checksums(tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> dict[str, int]:
    """Of the values as an engine of this dtype would hold them, which must be finite."""
    names, results = [], []
    for name, tensor in tensors:
        cast = tensor.detach().to(dtype) if tensor.is_floating_point() else tensor
        # A NaN or an infinity shows in a tensor's extremes, which take no memory.
        extremes = torch.stack(cast.aminmax()) if cast.numel() and cast.is_floating_point() else cast.new_zeros(1)
        names.append(name)
        results.append(torch.stack([checksum(cast), extremes.isfinite().all().long()]))
    found = dict(zip(names, to_host(results), strict=True))
    for name, (_, is_finite) in found.items():
        if not is_finite:
            raise WeightSyncError(f"{name} holds NaN or infinite values, or ones too large for {dtype}")
    return {name: value for name, (value, _) in found.items()}


def cast_checksums(tensors: Iterable[Tensor], dtype: torch.dtype) -> list[int]:
    return to_host([checksum(x.detach().to(dtype) if x.is_floating_point() else x) for x in tensors])


def check_arrival(tensors: Mapping[str, Tensor], announced: Mapping[str, int], dtype: torch.dtype) -> None:
    for name, found in zip(tensors, cast_checksums(tensors.values(), dtype), strict=True):
        if found != announced.get(name):
            raise TransferFailed(f"{name} did not arrive with the values that its sender announced")


def checksums_of_terms(pairs: Iterable[tuple[str, LoraPair]], dtype: torch.dtype) -> list[tuple | None]:
    """Each with its layer's name and its scale. None for one that adds nothing, so a new adapter counts as none."""
    named, results = [], []
    for layer, pair in pairs:
        bias = pair.up.new_zeros(1) if pair.bias is None else pair.bias
        tensors = [tensor.detach().to(dtype) for tensor in (pair.down, pair.up, bias)]
        named.append((layer, float(pair.scale)))
        results.append(torch.stack([(tensors[1].any() | tensors[2].any()).long(), *map(checksum, tensors)]))
    found = zip(named, to_host(results), strict=True)
    return [(*name, *sums) if adds and name[1] else None for name, (adds, *sums) in found]
