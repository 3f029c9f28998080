"""Two diffusion replicas under verl's own manager, client and logger, beside the class of a vLLM reward model.

It is a program of its own, since it changes the root logger, and needs a Ray cluster that is not the tests'.
"""

import asyncio
import json
import logging
import sys
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import ray
from omegaconf import OmegaConf, open_dict
from verl.utils.device import auto_set_device
from verl.utils.tracking import Tracking
from verl.workers.config import RolloutConfig
from verl.workers.rollout.llm_server import LLMServerManager
from verl.workers.rollout.replica import get_rollout_replica_class

from omni_rollout.base.local_ray import start_local_ray
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import tokenize_prompts
from omni_rollout.tiny.shapes import TOY_MODEL
from tests.unit.verl.configs import BYPASS, MICRO_BATCH, OPTIONS, script

GROUP, PROMPTS = 4, ("a red circle", "a green triangle")
NEWER = {"session_id": "of the client", "from_a_newer_client": 1}


@dataclass
class DiffusionRolloutConfig(RolloutConfig):
    """With the sections that verl-omni adds to verl's."""

    pipeline: dict = field(default_factory=dict)
    algo: dict = field(default_factory=dict)
    val_kwargs: dict = field(default_factory=dict)
    from_a_newer_trainer: int = 0


def whole_config():
    rollout = {"n": GROUP, "tensor_model_parallel_size": 1, "n_gpus_per_node": 2, "enforce_eager": True}
    rollout |= {"_target_": "tests.e2e.verl.manager_run.DiffusionRolloutConfig", "disable_log_stats": True}
    rollout |= {"data_parallel_size": 1, "pipeline_model_parallel_size": 1}
    rollout |= {"disaggregation": {"enabled": False}, "prometheus": {"enable": False}}
    sizes = {
        MICRO_BATCH: GROUP,
        "data.train_batch_size": 2,
        "actor.ppo_mini_batch_size": 2,
        "trainer.n_gpus_per_node": 2,
    }
    savings = {f"{OPTIONS}.fast_steps": "fp8", f"{OPTIONS}.threads": 1}
    return script(BYPASS | sizes | savings | {"rollout": rollout, "model.attn_backend": "native"})


async def train(config):
    worker = ray.remote(type("TrainerWorker", (), {})).options(num_cpus=0)
    manager = await LLMServerManager.create(
        config, SimpleNamespace(world_size=2, workers=[worker.remote(), worker.remote()])
    )
    client, family = manager.get_client(), open_family(TOY_MODEL)
    logger = Tracking("project", "run", ["file"], config=OmegaConf.to_container(config))
    settings = {"logprobs": True, "global_steps": 1}
    await asyncio.gather(
        *(
            client.generate(uuid.uuid4().hex, **tokenize_prompts(family, text), sampling_params=settings, **NEWER)
            for text in PROMPTS
            for _ in range(GROUP)
        )
    )
    for replica in manager.rollout_replicas:
        await replica.abort_all_requests(abort_only=True)
        await replica.sleep()
        await replica.wake_up()
    logger.log({"timing_s/step": 5.0, "timing_s/old_log_prob": 1.0, "rollout_corr/logprob_abs_diff_max": 1e-4}, step=1)
    logger.finish()
    server = manager.server_handles[0]
    await server.__ray_call__.remote(warn_beside_a_reward_model)
    link = await server.get_sync_link.remote()
    for server in manager.server_handles:
        await server.shutdown.remote()
    return {"socket": str(link.path(0)), "job": ray.get_runtime_context().get_job_id()}


def warn_beside_a_reward_model(server):
    get_rollout_replica_class("vllm")
    for each in (logging.getLogger(), *logging.getLogger().handlers):
        each.setLevel(logging.ERROR)
    logging.getLogger("omni_rollout.diffusion.engine").warning("a warning from within a replica")


if __name__ == "__main__":
    # As in a trainer's own process, this comes before anything of ours.
    get_rollout_replica_class("vllm")
    logging.getLogger("another_library").warning("a warning that the root logger hides")
    auto_set_device(config := whole_config())
    with open_dict(config):
        config.actor_rollout_ref.rollout.from_a_newer_trainer = 3
    start_local_ray(num_cpus=8)
    try:
        seen = asyncio.run(train(config))
    finally:
        ray.shutdown()
    Path(sys.argv[1]).write_text(json.dumps(seen))
