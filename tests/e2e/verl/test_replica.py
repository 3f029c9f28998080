"""The server under verl's own registry, server adapter and weight sender."""

import asyncio
import os
from dataclasses import asdict

import httpx
import pytest
import ray
import torch
from peft import get_peft_model_state_dict
from verl.workers.config import RolloutConfig
from verl.workers.config.rollout import CheckpointEngineConfig, PrometheusConfig
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.replica import RolloutMode, get_rollout_replica_class

from omni_rollout import InputError, ReplayCheck, UnavailableError, WeightSyncError
from omni_rollout.api.options import Options
from omni_rollout.verl.reachable import reward_routes
from tests.deltas import flushes, nudged
from tests.e2e.support import Remote, add_lora, disturb, request


@ray.remote
class TrainerWorker:
    """Stands where the trainer's worker would: the replica asks it only for its node and its GPU."""


class WorkerGroup:
    def __init__(self):
        self.workers = [TrainerWorker.options(num_gpus=0.1 if ray.cluster_resources().get("GPU") else 0).remote()]


def test_verls_colocated_training_loop(ray_cluster, tiny_qwen, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("RAY_LOCAL_WORLD_SIZE", "1")
    config = RolloutConfig(
        name="omni_rollout",
        dtype="float32",
        enforce_eager=True,
        load_format="dummy",
        tensor_model_parallel_size=1,
        prometheus=PrometheusConfig(enable=True),
        checkpoint_engine=CheckpointEngineConfig(update_weights_bucket_megabytes=1),
    )
    check = ReplayCheck(tiny_qwen)
    transformer = check.transformer

    def named(weights, prefix="transformer."):
        return ((prefix + name, tensor) for name, tensor in weights.items())

    async def train():
        replica = get_rollout_replica_class("omni_rollout")(0, config, {"path": str(tiny_qwen)}, gpus_per_node=1)
        await replica.init_hybrid(WorkerGroup())
        adapter = get_rollout_class("omni_rollout", "async")(config, None, None)
        if not torch.cuda.is_available():
            # verl takes any machine for a CUDA one, and calls these even when it sends through shared memory.
            adapter.use_shm = True
            for name in ("synchronize", "ipc_collect"):
                monkeypatch.setattr(torch.cuda, name, lambda: None)
        server = Remote(replica.server_handle)
        assert replica.server_address.startswith("127.0.0.1:")

        async def step(number, weights, **options):
            await replica.sleep()
            await adapter.resume(["weights"])
            await adapter.update_weights(weights, global_steps=number, **options)
            await adapter.resume(["kv_cache"])
            sent = request(server)
            output = server.generate(**sent)
            assert output.diffusion_output.dtype == torch.uint8
            assert output.extra_fields["global_steps"] == number
            assert check(output, **sent).cause is None
            assert not ReplayCheck(tiny_qwen)(output, **sent).ok

        disturb(transformer.parameters())
        base = dict(transformer.state_dict())
        await step(1, named(base))
        assert "omni_rollout_replica_completed_total 1.0" in httpx.get(f"http://{replica.server_address}/metrics").text
        host, port = server.serve_routes("127.0.0.9")
        assert (host, httpx.get(f"http://{host}:{port}/v1/models").status_code) == ("127.0.0.9", 200)
        add_lora(transformer)
        lora = {"peft_config": asdict(transformer.peft_config["default"]), "base_sync_done": True}
        await step(2, named(get_peft_model_state_dict(transformer), "transformer.base_model.model."), **lora)

        with pytest.raises(WeightSyncError, match=r"no tensor transformer\.unknown"):
            await adapter.update_weights(named({"unknown": torch.ones(200_000), **base}))
        assert server.get_status()["state"] == "serving"
        # verl's sender announces nothing, so a fault in a later bucket shows only after the first is written.
        with pytest.raises(WeightSyncError, match=r"no tensor transformer\.unknown"):
            await adapter.update_weights(named(base | {"unknown": torch.ones(200_000)}))
        with pytest.raises(UnavailableError):
            server.generate(**request(server))
        assert await replica.abort_all_requests() == {"aborted_count": 0, "request_ids": []}
        await replica.release_kv_cache()
        await replica.resume_generation()
        await step(3, named(base))

        await step(4, iter(flushes(whole := dict(named(base)), size=40).items()))
        changed = nudged(whole, 0)
        for name, tensor in transformer.named_parameters():
            tensor.data = changed.get(f"transformer.{name.replace('.base_layer', '')}", tensor.data)
        await step(5, iter(flushes(changed, whole, size=40).items()))

        # verl's sender has no timeout, and must be let go even by a server that has no engine.
        server.shutdown()
        with pytest.raises(UnavailableError):
            await adapter.update_weights(named(base))
        ray.kill(replica.server_handle)

    asyncio.run(train())


def test_a_reward_model_on_another_node_is_behind_a_key_or_open_by_choice(monkeypatch):
    monkeypatch.delenv("OMNI_ROLLOUT_API_KEY", raising=False)
    assert reward_routes(Options(), is_beside_the_router=True) == (False, None)
    assert reward_routes(Options(open_routes=True), is_beside_the_router=False) == (True, None)
    with pytest.raises(InputError, match="open_routes: must be true"):
        reward_routes(Options(), is_beside_the_router=False)
    monkeypatch.setenv("OMNI_ROLLOUT_API_KEY", "key")
    assert reward_routes(Options(), is_beside_the_router=False) == (True, "key")


def test_a_replicas_process_starts_with_its_gpus_and_needs_one_for_each_rank(tiny_qwen, ray_cluster, monkeypatch):
    from omni_rollout.verl import replica as module

    class Server:
        def __init__(self, **_):
            pass

        async def launch_server(self, api_key):
            raise InputError(os.environ["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setattr(module, "RestartingServer", Server)
    monkeypatch.setattr(module, "_place", lambda _: (ray.get_runtime_context().get_node_id(), ["5"]))
    for rank, (degree, message) in enumerate([(1, "5$"), (2, "tensor_model_parallel_size: must be 2")]):
        kwargs = {"vllm_omni": {"ulysses_degree": degree}}
        config = RolloutConfig(name="omni_rollout", tensor_model_parallel_size=1, engine_kwargs=kwargs)
        replica, group = module.OmniRolloutReplica(7 + rank, config, {"path": str(tiny_qwen)}, 1), WorkerGroup()
        replica.rollout_mode, replica.workers = RolloutMode.HYBRID, group.workers
        with pytest.raises(InputError, match=message):
            asyncio.run(replica.launch_servers())
