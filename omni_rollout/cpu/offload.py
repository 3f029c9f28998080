"""Sleep for a CPU worker of upstream's, whose weights have nowhere to go but the disk."""

from collections.abc import Iterable

import torch
from torch import Tensor

from omni_rollout.cpu.heap import return_freed_memory
from omni_rollout.weights.host_copy import HostCopy


def offload(tensors: Iterable[Tensor]) -> HostCopy:
    copy = HostCopy(tensors, torch.device("cpu"), in_memory=False)
    copy.leave_device()
    return_freed_memory()
    return copy
