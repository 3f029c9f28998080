"""Token ids as an encoder's input."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_rollout.base.devices import to_device


def id_tensor(device: torch.device, ids: Sequence[int]) -> Tensor:
    """A batch of one."""
    return id_rows(device, [ids])


def id_rows(device: torch.device, rows: Sequence[Sequence[int]], pad_to: int = 0, pad_id: int = 0) -> Tensor:
    """Padded on the right, at least to the longest."""
    length = max(pad_to, *map(len, rows))
    return to_device([[*ids, *[pad_id] * (length - len(ids))] for ids in rows], device)
