"""Running a verl-omni command without a GPU, scaled down to a tiny model."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_rollout.base.local_ray import environment_to_join, start_local_ray
from omni_rollout.pipelines.registry import open_family
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.verl import rehearsal_data

PROMPTS_IN_A_STEP = 2
SIDE = 64
START_SECONDS = 900
"""Each of the trainer's processes imports for most of a minute, and all of them do so at once."""
ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": "omni_rollout.verl.no_gpu",
    "OMP_NUM_THREADS": "1",
    "RAY_worker_register_timeout_seconds": str(START_SECONDS),
    "RAY_prestart_worker_first_driver": "0",
}
SMALL: dict[str, dict[str, Any]] = {
    "actor_rollout_ref.model": {"attn_backend": "native", "lora_adapter_path": None, "config_path": None},
    # At a recipe's own rate, stale weights would hide under rounding for a few steps.
    "actor_rollout_ref.actor": {"optim.lr": 1e-2, "ppo_mini_batch_size": 2, "ppo_micro_batch_size_per_gpu": 2},
    "actor_rollout_ref.ref": {"log_prob_micro_batch_size_per_gpu": 2},
    "actor_rollout_ref.rollout": {
        "name": "omni_rollout",
        "n": 4,
        "rollout_attn_backend": "TORCH_SDPA",
        "log_prob_micro_batch_size_per_gpu": 2,
        "agent.num_workers": 1,
        **{f"{section}pipeline.{side}": SIDE for section in ("", "val_kwargs.") for side in ("height", "width")},
        "engine_kwargs.omni_rollout.sampling.condition_pixels": SIDE * SIDE,
    },
    "data": {"train_batch_size": PROMPTS_IN_A_STEP, "val_max_samples": PROMPTS_IN_A_STEP, "dataloader_num_workers": 0},
    "reward": {
        "num_workers": 1,
        "reward_model.enable_resource_pool": False,
        "reward_model.rollout.tensor_model_parallel_size": 1,
    },
    "transfer_queue": {"backend.SimpleStorage.num_data_storage_units": 1},
    "trainer": {
        "device": "cpu",
        "nnodes": 1,
        "logger": "console",
        "resume_mode": "disable",
        "save_freq": -1,
        "ray_wait_register_center_timeout": START_SECONDS,
    },
}
MADE_UP_REWARD = {
    "reward_model.enable": False,
    "reward_manager.name": "VisualRewardManager",
    "custom_reward_function.path": f"pkg://{rehearsal_data.__name__}",
    "custom_reward_function.name": rehearsal_data.brightness.__name__,
}


@dataclass(frozen=True)
class Rehearsal:
    family: str
    model: Path | None
    steps: int
    gpus: int
    own_data: bool
    own_reward: bool
    overrides: Sequence[str]

    def run(self, command: Sequence[str]) -> int:
        """The command's exit status. It gets the overrides as further arguments, and a Ray cluster to join."""
        import ray

        with tempfile.TemporaryDirectory(prefix="omni-rollout-rehearsal-") as scratch:
            arguments = [*command, *self.hydra_overrides(Path(scratch)), *self.overrides]
            os.environ.update(ENVIRONMENT)
            # The workers mostly wait for each other, so they need not have a core each.
            start_local_ray(num_cpus=16 * self.gpus, num_gpus=self.gpus, log_to_driver=False)
            try:
                return subprocess.run(arguments, env=environment_to_join()).returncode
            finally:
                ray.shutdown()

    def hydra_overrides(self, scratch: Path) -> list[str]:
        family = open_family(self.model or build_tiny_model(self.family, scratch / "model"))
        folder = family.checkpoint.folder
        settings: dict[str, Any] = {
            **{f"{section}.{key}": value for section, keys in SMALL.items() for key, value in keys.items()},
            "actor_rollout_ref.model.path": folder,
            "actor_rollout_ref.model.tokenizer_path": folder / "tokenizer",
            "actor_rollout_ref.rollout.tensor_model_parallel_size": self.gpus,
            "trainer.n_gpus_per_node": self.gpus,
            "trainer.total_training_steps": self.steps,
            "trainer.test_freq": self.steps,
            # Nothing of a real run's is overwritten.
            "trainer.default_local_dir": scratch / "checkpoints",
            "trainer.rollout_data_dir": None,
            "trainer.validation_data_dir": None,
            "hydra.run.dir": scratch / "hydra",
            "ray_kwargs.ray_init.num_cpus": None,
            "ray_kwargs.ray_init.runtime_env.env_vars.HOME": Path.home(),
        }
        if not self.own_data:
            count, with_images = self.steps * PROMPTS_IN_A_STEP, 0 not in family.image_counts
            prompts = rehearsal_data.write_prompts(scratch / "prompts.parquet", count, with_images)
            settings |= {"data.train_files": prompts, "data.val_files": prompts}
        if not self.own_reward:
            settings |= {f"reward.{key}": value for key, value in MADE_UP_REWARD.items()}
        return [f"++{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in settings.items()]
