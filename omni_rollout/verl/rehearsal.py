"""Running a verl or verl-omni command without a GPU, scaled down to a tiny model."""

import contextlib
import json
import math
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from omni_rollout.base.findings import Finding
from omni_rollout.base.local_ray import environment_to_join, start_local_ray
from omni_rollout.files.recipes import compose
from omni_rollout.pipelines.checkpoint import locate
from omni_rollout.server.stats_logger import STATS_VARIABLE
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.verl.batches import FEWEST_PROMPTS, PROMPTS, Batches
from omni_rollout.verl.replica_memory import ReplicaMemory
from omni_rollout.verl.scaled_down import fewer_frames, listens, scaled_down
from omni_rollout.verl.verdict import Mode, judge, read_records
from omni_rollout.verl.whole_config import ROLLOUT, bypasses, has_log_probs, is_asynchronous, setting

START_SECONDS = 900
"""Each of the trainer's processes imports for most of a minute, and all of them do so at once."""
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "RAY_worker_register_timeout_seconds": str(START_SECONDS),
    "RAY_prestart_worker_first_driver": "0",
    # Ray would fold the lines of like replicas into one.
    "RAY_DEDUP_LOGS_ALLOW_REGEX": "omni_rollout replica",
}
TEACHERS = "distillation.teacher_models"
LINES_SHOWN = 20


