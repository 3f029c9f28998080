"""The calls of verl-omni's trainers, through verl's own manager, client, balancer, server adapter and sender."""

import asyncio
import contextlib
import copy
import itertools
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from types import SimpleNamespace
from unittest import mock

import ray
import torch
from peft import get_peft_model_state_dict
from verl.checkpoint_engine import CheckpointEngineManager
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.llm_server import LLMServerManager
from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

from omni_rollout import ReplayCheck
from omni_rollout.base.loop import LoopThread
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import tokenize_prompts
from omni_rollout.tiny.shapes import TOY_MODEL
from tests.e2e.poison import ENGINE_OPTIONS
from tests.e2e.pool.probes import process_of
from tests.e2e.support import add_lora, disturb
from tests.unit.verl.configs import MICRO_BATCH, OLD_MICRO_BATCH, OPTIONS, script

GROUP, PROMPTS = 4, ("a red circle", "a green triangle")
SECONDS_FOR_A_CALL = 600


def whole_config(replicas, **options):
    rollout = {"n": GROUP, "tensor_model_parallel_size": 1, "n_gpus_per_node": replicas, "enforce_eager": True}
    rollout |= {"_target_": "tests.e2e.verl.manager_run.DiffusionRolloutConfig", "disable_log_stats": True}
    rollout |= {"data_parallel_size": 1, "pipeline_model_parallel_size": 1, "dtype": "float32", "load_format": "dummy"}
    rollout |= {"disaggregation": {"enabled": False}, "prometheus": {"enable": False}}
    rollout |= {"pipeline": {"height": 32, "width": 32, "num_inference_steps": 6}, "calculate_log_probs": True}
    changes = {MICRO_BATCH: GROUP, OLD_MICRO_BATCH: GROUP, "data.train_batch_size": 2, "actor.ppo_mini_batch_size": 2}
    changes |= {"actor.fsdp_config": {"model_dtype": "fp32", "mixed_precision": {"param_dtype": "fp32"}}}
    changes |= {"trainer.n_gpus_per_node": replicas, "model.attn_backend": "native", "rollout": rollout}
    changes |= {"actor.strategy": "fsdp2", OPTIONS: {"threads": 1, "exact_batch": GROUP, **options}}
    return script(changes | {"rollout.engine_kwargs.vllm_omni": ENGINE_OPTIONS})


