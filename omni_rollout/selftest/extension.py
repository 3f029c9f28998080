"""What the self-test measures on the engine's workers."""

from typing import Any

import torch

from omni_rollout.diffusion.extension import DiffusionExtension
from omni_rollout.selftest.stopwatch import Stopwatch


class SelftestExtension(DiffusionExtension):
    _exact: Any = None

    def bytes_of_weights(self) -> int:
        return sum(parameter.nbytes for parameter in self.model_runner.pipeline.parameters())

    def bytes_in_use(self) -> int:
        """By the device's own account, where it keeps one."""
        if not torch.accelerator.is_available():
            return self.bytes_of_weights()
        free, total = torch.get_device_module(self.device).mem_get_info(self.device)
        return total - free

    def use_exact_mode(self, is_on: bool) -> None:
        """Exact mode keeps the engine's own blocks out of the window, and only the window can be replayed."""
        passes = self.model_runner.pipeline.denoiser.passes
        self._exact = self._exact or passes.exact
        if self._exact is not None:
            self._exact.release()
        passes.exact = self._exact if is_on else None

    def time_passes(self) -> float:
        """The seconds in forward passes since the last call. From the first call on, each waits for the device."""
        passes: Any = self.model_runner.pipeline.denoiser.passes
        if not isinstance(passes.answer, Stopwatch):
            passes.answer = Stopwatch(passes.answer, self.device)
        return passes.answer.lap()
