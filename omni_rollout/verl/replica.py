"""verl's handle on one replica: a `RolloutServer` actor on the GPUs of the trainer's workers."""

import os
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.utils.device import get_resource_name
from verl.workers.rollout.replica import RolloutReplica

from omni_rollout.api.config import ServerConfig
from omni_rollout.base.errors import InputError
from omni_rollout.base.quiet import show_warnings
from omni_rollout.server.actor import MAX_CONCURRENCY, RolloutServer
from omni_rollout.server.janitor import Janitor
from omni_rollout.server.stats_logger import STATS_VARIABLE, show_stats
from omni_rollout.verl.reachable import reward_routes
from omni_rollout.verl.recovery.server import RestartingServer
from omni_rollout.verl.routing import route_our_way
from omni_rollout.verl.settings import batch_invariance, server_config
from omni_rollout.verl.training_run import TrainingRun
from omni_rollout.weights.host_copy import SCRATCH

FOR_EVER = -1
"""The server counts its own restarts, so that the one that ends the run can say why."""

# verl's manager loads this module before it makes its balancer.
route_our_way()


class OmniRolloutReplica(RolloutReplica):
    _trainers_gpus: int | None = None

    async def init_hybrid(self, worker_group: Any) -> None:
        self._trainers_gpus = len(worker_group.workers)
        await super().init_hybrid(worker_group)

    async def launch_servers(self) -> None:
        show_warnings()
        if self.nnodes != 1:
            raise InputError("a replica must fit on one node: lower it", "tensor_model_parallel_size")
        config = server_config(self.config, self.rollout_mode, self.model_config)
        read = ServerConfig.read(config, self.model_config)
        if (ranks := read.parallelism.ranks) > self.world_size:
            message = f"must be {ranks}, since verl gives a replica that many GPUs, and ulysses_degree shares them"
            raise InputError(message, "tensor_model_parallel_size")
        role = "reward_" if self.is_reward_model else "teacher_" if self.is_teacher_model else ""
        run = None if role else TrainingRun.joined_by(config, self.model_config)
        places = [await worker.__ray_call__.remote(_place) for worker in self.workers]
        is_open, key = False, None
        if self.is_reward_model:
            is_open, key = reward_routes(read.options, places[0][0] == ray.get_runtime_context().get_node_id())
        gpus = ",".join(device for _, devices in places for device in devices)
        environment = {
            # The actor holds no GPU of its own, so Ray would hide the workers' from it.
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "NCCL_CUMEM_ENABLE": os.environ.get("NCCL_CUMEM_ENABLE", "0"),
            **batch_invariance(config),
            # From the process's start, since importing verl already probes CUDA.
            **({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {}),
        }
        # verl calls a reward model over HTTP, where nothing would send a lost request again.
        kind: type = RolloutServer
        restarts, recovery = 0, {}
        if not role:
            all_gpus = self._trainers_gpus or self.config.nnodes * self.config.n_gpus_per_node
            folder = await self.workers[0].__ray_call__.remote(_make_folder)
            kind, restarts = RestartingServer, FOR_EVER
            recovery = {"folder": folder, "is_the_only_one": all_gpus <= self.world_size}
        actor = ray.remote(kind).options(
            max_restarts=restarts,
            max_task_retries=restarts,
            name=f"{self.config.name}_server_{role}{self.replica_rank}_0{self.name_suffix}",
            scheduling_strategy=NodeAffinitySchedulingStrategy(places[0][0], soft=False),
            runtime_env={"env_vars": environment},
            max_concurrency=MAX_CONCURRENCY,
        )
        server = self._server_handle = actor.remote(
            config=config,
            model_config=self.model_config,
            rollout_mode=self.rollout_mode.value,
            replica_rank=self.replica_rank,
            gpus_per_node=self.gpus_per_replica_node,
            cuda_visible_devices=gpus,
            **recovery,
        )
        self.servers.append(server)
        # Ray copies what the actor prints to the trainer's log.
        await server.__ray_call__.remote(_show_logs)
        await server.launch_server.remote(api_key=key)
        if run is not None:
            run.servers[self.replica_rank] = server
        node = await server.__ray_call__.remote(lambda _: ray.util.get_node_ip_address())
        if is_open:
            address = server.serve_routes.remote(node)
        elif not role and (config.get("prometheus") or {}).get("enable"):
            # verl gives this address to Prometheus, which may be on another node.
            address = server.serve_metrics.remote(node)
        else:
            address = server.get_server_address.remote()
        self._server_address = "{}:{}".format(*await address)

    async def abort_all_requests(self, reject_request: bool = False, **options: Any) -> dict[str, Any]:
        return await self._server_handle.abort_all_requests.remote(reject_request=reject_request, **options)

    async def abort_request(self, request_id: str) -> dict[str, Any]:
        return await self._server_handle.abort_request.remote(request_id)

    async def release_kv_cache(self) -> None:
        await self._server_handle.wait_for_requests_to_drain.remote()
        await super().release_kv_cache()


def _show_logs(server: Any) -> None:
    show_warnings()
    show_stats(os.environ.get(STATS_VARIABLE))


def _make_folder(worker: Any) -> str:
    """In the trainer's worker, which lasts as long as the run."""
    return Janitor().make_folder(SCRATCH)


def _place(worker: Any) -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids().get(get_resource_name(), [])[:1]
