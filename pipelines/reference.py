"""A checkpoint in diffusers' own pipeline, to compare results and speed with."""

import inspect
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from PIL.Image import Image
from torch import Tensor

from omni_rollout.pipelines.family import Family
from omni_rollout.sampling.settings import SamplingSettings

PASSED_ON = {
    *("height", "width", "num_frames", "num_inference_steps"),
    *("true_cfg_scale", "guidance_scale", "max_sequence_length"),
}


def load_diffusers(family: Family, dtype: torch.dtype, device: torch.device) -> Any:
    checkpoint = family.checkpoint
    variant = next(filter(None, map(checkpoint.variant, (*family.transformer_parts, *family.frozen_parts))), None)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(checkpoint.folder, dtype=dtype, variant=variant).to(device)
    if getattr(pipeline, "processor", None) is not None:
        _pass_on_token_types(pipeline)
    pipeline.set_progress_bar_config(disable=True)
    if not isinstance(pipeline.scheduler, diffusers.FlowMatchEulerDiscreteScheduler):
        pipeline.scheduler = _EvenSteps(shift=pipeline.scheduler.config.flow_shift)
    return pipeline


def run_diffusers(
    pipeline: Any,
    settings: SamplingSettings,
    prompt: str,
    negative_prompt: str | None = None,
    images: Sequence[Image] = (),
    latents: Tensor | None = None,
    count: int = 1,
) -> Tensor:
    """`count` samples of a prompt in one batch, in [0, 1], without noise after the first latent."""
    offered = settings.model_dump(include=PASSED_ON | settings.family_values.keys()) | {
        "prompt": prompt,
        "negative_prompt": negative_prompt,
        "image": images[0] if len(images) == 1 else list(images),
        "latents": latents,
        "num_images_per_prompt": count,
        "num_videos_per_prompt": count,
        "output_type": "pt",
    }
    taken = inspect.signature(pipeline.__call__).parameters
    if "guidance_scale" in taken and taken["guidance_scale"].default is None:
        del offered["guidance_scale"]
    return pipeline(**{name: value for name, value in offered.items() if name in taken})[0]


def _pass_on_token_types(pipeline: Any) -> None:
    """diffusers drops the processor's `mm_token_type_ids`, without which the encoder misplaces image tokens."""

    def add(encoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        ids = kwargs["input_ids"]
        types = pipeline.processor.create_mm_token_type_ids(ids.tolist())
        return args, {"mm_token_type_ids": ids.new_tensor(types)} | kwargs

    pipeline.text_encoder.register_forward_pre_hook(add, with_kwargs=True)


class _EvenSteps(diffusers.FlowMatchEulerDiscreteScheduler):
    """Wan's checkpoints name a multistep solver. RL takes Euler steps instead, evenly spaced before the shift."""

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        sigmas = torch.linspace(1, 0, num_inference_steps + 1, dtype=torch.float64)[:-1]
        super().set_timesteps(device=device, sigmas=sigmas.tolist())
