"""The colocate worker extension for vllm-omni's diffusion workers."""

import logging
from typing import Any

import torch
from vllm_omni.diffusion.distributed.parallel_state import get_world_group

from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.model.fast_steps import Arithmetic
from omni_rollout.weights.loader import WeightLoader
from omni_rollout.weights.worker import ColocatedWorker

logger = logging.getLogger(__name__)


class DiffusionExtension(ColocatedWorker):
    model_runner: Any
    od_config: Any

    def on_every_rank(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[bool, Any]]:
        """(succeeded, value or error) for each rank. The engine itself returns only the first rank's answer."""
        # A user's own method may write anything.
        if getattr(type(self), method, None) is not getattr(DiffusionExtension, method, None):
            self.model_runner.pipeline.sleeper.doubt()
        try:
            outcome = True, getattr(self, method)(*args, **kwargs)
        except Exception as error:
            logger.exception("%s failed", method)
            outcome = False, repr(error)
        group = get_world_group()
        outcomes = [outcome] * group.world_size
        if group.world_size > 1:
            torch.distributed.all_gather_object(outcomes, outcome, group=group.cpu_group)
        return outcomes

    def weight_loader(self) -> WeightLoader:
        return self.model_runner.pipeline.loader

    def reserve_host_copy(self) -> None:
        self.model_runner.pipeline.sleeper.reserve()

    def leave_device(self) -> None:
        self.model_runner.pipeline.sleeper.sleep()

    def return_to_device(self) -> None:
        self.model_runner.pipeline.sleeper.wake()

    def interrupt_jobs(self, keys: list[str]) -> None:
        self.model_runner.pipeline.worker_loop.interrupted = set(keys)

    def set_fast_steps(self, arithmetic: Arithmetic | None) -> str | None:
        """Returns the reason if the device cannot. An arithmetic that the launch did not have compiles anew."""
        try:
            self.model_runner.pipeline.set_fast_steps(arithmetic)
        except InputError as error:
            return str(error)
        return None

    def drop_caches(self) -> None:
        self.model_runner.pipeline.denoiser.drop_caches()

    def rollout_stats(self) -> dict[str, float]:
        return self.model_runner.pipeline.stats()

    def engine_settings(self, *names: str) -> dict[str, Any]:
        """The named fields of the engine config that this worker got, and its thread count."""
        return {name: getattr(self.od_config, name) for name in names} | {"threads": torch.get_num_threads()}
