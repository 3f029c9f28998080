"""How many threads a CPU worker should compute on."""

import math
import os
from pathlib import Path

import torch


def usable_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0))
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def use_cores(threads: int | None, ranks: int) -> None:
    # Ray tells each actor to use one thread.
    torch.set_num_threads(threads or max(1, usable_cores() // ranks))
