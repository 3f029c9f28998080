"""The worker extension for what the benchmarks ask of a worker."""

import time
from dataclasses import replace
from typing import Any

import torch
from vllm_omni.diffusion.forward_context import set_forward_context

from omni_rollout.api.request import Request
from omni_rollout.bench.meter import PeakMemory
from omni_rollout.diffusion.extension import DiffusionExtension
from omni_rollout.diffusion.loop.denoiser import PASSES_IN_A_STEP
from omni_rollout.pipelines.family import Batch
from omni_rollout.pipelines.requests import read_prompts


class BenchExtension(DiffusionExtension, PeakMemory):
    def step_all_together(self, together: bool) -> None:
        self.model_runner.pipeline.denoiser.passes_in_a_step = PASSES_IN_A_STEP * (1000 if together else 1)

    @torch.inference_mode()
    def time_forward_passes(self, requests: list[dict[str, Any]], n: int, steps: int, batch_size: int) -> float:
        """The seconds that `steps` steps of `n` samples of each request spend in the transformer."""
        family, passes = self.model_runner.pipeline.family, []
        for request in requests:
            settings = family.settings_class(**request["sampling_params"])
            for prompt in filter(None, read_prompts(family, Request.of(request), settings)):
                conditioning = family.encode(prompt, settings)
                for rows in (min(batch_size, n - start) for start in range(0, n, batch_size)):
                    latents = family.model_input(
                        torch.randn(rows, *family.latent_shape(settings), device=family.device)
                    )
                    timesteps = torch.full((rows,), 500.0, device=family.device)
                    passes.append(
                        (
                            latents,
                            timesteps,
                            replace(Batch.stack([conditioning] * rows, prompt), prompts=[prompt]),
                            settings,
                        )
                    )
        with set_forward_context(vllm_config=self.model_runner.vllm_config, omni_diffusion_config=self.od_config):
            started = _now()
            for arguments in passes * steps:
                family.predict(family.parts["transformer"], *arguments)
            return _now() - started


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
