"""Running a pipeline that takes and steps one latent in our own layout, as most do."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import diffusers
import torch
from PIL.Image import Image
from torch import Tensor

from omni_rollout.base.upstream import diffusers_dtype
from omni_rollout.pipelines.checkpoint import Checkpoint

Settings = Mapping[str, Any]


class Reference:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        self.pipeline, self.device = self.load(checkpoint, dtype).to(device), device
        self.pipeline.set_progress_bar_config(disable=True)

    def load(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        variant = next(filter(None, map(checkpoint.variant, checkpoint.parts)), None)
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            checkpoint.folder, variant=variant, **diffusers_dtype(dtype)
        )
        if getattr(pipeline, "processor", None) is not None and type(pipeline).__name__.startswith("Qwen"):
            _pass_on_token_types(pipeline)
        return pipeline

    @torch.no_grad()
    def run(
        self,
        settings: Settings,
        prompt: str,
        negative: str | None = None,
        images: Sequence[Image] = (),
        first: Tensor | None = None,
        count: int = 1,
    ) -> tuple[Tensor, Tensor | None]:
        """The pixels in [0, 1] of `count` samples, without noise after the `first` latent, and any sound."""
        offered = {**settings, "prompt": prompt, "negative_prompt": negative, "output_type": "pt"}
        offered |= {"image": images[0] if len(images) == 1 else list(images) or None}
        offered |= {"num_images_per_prompt": count, "num_videos_per_prompt": count}
        if first is not None:
            offered |= self.starting_from(self.to_streams(first.to(self.device), 1.0, settings), settings)
        return self.call(offered)

    def follow(
        self, settings: Settings, prompt: str, negative: str | None, images: Sequence[Image], latents: Tensor
    ) -> tuple[list[float], Tensor]:
        """Make the pipeline step from each of `latents` in turn. Its sigmas, and where its own steps would have led."""
        kind, led_to = type(self.pipeline.scheduler), list[Tensor]()
        own_step, count = kind.step, len(self.to_streams(latents[0], 1.0, settings))

        def step(scheduler: Any, *args: Any, **kwargs: Any) -> tuple[Tensor]:
            index, stream = divmod(len(led_to), count)
            led_to.append(own_step(scheduler, *args, **kwargs)[0])
            ours = latents[min(index + 1, len(latents) - 1)].to(self.device)
            return (self.to_streams(ours, float(self.pipeline.scheduler.sigmas[index + 1]), settings)[stream],)

        with mock.patch.object(kind, "step", step):
            self.run(settings, prompt, negative, images, latents[0])
        sigmas = self.pipeline.scheduler.sigmas.tolist()
        ends = (
            self.from_streams(led_to[i * count :][:count], sigmas[i + 1], settings) for i in range(len(latents) - 1)
        )
        return sigmas, torch.stack([*ends]).cpu()

    @property
    def timesteps(self) -> Tensor:
        """Of the last run, from 1000 at noise to 0."""
        return self.pipeline.scheduler.timesteps.cpu()

    def to_streams(self, latent: Tensor, sigma: float, settings: Settings) -> list[Tensor]:
        """One of our latents as what each of the pipeline's schedulers steps."""
        return [latent[None]]

    def from_streams(self, streams: Sequence[Tensor], sigma: float, settings: Settings) -> Tensor:
        return streams[0][0]

    def starting_from(self, streams: Sequence[Tensor], settings: Settings) -> dict[str, Any]:
        return {"latents": streams[0]}

    def call(self, offered: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        return call_with_what_it_takes(self.pipeline, offered)[0], None


def call_with_what_it_takes(pipeline: Any, offered: Mapping[str, Any]) -> Any:
    taken = dict(inspect.signature(pipeline.__call__).parameters)
    if "guidance_scale" in taken and taken["guidance_scale"].default is None:
        del taken["guidance_scale"]
    return pipeline(**{name: value for name, value in offered.items() if name in taken})


def _pass_on_token_types(pipeline: Any) -> None:
    """diffusers drops the processor's `mm_token_type_ids`, without which the encoder misplaces image tokens."""

    def add(encoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        ids = kwargs["input_ids"]
        types = pipeline.processor.create_mm_token_type_ids(ids.tolist())
        return args, {"mm_token_type_ids": ids.new_tensor(types)} | kwargs

    pipeline.text_encoder.register_forward_pre_hook(add, with_kwargs=True)
