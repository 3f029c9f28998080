"""The Ray cluster that a command runs on."""

import contextlib
import logging
from collections.abc import Iterator

import ray

from omni_rollout.pool.ray_cluster import connect_ray


@contextlib.contextmanager
def ray_cluster(replicas: int, address: str | None, verbose: bool) -> Iterator[None]:
    connect_ray(address, replicas, log_to_driver=verbose, logging_level=logging.INFO if verbose else logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()
