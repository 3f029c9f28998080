"""A process's peak memory, and the bytes in a result."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image


class PeakMemory:
    """Mixed into whatever computes, so that it measures that process: on its accelerator if it has one."""

    def reset_peak_memory(self) -> None:
        if torch.accelerator.is_available():
            torch.accelerator.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")

    def peak_memory(self) -> int:
        if torch.accelerator.is_available():
            return torch.accelerator.max_memory_allocated()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def bytes_in(value: Any) -> int:
    if isinstance(value, Image):
        return value.width * value.height * len(value.getbands())
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(bytes_in, value)) if isinstance(value, list | tuple) else getattr(value, "nbytes", 0)
