"""The replay check: recompute a rollout's log-probs as a trainer would, with diffusers' own transformer."""

import operator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from omni_rollout.api.outputs import DiffusionOutput, Replay
from omni_rollout.api.request import Request
from omni_rollout.base.devices import default_device
from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.family import Batch, Conditioning, Prompt
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import read_prompts
from omni_rollout.sampling.settings import SamplingSettings, resolve_settings
from omni_rollout.sampling.transition import noisy_step

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
"""The default bound on a log-prob's gap at sigma 1. Half-precision kernels round differently in each batch shape."""
EMBEDDING_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""The bound on the norm of a prompt embedding's error, over its own norm."""


class ReplayCheck:
    """Holds a checkpoint's encoders and transformer, or a trainer's own `transformer` in its place."""

    def __init__(
        self,
        model: str | Path,
        *,
        transformer: nn.Module | None = None,
        dtype: torch.dtype | str = torch.float32,
        device: torch.device | str | None = None,
        architecture: str | None = None,
    ) -> None:
        self._family = family = open_family(model, architecture)
        precision: torch.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        if device is None and transformer is not None:
            device = next(transformer.parameters()).device
        place = torch.device(device or default_device())

        def make_transformer(part: str) -> nn.Module:
            if part == "transformer" and transformer is not None:
                return transformer
            return family.checkpoint.load(part, dtype=precision).to(place)

        family.load(precision, place, make_transformer)
        self._last_encoded: tuple[Any, list[Conditioning]] | None = None

    @property
    def transformer(self) -> Any:
        return self._family.parts["transformer"]

    @property
    def transformers(self) -> dict[str, Any]:
        """By their names in the checkpoint. Wan 2.2 has two."""
        return self._family.transformers

    @torch.no_grad()
    def __call__(self, output: DiffusionOutput, *, tolerance: float | None = None, **request: Any) -> Replay:
        """`request` is the keyword arguments that `generate` was given."""
        family, fields = self._family, output.extra_fields
        if output.log_probs is None or "all_latents" not in fields:
            raise InputError("has no log-probs or no trajectory: sample with logprobs and trajectory on", "output")
        settings = resolve_settings(output.settings, {}, family.settings_class)
        prompt, negative = read_prompts(family, Request.of(request), settings)
        encoded = self._encode([prompt] if negative is None else [prompt, negative], settings)
        schedule, timesteps = family.schedule(settings), fields["all_timesteps"].tolist()
        tolerances = [_default_tolerance(family.dtype, at) if tolerance is None else tolerance for at in timesteps]
        if strays := [timestep for timestep in timesteps if timestep not in schedule.timesteps]:
            stray = f"schedule: timestep {strays[0]!r} is not in the scheduler's table for these settings"
            return Replay(timesteps, [float("inf")] * len(timesteps), tolerances, stray)

        latents, gaps = fields["all_latents"].to(family.device), []
        for index, timestep in enumerate(timesteps):
            step = schedule.timesteps.index(timestep)
            transition = noisy_step(settings.sde_type, settings.noise_level, schedule.sigmas, step)
            mean = transition.mean(latents[index], self._velocity(latents[index], timestep, prompt, encoded, settings))
            gap = transition.log_prob(latents[index + 1], mean).cpu() - output.log_probs[index]
            gaps.append(gap.abs().nan_to_num(nan=float("inf")).item())
        cause = self._embedding_fault(encoded, fields)
        if cause is None and any(map(operator.gt, gaps, tolerances)):
            cause = "prediction: the schedule and the embeddings agree, so the weights or the settings differ"
        return Replay(timesteps, gaps, tolerances, cause)

    def _encode(self, prompts: list[Prompt], settings: SamplingSettings) -> list[Conditioning]:
        key = [prompt.key for prompt in prompts], self._family.encoder_settings(settings)
        if self._last_encoded is None or self._last_encoded[0] != key:
            self._last_encoded = key, [self._family.encode(prompt, settings) for prompt in prompts]
        return self._last_encoded[1]

    def _velocity(
        self, latent: Tensor, timestep: float, prompt: Prompt, encoded: list[Conditioning], settings: SamplingSettings
    ) -> Tensor:
        family = self._family
        transformer = family.parts[family.transformer_at(timestep)]
        inputs = latent[None].to(family.dtype), torch.tensor([timestep], dtype=torch.float32, device=family.device)
        conditional, *negative = (
            family.predict(transformer, *inputs, Batch.stack([named], prompt), settings)[0].float() for named in encoded
        )
        return family.guide(conditional, negative[0], family.guidance_scale(settings)) if negative else conditional

    def _embedding_fault(self, encoded: list[Conditioning], fields: dict[str, Any]) -> str | None:
        if (fields.get("negative_prompt_embeds") is not None) != (len(encoded) == 2):
            return "prompt embeddings: only one of the rollout and the replay has a negative prompt"
        for name, ours in self._family.conditioning_fields(encoded[0], encoded[1] if encoded[1:] else None).items():
            if ours is None or (stored := fields.get(name)) is None:
                continue
            if stored.shape != ours.shape:
                return f"prompt embeddings: {name} has shape {tuple(stored.shape)}, not {tuple(ours.shape)}"
            error = (stored.float() - ours.float().cpu()).norm() / ours.float().norm().clamp(min=1e-12).cpu()
            if not error <= EMBEDDING_TOLERANCES[self._family.dtype]:
                return f"prompt embeddings: {name} differs by {error:.1%} from what the token ids give"
        return None


def _default_tolerance(dtype: torch.dtype, timestep: float) -> float:
    """Half precision's rounding of a velocity moves a log-prob further as sigma falls."""
    sigma = max(timestep, 1) / 1000
    return TOLERANCES[dtype] if dtype == torch.float32 else TOLERANCES[dtype] / sigma


def check_replay(
    model: str | Path,
    output: DiffusionOutput,
    *,
    transformer: nn.Module | None = None,
    tolerance: float | None = None,
    **request: Any,
) -> Replay:
    """Replay one output in the dtype that made it. This loads the checkpoint: for many, keep a `ReplayCheck`."""
    dtype = output.extra_fields.get("prompt_embeds", torch.empty(0)).dtype
    return ReplayCheck(model, transformer=transformer, dtype=dtype)(output, tolerance=tolerance, **request)