class Trainer:
    """Its weights at a step are made from two seeds, so that any step's can be made again."""

    def __init__(self, replicas, **options):
        self.check, self.family = ReplayCheck(TOY_MODEL), open_family(TOY_MODEL)
        add_lora(self.check.transformer)
        self.model = copy.deepcopy(self.check.transformer)
        self.first_weights, self.bases = copy.deepcopy(self.model.state_dict()), {}
        self.step, self.base, self.seeds = 0, 0, itertools.count()
        self.loop, self.threads = LoopThread(), ThreadPoolExecutor(8)
        worker = ray.remote(type("TrainerWorker", (), {})).options(num_cpus=0)
        self.workers = [worker.remote() for _ in range(replicas)]
        group = SimpleNamespace(world_size=replicas, workers=self.workers)
        self.manager = LLMServerManager.create(whole_config(replicas, **options), group)
        self.client, self.servers = self.manager.get_client(), self.manager.server_handles
        config = self.manager.rollout_replicas[0].config
        self.replicas = CheckpointEngineManager(config.checkpoint_engine, None, self.manager.get_replicas())
        self.adapters = [self._adapter(config, rank) for rank in range(replicas)]

    @classmethod
    @contextlib.contextmanager
    def started(cls, replicas, **options):
        """After the first sync of a run with a LoRA."""
        # verl takes any machine for a CUDA one.
        with mock.patch.multiple(torch.cuda, synchronize=lambda: None, ipc_collect=lambda: None):
            trainer = cls(replicas, **options)
            try:
                trainer.replicas.sleep_replicas()
                trainer.on_each(lambda adapter: adapter.resume(["weights"]))
                lora = {"peft_config": trainer.lora_config, "base_sync_done": False}
                trainer.on_each(lambda adapter: adapter.update_weights(trainer.base_weights(), **lora))
                trainer.sync()
                yield trainer
            finally:
                trainer.loop.close()
                for actor in (*trainer.servers, *trainer.workers):
                    ray.kill(actor)

    @property
    def lora_config(self):
        return asdict(self.model.peft_config["default"])

    def base_weights(self):
        weights = self.model.state_dict().items()
        return [(f"transformer.{name.replace('base_layer.', '')}", x) for name, x in weights if "lora_" not in name]

    def train(self):
        self.step += 1
        self.bases[self.step] = self.base
        self.load(self.model, self.step)
        adapter = get_peft_model_state_dict(self.model)
        return [(f"transformer.base_model.model.{name}", tensor) for name, tensor in adapter.items()]

    def load(self, module, step):
        module.load_state_dict(self.first_weights)
        if base := self.bases[step]:
            disturb([module.proj_out.bias], base)
        add_lora(module, step)

    def sync(self, changes_base=False, midway=lambda rank: None):
        """As the colocated trainer does it, with a sender of its own for the adapter."""
        self.base += changes_base
        tensors = self.train()

        def interrupted(rank):
            yield from tensors[:4]
            midway(rank)
            yield from tensors[4:]

        async def send(adapter):
            await adapter.resume(["weights"])
            if changes_base:
                await adapter.update_weights(self.base_weights())
            arguments = {"peft_config": self.lora_config, "base_sync_done": True, "zmq_update_id": f"step-{self.step}"}
            received = await adapter._execute_method("update_weights_from_ipc", non_block=True, kwargs=arguments)
            address = adapter.zmq_handle.replace(".sock", f"-update-step-{self.step}.sock")
            sender = BucketedWeightSender(address, bucket_size_mb=1, use_shm=True)
            # Several buckets, so that a death can fall between two.
            sender.bucket_size = 2**13
            await sender.async_send_weights(interrupted(adapter.replica_rank))
            await received
            await adapter.server_handle.set_global_steps.remote(self.step)
            await adapter.resume(["kv_cache"])

        self.on_each(send)

    def sync_while_sampling(self):
        """As the asynchronous trainer does it."""
        tensors, lora = self.train(), {"peft_config": self.lora_config}
        ray.get([server.collective_rpc.remote("set_pending_lora_peft_config", kwargs=lora) for server in self.servers])
        self.replicas.abort_replicas()
        self.replicas.release_kv_cache_replicas()
        self.on_each(lambda adapter: adapter.update_weights(iter(tensors), global_steps=self.step))
        self.replicas.resume_kv_cache_replicas()
        self.replicas.resume_generation_replicas()

    def on_each(self, call):
        """verl's sender blocks its thread, as it does a trainer's worker."""
        for done in [self.threads.submit(asyncio.run, call(adapter)) for adapter in self.adapters]:
            done.result(SECONDS_FOR_A_CALL)

    def start_sample(self, text, **settings):
        """A future of the request and its output. An aborted sample is begun again, as in verl-omni's client."""
        settings = {"logprobs": True, "global_steps": self.step, "seed": next(self.seeds), **settings}
        request = tokenize_prompts(self.family, text) | {"sampling_params": settings | {"output_type": "latent"}}

        async def generate():
            while (output := await self.client.generate(uuid.uuid4().hex, **request)).stop_reason == "aborted":
                await asyncio.sleep(0.01)
            return request, output

        return self.loop.submit(generate())

    def start_rollout(self, **settings):
        return [self.start_sample(text, **settings) for text in PROMPTS for _ in range(GROUP)]

    def roll_out(self):
        return finished(self.start_rollout())

    def assert_of_step(self, answered, step):
        """By diffusers' own model, with that step's weights."""
        self.load(self.check.transformer, step)
        for request, output in answered:
            assert (output.stop_reason, output.settings["seed"]) == ("completed", request["sampling_params"]["seed"])
            assert output.extra_fields["global_steps"] == step
            replay = self.check(output, **request)
            assert replay.ok and replay.cause is None, (step, replay)

    def process(self, rank):
        return process_of(self.servers[rank])

    def totals(self, name):
        return [totals.get(name, 0) for totals in ray.get([server.get_totals.remote() for server in self.servers])]

    def until_all_serve(self):
        assert not any(ray.get([server.until_back.remote() for server in self.servers], timeout=SECONDS_FOR_A_CALL))

    def _adapter(self, config, rank):
        with mock.patch.dict(os.environ, RANK=str(rank), RAY_LOCAL_WORLD_SIZE=str(len(self.workers))):
            adapter = get_rollout_class("omni_rollout", "async")(config, None, None)
        adapter.use_shm = True
        return adapter


def finished(futures):
    return [future.result(SECONDS_FOR_A_CALL) for future in futures]
