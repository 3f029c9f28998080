"""A forward pass as verl-omni's trainer makes it. Exact mode, the replay check and `compute_log_probs` all use it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from omni_rollout.diffusion.trainer.attention import WITHOUT_CUDNN, without_cudnn_in_backward
from omni_rollout.pipelines.family import Batch, Family
from omni_rollout.sampling.settings import SamplingSettings


def predict_as_trainer(
    family: Family, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
) -> Tensor:
    """On diffusers' module, with the mask whether or not a row is padded. The result is in the model's dtype."""
    latents, batch = family.model_input(latents), replace(batch, padded=True)
    with WITHOUT_CUDNN.held():
        velocities = predict_with_cast_inputs(family, transformer, latents, timesteps, batch, settings)
    without_cudnn_in_backward(velocities)
    return velocities


def predict_with_cast_inputs(
    family: Family, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
) -> Tensor:
    """FSDP's mixed precision casts every input. In bfloat16 that moves a timestep by up to 2, so every pass does it."""

    def cast(value: Any) -> Any:
        # Only MiniMax-H3's positions are float64, and half precision would merge neighbouring ones.
        is_cast = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(family.dtype) if is_cast else value

    def with_cast_inputs(*args: Any, **kwargs: Any) -> Any:
        return transformer(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})

    return family.predict(with_cast_inputs, latents, timesteps, batch, settings)


def filled(rows: Sequence[Any], size: int) -> list[Any]:
    """A kernel's rounding depends on the shape of a pass, and not on what the other rows hold."""
    return [*rows, *[rows[0]] * (size - len(rows))]


def cast_whole(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """As the trainer does, buffers and all. diffusers' own `to` would warn."""
    return torch.nn.Module.to(module, dtype)
