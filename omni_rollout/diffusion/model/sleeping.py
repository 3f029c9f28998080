"""A worker's weights leave its device while the trainer has it.

Upstream's sleep is not used: it copies all weights each time, into pinned memory of up to twice their size.
"""

import torch
from torch import nn
from vllm_omni.platforms import current_omni_platform

from omni_rollout.base.devices import platform_setting
from omni_rollout.weights.host_copy import HostCopy
from omni_rollout.weights.loader import WeightLoader

HOST = torch.device("cpu")


class Sleeper:
    def __init__(self, parts: list[nn.Module], loader: WeightLoader, in_memory: bool) -> None:
        """`parts` are the modules on the device. Their copy is made by the first sleep."""
        self._parts, self._loader, self._in_memory = parts, loader, in_memory
        self._device, self._saved_changes = loader.device, 0
        self._copy: HostCopy | None = None

    def stats(self) -> dict[str, float]:
        if self._copy is None:
            return {}
        return {"host_copy_bytes": self._copy.nbytes, "sleep_copied_bytes": self._copy.copied_bytes}

    def doubt(self) -> None:
        """Something other than a weight update may have written the weights."""
        if self._copy is not None:
            self._copy.mark_written()

    def reserve(self) -> HostCopy:
        """If the host has no room, this raises and changes nothing."""
        if self._copy is None:
            weights = (weight for part in self._parts for weight in part.parameters())
            self._copy = HostCopy(weights, self._device, self._in_memory)
        return self._copy

    def sleep(self) -> None:
        if (copy := self.reserve()).is_away:
            return
        if self._saved_changes != (changes := self._loader.loaded.base_changes):
            copy.mark_written(self._loader.parameters())
        self._loader.move_adapter(HOST)
        copy.leave_device()
        self._saved_changes = changes
        platform_setting(current_omni_platform, "give_memory_back", current_omni_platform.empty_cache)()

    def wake(self) -> None:
        if self._copy is not None and self._copy.is_away:
            self._copy.return_to_device()
            self._loader.move_adapter(self._device)
