"""Replicas as Ray actors, each in a placement group of its own."""

import asyncio
import contextlib
import math
import os
import re
import socket
from typing import Any

import ray
from ray._private.utils import get_num_cpus
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from omni_rollout.api.config import ServerConfig, with_options
from omni_rollout.api.failure import ReplicaLost
from omni_rollout.base.errors import EngineError, InputError, RolloutError, UnavailableError
from omni_rollout.base.local_ray import start_local_ray
from omni_rollout.pool.options import PoolOptions
from omni_rollout.server.actor import MAX_CONCURRENCY, RolloutServer

CONNECT_SECONDS = 10


class RayCluster:
    def __init__(self, config: ServerConfig, replicas: int, address: str | None, options: PoolOptions) -> None:
        self._config, self._address, self._options = config, address, options
        self._replicas = replicas + options.backfill
        self._ranks = config.parallelism.ranks
        self._is_ours = False
        self._actor_class = ray.remote(options.server_class or RolloutServer)
        self.launch_timeout = config.options.launch_timeout

    def connect(self) -> None:
        if self._is_ours:
            return
        if ray.is_initialized():
            if self._address not in (None, "auto", current := ray.get_runtime_context().gcs_address):
                raise InputError(f"this process is already connected to the Ray cluster at {current}", "ray_address")
            return
        connect_ray(self._address, math.ceil(self._replicas * self._options.cpus_per_replica))
        self._is_ours = True

    def disconnect(self) -> None:
        if self._is_ours:
            self._is_ours = False
            ray.shutdown()

    async def place(self, rank: int, beside_the_caller: bool) -> "RayActor":
        """A server that has its resources and has not been launched."""
        cpus, gpus = self._options.cpus_per_replica, self._options.gpus_per_replica
        if gpus is None:
            gpus = self._ranks if ray.cluster_resources().get("GPU") else 0
        here = [{"ray.io/node-id": ray.get_runtime_context().get_node_id()}] if beside_the_caller else None
        # A bundle may not be empty.
        bundle = {"CPU": cpus or 0.001} | ({"GPU": gpus} if gpus else {})
        group = placement_group([bundle], bundle_label_selector=here)
        try:
            await self._wait_for(group, bundle)
            handle = self._actor_class.options(
                num_cpus=cpus,
                num_gpus=gpus,
                # Ray's own restart would serve the checkpoint's weights.
                max_restarts=0,
                max_concurrency=MAX_CONCURRENCY,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
            ).remote(self._rollout_config(), self._config.model.model_dump(), replica_rank=rank)
        except BaseException:
            remove_placement_group(group)
            raise
        return RayActor(handle, group)

    async def _wait_for(self, group: Any, bundle: dict[str, float]) -> None:
        # Polled, since `group.ready()` may start a worker process just to answer.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._options.placement_timeout):
                while ray.util.placement_group_table(group)["state"] != "CREATED":
                    await asyncio.sleep(0.1)
                return
        free = {name: ray.available_resources().get(name, 0) for name in bundle}
        message = f"a replica needs {bundle} on one node, and the cluster has {free} free"
        raise InputError(f"{message} after {self._options.placement_timeout} s (placement_timeout)", "replicas")

    def _rollout_config(self) -> dict[str, Any]:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if all(node["NodeManagerHostname"] == socket.gethostname() for node in nodes):
            cores, sharing = _cores(), self._replicas
        else:
            cores, sharing = min(node["Resources"]["CPU"] for node in nodes), math.ceil(self._replicas / len(nodes))
        return with_options(self._config.given, threads=max(1, int(cores) // (sharing * self._ranks)))


class RayActor:
    def __init__(self, handle: Any, group: Any) -> None:
        self.handle, self._group = handle, group

    def call(self, method: str, *args: Any, **kwargs: Any) -> asyncio.Future:
        """It fails only with a `RolloutError`: `ReplicaLost` if the process has gone."""
        try:
            reference = getattr(self.handle, method).remote(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"cannot be sent to a replica: {str(error).splitlines()[0]}", "request") from None
        return asyncio.ensure_future(_result(reference))

    def kill(self) -> None:
        if ray.is_initialized():
            ray.kill(self.handle)
            remove_placement_group(self._group)


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except RayTaskError as error:
        if isinstance(error.cause, RolloutError):
            raise error.cause from None
        raise EngineError(f"the replica raised {error.cause!r}") from error
    except RayActorError as error:
        raise ReplicaLost(" ".join(str(error).split())) from None
    except RayError as error:
        raise UnavailableError(f"Ray could not complete the call: {error}") from error


def connect_ray(address: str | None, least_cpus: int, **options: Any) -> None:
    """Join the cluster at `address`, or start one on this machine."""
    if address is None or address == "local":
        start_local_ray(num_cpus=max(_cores(), least_cpus), **options)
        return
    try:
        if found := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", address):
            # Ray itself would keep trying for minutes.
            socket.create_connection((found[1], int(found[2])), CONNECT_SECONDS).close()
        ray.init(address=address, **options)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"no Ray cluster answers at {address}: {error}", "ray_address") from None


def _cores() -> int:
    return max(1, min(len(os.sched_getaffinity(0)), int(get_num_cpus())))
