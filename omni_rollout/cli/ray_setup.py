"""The Ray cluster that a command runs on."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import ray
from ray._private.utils import get_num_cpus

from omni_rollout.base.local_ray import start_local_ray
from omni_rollout.pool.ray_cluster import join_ray


@dataclass(frozen=True)
class RaySetup:
    replicas: int = 1
    ray_address: str | None = None
    verbose: bool = False

    @contextlib.contextmanager
    def connect(self) -> Iterator[None]:
        logs = {"log_to_driver": self.verbose, "logging_level": logging.INFO if self.verbose else logging.ERROR}
        if self.ray_address is None:
            start_local_ray(num_cpus=max(get_num_cpus(), self.replicas), **logs)
        else:
            join_ray(self.ray_address, **logs)
        try:
            yield
        finally:
            ray.shutdown()
