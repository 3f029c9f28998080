"""Running a verl or verl-omni command without a GPU, scaled down to a tiny model."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_rollout.base.local_ray import environment_to_join, start_local_ray
from omni_rollout.pipelines.checkpoint import locate
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.verl.scaled_down import PROMPTS_IN_A_STEP, listens, scaled_down

START_SECONDS = 900
"""Each of the trainer's processes imports for most of a minute, and all of them do so at once."""
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "RAY_worker_register_timeout_seconds": str(START_SECONDS),
    "RAY_prestart_worker_first_driver": "0",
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
            folder = locate(self.model or build_tiny_model(self.family, Path(scratch, "model")))
            arguments = [*command, *self.hydra_overrides(folder, Path(scratch)), *self.overrides]
            # The workers start from this environment, and never see what a script exports.
            modules = ["omni_rollout.verl.no_gpu", *(["verl_omni"] if listens(folder) else [])]
            os.environ.update(ENVIRONMENT, VERL_USE_EXTERNAL_MODULES=",".join(modules))
            # The workers mostly wait for each other, so they need not have a core each.
            start_local_ray(num_cpus=16 * self.gpus, num_gpus=self.gpus, log_to_driver=False)
            try:
                _skip_job_ids()
                return subprocess.run(arguments, env=environment_to_join()).returncode
            finally:
                ray.shutdown()

    def hydra_overrides(self, folder: Path, scratch: Path) -> list[str]:
        small = scaled_down(folder)
        settings: dict[str, Any] = {
            **small.settings,
            "actor_rollout_ref.rollout.tensor_model_parallel_size": self.gpus,
            "trainer.n_gpus_per_node": self.gpus,
            "trainer.total_training_steps": self.steps,
            "trainer.test_freq": self.steps,
            "trainer.ray_wait_register_center_timeout": START_SECONDS,
            # Nothing of a real run's is overwritten.
            "trainer.default_local_dir": scratch / "checkpoints",
            "trainer.rollout_data_dir": None,
            "trainer.validation_data_dir": None,
            "hydra.run.dir": scratch / "hydra",
            "ray_kwargs.ray_init.num_cpus": None,
            "ray_kwargs.ray_init.runtime_env.env_vars.HOME": Path.home(),
        }
        if not self.own_data:
            prompts = small.write_prompts(scratch / "prompts.parquet", self.steps * PROMPTS_IN_A_STEP)
            settings |= {"data.train_files": prompts, "data.val_files": prompts, **small.for_made_up_data}
        if not self.own_reward:
            settings |= small.for_made_up_reward
        return [f"++{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in settings.items()]


def _skip_job_ids() -> None:
    """verl names its socket for weights by the Ray job, and every cluster on a machine counts its jobs from 1."""
    from ray._private.state import next_job_id

    for _ in range(100 + os.getpid() % 4096):
        next_job_id()
