"""The pipelines that are called in a way of their own, or lay their latents out in one."""

import contextlib
import sys
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any
from unittest import mock

import diffusers
import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor
from torch.nn import functional as F

from omni_rollout.base.upstream import has_older_diffusers
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.reference.base import Reference, Settings, call_with_what_it_takes


class WanReference(Reference):
    def load(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        pipeline = super().load(checkpoint, dtype)
        config = pipeline.scheduler.config
        pipeline.scheduler = _EvenSteps(shift=config.get("flow_shift") or config.shift)
        return pipeline

    def to_streams(self, latent: Tensor, sigma: float, settings: Settings) -> list[Tensor]:
        # The pipeline has a place for the given frame, which it overwrites.
        return [F.pad(latent, (0, 0, 0, 0, self._given(settings), 0))[None]]

    def from_streams(self, streams: Sequence[Tensor], sigma: float, settings: Settings) -> Tensor:
        return streams[0][0, :, self._given(settings) :]

    def call(self, offered: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        pipeline = self.pipeline
        if pipeline.transformer.config.image_dim:
            offered["max_sequence_length"] = 512
        if isinstance(offered["image"], list):
            offered["image"], offered["last_image"] = offered["image"]
        if offered["image"] is not None and isinstance(pipeline, diffusers.WanPipeline):
            pipeline = diffusers.WanImageToVideoPipeline(**pipeline.components, expand_timesteps=True)
        return call_with_what_it_takes(pipeline, offered)[0], None

    def _given(self, settings: Settings) -> int:
        return len(settings.get("frame_indices", ())) * self.pipeline.config.expand_timesteps


class _EvenSteps(diffusers.FlowMatchEulerDiscreteScheduler):
    """Wan's checkpoints name a multistep solver. RL takes Euler steps instead, evenly spaced before the shift."""

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        sigmas = torch.linspace(1, 0, num_inference_steps + 1, dtype=torch.float64)[:-1]
        super().set_timesteps(device=device, sigmas=sigmas.tolist())


class ZImageReference(Reference):
    def call(self, offered: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        if has_older_diffusers():
            steps = offered["num_inference_steps"]
            offered["sigmas"] = torch.linspace(1, 1 / steps, steps).tolist()
        return super().call(offered)


class KleinReference(Reference):
    def starting_from(self, streams: Sequence[Tensor], settings: Settings) -> dict[str, Any]:
        rows = settings["height"] // (2 * self.pipeline.vae_scale_factor)
        return {"latents": streams[0].transpose(1, 2).unflatten(2, (rows, -1))}

    def call(self, offered: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        if (negative := offered["negative_prompt"]) is not None:
            length = offered["max_sequence_length"]
            offered["negative_prompt_embeds"] = self.pipeline.encode_prompt(negative, max_sequence_length=length)[0]
        return super().call(offered)


class Ltx2Reference(Reference):
    def to_streams(self, latent: Tensor, sigma: float, settings: Settings) -> list[Tensor]:
        given = len(settings.get("frame_indices", ()))
        frames = (settings["num_frames"] - 1) // self.pipeline.vae_temporal_compression_ratio + 1 - given
        rows, columns = (settings[side] // self.pipeline.vae_spatial_compression_ratio for side in ("height", "width"))
        video, audio = latent[None, : frames * rows * columns], latent[None, frames * rows * columns :]
        # From an image, the pipeline steps the later frames alone, unpacked.
        return [video.mT.unflatten(2, (frames, rows, columns)) if given else video, audio]

    def from_streams(self, streams: Sequence[Tensor], sigma: float, settings: Settings) -> Tensor:
        video, audio = streams
        return torch.cat([video.flatten(2).mT if video.ndim == 5 else video, audio], dim=1)[0]

    def starting_from(self, streams: Sequence[Tensor], settings: Settings) -> dict[str, Any]:
        vae = self.pipeline.audio_vae
        return {"latents": streams[0], "audio_latents": streams[1] * vae.latents_std + vae.latents_mean}

    def call(self, offered: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        # The pipeline's other kinds of guidance are on unless they are set.
        for kind, off in {"stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0, "guidance_scale": 1}.items():
            offered.setdefault(kind, off)
            if offered.get(f"audio_{kind}") is None:
                offered[f"audio_{kind}"] = offered[kind]
        if offered["image"] is None:
            with self._shifting_by_size(offered) if has_older_diffusers() else contextlib.nullcontext():
                result = call_with_what_it_takes(self.pipeline, offered | {"use_cross_timestep": True})
            return result.frames, result.audio
        pipeline, first = diffusers.LTX2ImageToVideoPipeline(**self.pipeline.components), offered.pop("latents", None)
        # Given latents, it would not read the image, so they go in as its noise.
        module, noise = sys.modules[type(pipeline).__module__], randn_tensor
        if first is not None:
            noise = mock.Mock(
                wraps=randn_tensor, side_effect=chain([F.pad(first, (0, 0, 0, 0, 1, 0))], repeat(mock.DEFAULT))
            )
        with mock.patch.object(module, "randn_tensor", noise):
            result = call_with_what_it_takes(pipeline, offered)
        return result.frames, result.audio

    def _shifting_by_size(self, settings: Settings) -> contextlib.AbstractContextManager:
        """As later releases do. That one shifts every video's schedule as it would the longest's."""
        module, pipeline = sys.modules[type(self.pipeline).__module__], self.pipeline
        frames = (settings["num_frames"] - 1) // pipeline.vae_temporal_compression_ratio + 1
        tokens = frames * settings["height"] * settings["width"] // pipeline.vae_spatial_compression_ratio**2
        usual = module.calculate_shift
        return mock.patch.object(module, "calculate_shift", lambda _, *rest: usual(tokens, *rest))


class MiniMaxH3Reference(Reference):
    """Our latent holds the sound scaled by the video's sigma over its own."""

    workflow = "fl2va"

    def load(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        pipeline = diffusers.ModularPipeline.from_pretrained(str(checkpoint.folder))
        pipeline.load_components(
            workflow=self.workflow, pretrained_model_name_or_path=str(checkpoint.folder), dtype=dtype
        )
        # The published model is not meant for less than 5 seconds, which a test need not pay for.
        pipeline.__class__ = type("AnyLength", (type(pipeline),), {"min_duration": 0})
        return pipeline

    @property
    def timesteps(self) -> Tensor:
        return self.pipeline.scheduler.sigmas[:-1].cpu() * 1000

    def to_streams(self, latent: Tensor, sigma: float, settings: Settings) -> list[Tensor]:
        audio_values = 2 * round(settings["num_frames"] / 24 * 40) * self.pipeline.audio_latent_channels
        video, audio = latent[:-audio_values], latent[-audio_values:] / self._scale(sigma)
        return [
            video.view(-1, 4 * self.pipeline.vae_latent_channels),
            audio.view(-1, self.pipeline.audio_latent_channels),
        ]

    def from_streams(self, streams: Sequence[Tensor], sigma: float, settings: Settings) -> Tensor:
        return torch.cat([streams[0].flatten(), streams[1].flatten() * self._scale(sigma)])

    def starting_from(self, streams: Sequence[Tensor], settings: Settings) -> dict[str, Any]:
        rows, columns = settings["height"] // 32, settings["width"] // 32
        patches = streams[0].view(-1, rows, columns, self.pipeline.vae_latent_channels, 2, 2)
        video = patches.permute(3, 0, 1, 4, 2, 5).reshape(1, patches.shape[3], -1, 2 * rows, 2 * columns)
        return {"latents": video, "audio_latents": streams[1].unflatten(0, (2, -1)).transpose(1, 2)}

    def call(self, offered: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        names = "prompt", "height", "width", "num_frames", "num_inference_steps", "latents", "audio_latents"
        inputs = {name: offered[name] for name in (*names, "output_type") if name in offered}
        images = offered["image"] if isinstance(offered["image"], list) else [offered["image"]]
        inputs |= self.conditions(images, offered)
        # It makes one sample at a time.
        results = [
            self.pipeline(**inputs, generator=torch.Generator().manual_seed(seed), output=["videos", "audio"])
            for seed in range(offered["num_videos_per_prompt"])
        ]
        return torch.cat([each["videos"] for each in results]), torch.cat([each["audio"] for each in results])

    def conditions(self, images: Sequence[Any], settings: Settings) -> dict[str, Any]:
        return {"last_image" if at else "image": x for at, x in zip(settings["frame_indices"], images, strict=False)}

    def _scale(self, sigma: float) -> float:
        video, audio = self.pipeline.scheduler.shift, self.pipeline.audio_scheduler.shift
        even = sigma / (video - (video - 1) * sigma)
        return video * (1 + (audio - 1) * even) / (audio * (1 + (video - 1) * even))


class MiniMaxH3FromReferencesReference(MiniMaxH3Reference):
    workflow = "ref2va"
    recordings: Sequence[Any] = ()
    """diffusers' references to videos and sounds, which follow the images."""

    def conditions(self, images: Sequence[Any], settings: Settings) -> dict[str, Any]:
        from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference

        self.pipeline.register_to_config(
            reference_image_short_edge=settings["reference_image_short_edge"],
            canvas_short_edge=settings["reference_video_short_edge"],
        )
        return {"references": [*(MiniMaxH3ImageReference(x) for x in images if x is not None), *self.recordings]}
