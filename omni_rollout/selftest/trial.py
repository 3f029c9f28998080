"""The engine under test, and the requests that a training run with the user's config would send it."""

import contextlib
import uuid
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
import torch
from PIL import Image

from omni_rollout.api.config import ServerConfig, with_options
from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.base.errors import RolloutError
from omni_rollout.bench.work import NEGATIVE_PROMPT
from omni_rollout.diffusion.trainer.replay import ReplayCheck
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import tokenize_prompts
from omni_rollout.server.actor import MAX_CONCURRENCY, RolloutServer
from omni_rollout.weights.push import push_weights

EXTENSION = "omni_rollout.selftest.extension.SelftestExtension"
MOST_IN_A_GROUP, USUAL_GROUP = 16, 8
SMALL_SIDE = 64
Sample = tuple[DiffusionOutput, dict[str, Any]]
"""An output, and the arguments that asked for it."""


class Trial:
    def __init__(self, recipe: Mapping[str, Any], folder: Path, trainer: Mapping[str, Any]) -> None:
        """`folder` stands in for the recipe's model. `trainer` has its `micro_batch` and `bypass_mode`, if known."""
        self.model, self.folder, self.trainer = {**recipe["model"], "path": str(folder)}, folder, trainer
        self.rollout = with_options(recipe["rollout"], pixel_dtype="uint8", compile_on_cpu=True)
        engine_kwargs = self.rollout["engine_kwargs"]
        engine_kwargs["vllm_omni"] = {**(engine_kwargs.get("vllm_omni") or {}), "worker_extension_cls": EXTENSION}
        self.config, self.family = ServerConfig.read(self.rollout, self.model), open_family(folder)
        self.dtype: torch.dtype = getattr(torch, self.config.rollout.dtype)
        self.group = min(self.rollout.get("n") or USUAL_GROUP, MOST_IN_A_GROUP)
        self.server: Any = None

    @cached_property
    def images(self) -> list[Image.Image]:
        return [Image.radial_gradient("L").convert("RGB")] * self.family.image_counts[0]

    def launch(self, **changes: Any) -> None:
        self.stop()
        gpus = self.config.parallelism.ranks if ray.cluster_resources().get("GPU") else 0
        if gpus > (found := ray.cluster_resources().get("GPU", 0)):
            raise RolloutError(f"is {gpus}, and there are {found:.0f} GPU(s)", "tensor_model_parallel_size")
        actor = ray.remote(RolloutServer).options(num_cpus=0, num_gpus=gpus, max_concurrency=MAX_CONCURRENCY)
        self.server = actor.remote(self.rollout | changes, self.model)
        self.call("launch_server")

    def stop(self) -> None:
        if self.server is not None:
            # One that has died has nothing left to stop, and the check that met its death has said so.
            with contextlib.suppress(ray.exceptions.RayActorError):
                self.call("shutdown")
            ray.kill(self.server)
            self.server = None

    def is_alive(self) -> bool:
        try:
            return self.server is not None and self.call("is_running")
        except ray.exceptions.RayActorError:
            return False

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return ray.get(getattr(self.server, method).remote(*args, **kwargs))

    def push(self, weights: Any, peft_config: Any = None, **options: Any) -> Any:
        return push_weights(self.server, weights, peft_config, **options)

    def fresh_weights(self, as_configured: bool = False) -> ReplayCheck:
        """Put the checkpoint's into the engine, whatever an earlier check left. Gives diffusers' models on the same.

        Unless `as_configured`, exact mode is off, so that a replay checks the blocks that take all other steps.
        """
        self.call("wake_up")
        self.call("collective_rpc", "use_exact_mode", args=[as_configured])
        self.call("remove_lora")
        self.call("update_weights", self.folder)
        return ReplayCheck(self.folder, dtype=self.dtype)

    def roll_out(self, counts: Mapping[str, int], **changes: Any) -> list[Sample]:
        """That many samples of each text, in separate calls at once."""
        requests = [
            tokenize_prompts(self.family, text, NEGATIVE_PROMPT, self.images)
            | {"sampling_params": {"seed": seed, **changes}, "request_id": uuid.uuid4().hex}
            for text, count in counts.items()
            for seed in range(count)
        ]
        return list(zip(ray.get([self.server.generate.remote(**each) for each in requests]), requests, strict=True))

    def with_log_probs(self, counts: Mapping[str, int]) -> list[Sample]:
        """An algorithm that has none is sampled as Flow-GRPO, since only a log-prob can be replayed."""
        has_own = self.family.read_settings(self.config.sampling_defaults, self.images).takes_noise
        noisy = {} if has_own else {"algorithm": "flow_grpo", "noise_level": 0.7, "sde_window_size": None}
        return self.roll_out(counts, logprobs=True, trajectory=True, **noisy)


def at_small_size(rollout: Mapping[str, Any]) -> dict[str, Any]:
    """For a machine with no accelerator."""
    sides = {"height": SMALL_SIDE, "width": SMALL_SIDE}
    small = with_options(rollout)
    options = small["engine_kwargs"]["omni_rollout"]
    sampling = {key: sides.get(key, value) for key, value in (options.get("sampling") or {}).items()}
    options["sampling"] = sampling | {"condition_pixels": SMALL_SIDE**2}
    small["pipeline"] = {**(small.get("pipeline") or {}), **sides}
    if "pipeline" in (validation := small.get("val_kwargs") or {}):
        small["val_kwargs"] = {**validation, "pipeline": {**validation["pipeline"], **sides}}
    return small