@dataclass(frozen=True)
class Rehearsal:
    folder: Path
    """The small checkpoint."""
    scratch: Path
    gpus: int
    """For each replica."""
    replicas: int
    family: str | None = None
    """Of the tiny model, unless the checkpoint was given."""
    memory: ReplicaMemory = field(default_factory=ReplicaMemory)

    @classmethod
    @contextlib.contextmanager
    def staged(cls, family: str, model: Path | None, gpus: int, replicas: int) -> Iterator["Rehearsal"]:
        """With a Ray cluster for the trainer to join."""
        import ray

        with tempfile.TemporaryDirectory(prefix="omni-rollout-rehearsal-") as name:
            scratch = Path(name)
            folder = locate(model or _with_half_encoders(build_tiny_model(family, scratch / "model")))
            # The workers start from this environment, and never see what a script exports.
            modules = ["omni_rollout.verl.no_gpu", *(["verl_omni"] if listens(folder) else [])]
            os.environ.update(ENVIRONMENT, VERL_USE_EXTERNAL_MODULES=",".join(modules))
            os.environ.update({STATS_VARIABLE: f"{scratch}/figures", "VERL_FILE_LOGGER_PATH": f"{scratch}/metrics"})
            # The workers mostly wait for each other, so they need not have a core each.
            # An asynchronous trainer takes as many GPUs again for its replicas, and a reward model may take one.
            start_local_ray(num_cpus=32 * gpus * replicas, num_gpus=2 * gpus * replicas + 1, log_to_driver=False)
            try:
                yield cls(folder, scratch, gpus, replicas, None if model else family)
            finally:
                ray.shutdown()

    def unscaled(self, command: Sequence[str]) -> DictConfig | None:
        """The config that the command would train with as it is. If it composes none, its last lines are shown."""
        path = self.scratch / "unscaled.yaml"
        ended = subprocess.run(
            [*command, *_as_hydra_overrides(_saving_config(path, then_exit=True))],
            env=environment_to_join(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if not path.exists():
            print(*ended.stdout.decode(errors="replace").splitlines()[-LINES_SHOWN:], sep="\n")
            return None
        return compose(path)

    def overrides(
        self, unscaled: DictConfig, steps: int, own_data: bool, own_reward: bool, compiles: bool
    ) -> dict[str, Any]:
        """Only those that change something."""
        small, ranks = scaled_down(self.folder), self.gpus * self.replicas
        batches = Batches.read(unscaled).scaled(self.replicas, ranks)
        settings: dict[str, Any] = {
            **small.settings,
            **batches,
            **fewer_frames(unscaled),
            **self._teachers(unscaled),
            f"{ROLLOUT}.tensor_model_parallel_size": self.gpus,
            f"{ROLLOUT}.agent.num_workers": min(self.replicas, 2),
            "data.val_max_samples": max(FEWEST_PROMPTS, self.replicas),
            "trainer.n_gpus_per_node": ranks,
            "trainer.total_training_steps": steps,
            "trainer.test_freq": steps,
            "trainer.ray_wait_register_center_timeout": START_SECONDS,
            # Nothing of a real run's is overwritten.
            "trainer.default_local_dir": self.scratch / "checkpoints",
            "trainer.rollout_data_dir": None,
            "trainer.validation_data_dir": None,
            "ray_kwargs.ray_init.num_cpus": None,
            "ray_kwargs.ray_init.runtime_env.env_vars.HOME": Path.home(),
        }
        for key in (
            f"{ROLLOUT}.ulysses_degree",
            *(f"{ROLLOUT}.engine_kwargs.vllm_omni.{x}" for x in ("ulysses_degree", "usp")),
        ):
            if degree := setting(unscaled, key):
                settings[key] = math.gcd(degree, self.gpus)
        if setting(unscaled, "data.gen_batch_size"):
            settings["data.gen_batch_size"] = batches[PROMPTS]
        # Under bypass_mode the launch must see to this itself.
        if has_log_probs(unscaled) and not bypasses(unscaled):
            settings[f"{ROLLOUT}.calculate_log_probs"] = True
        if compiles:
            settings[f"{ROLLOUT}.engine_kwargs.omni_rollout.compile_on_cpu"] = True
        if is_asynchronous(unscaled) and setting(unscaled, f"{ROLLOUT}.nnodes"):
            settings |= {f"{ROLLOUT}.nnodes": 1, f"{ROLLOUT}.n_gpus_per_node": ranks}
            engine = {"backend": "file", "custom_backend_module": "omni_rollout.verl.file_checkpoints"}
            settings |= {f"{ROLLOUT}.checkpoint_engine.{key}": value for key, value in engine.items()}
        if not own_data:
            prompts = small.write_prompts(self.scratch / "prompts.parquet", steps * batches[PROMPTS])
            settings |= {"data.train_files": prompts, "data.val_files": prompts, **small.for_made_up_data}
        if not own_reward:
            settings |= small.for_made_up_reward
        elif setting(unscaled, "reward.reward_model.enable_resource_pool"):
            settings |= {"reward.reward_model.nnodes": 1, "reward.reward_model.n_gpus_per_node": 1}
        return {key: value for key, value in settings.items() if _changes(unscaled, key, value)}

    def _teachers(self, unscaled: DictConfig) -> dict[str, Path]:
        """Of other weights than the student's, which would otherwise have nothing to learn."""
        if not (self.family and setting(unscaled, "distillation.enabled")):
            return {}
        teacher = build_tiny_model(self.family, self.scratch / "teacher", seed=1)
        return {f"{TEACHERS}.{name}.model_path": teacher for name in setting(unscaled, TEACHERS) or ()}

    def train(self, command: Sequence[str], settings: Mapping[str, Any], overrides: Sequence[str]) -> int:
        """The command's exit status."""
        own = {"hydra.run.dir": self.scratch / "hydra", **_saving_config(self.scratch / "scaled.yaml", then_exit=False)}
        arguments = [*command, *_as_hydra_overrides({**settings, **own}), *overrides]
        with self.memory.watched():
            return subprocess.run(arguments, env=environment_to_join()).returncode

    def verdict(self) -> list[Finding]:
        if not (path := self.scratch / "scaled.yaml").exists():
            return [Finding("FAIL", "steps", "none, since Hydra composed no config")]
        logged, figures = (read_records(self.scratch / name) for name in ("metrics", "figures"))
        findings = list(judge(Mode.read(compose(path)), logged, figures))
        if peak := self.memory.peak / 2**30:
            findings.append(Finding("ok", "memory", f"{peak:.2f} GiB at the peak, in the replicas and their workers"))
        return findings


def _with_half_encoders(folder: Path) -> Path:
    """As they are published. verl-omni's own rollout loads each in the dtype that its config names."""
    for path in folder.glob("text_encoder*/config.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"dtype": "bfloat16"}))
    return folder


def _changes(config: DictConfig, key: str, value: Any) -> bool:
    """One that refers to another key may follow it to a value that is not wanted, so it is always set."""
    section, _, name = key.rpartition(".")
    parent = setting(config, section)
    follows = isinstance(parent, DictConfig) and name in parent and OmegaConf.is_interpolation(parent, name)
    return follows or setting(config, key) != value


def _saving_config(path: Path, then_exit: bool) -> dict[str, Any]:
    callback = {"_target_": "omni_rollout.verl.composed.SaveConfig", "path": path, "then_exit": then_exit}
    return {f"hydra.callbacks.omni_rollout.{key}": value for key, value in callback.items()}


def _as_hydra_overrides(settings: Mapping[str, Any]) -> list[str]:
    return [f"++{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in settings.items()]
