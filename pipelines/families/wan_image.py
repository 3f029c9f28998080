"""Wan from an image: through more input channels, and in 2.1 through CLIP too, or in TI2V as the first frame."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.functional import to_tensor

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.families.wan import IMAGE_EMBEDS, Wan, WanSettings
from omni_rollout.pipelines.family import Batch, Conditioning, Prompt
from omni_rollout.pipelines.shared.keyframes import BOTH, FIRST, check_indices, usual_indices

CONDITION = "condition_image_latents"


class WanImageSettings(WanSettings):
    frame_indices: tuple[int, ...] = ()


class WanFromImage(Wan):
    """A frame that is given is no part of the latent, so it takes no noise and no share of the log-prob."""

    settings_class = WanImageSettings
    frozen_parts = ("text_encoder", "image_encoder", "vae")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.replaces_frame = bool(checkpoint.index.get("expand_timesteps"))
        if self.config.get("image_dim"):
            self.image_counts = range(2, 3) if self.config.get("pos_embed_seq_len") else range(1, 2)
        elif self.config["in_channels"] > self.config["out_channels"]:
            self.image_counts = range(1, 3)
        elif self.replaces_frame:
            self.image_counts = range(2)

    @cached_property
    def image_processor(self) -> Any:
        return self.checkpoint.load("image_processor")

    def is_encoder(self, part: str) -> bool:
        return part.endswith("_encoder")

    def defaults_for(self, images: Sequence[Image]) -> Mapping[str, Any]:
        return {**self.defaults, "frame_indices": usual_indices(images)}

    def check_prompt(self, prompt: Prompt, settings: Any, prefix: str = "") -> Prompt:
        prompt = super().check_prompt(prompt, settings, prefix)
        check_indices(settings.frame_indices, prompt.images, [FIRST] if self.replaces_frame else [FIRST, BOTH])
        if prompt.images and settings.num_frames == 1:
            raise InputError("must be 5 or more with an image, which is the first frame", "num_frames")
        if prompt.images and settings.whole_timesteps:
            message = "verl-omni's Wan trainer, which whole_timesteps stands for, reads no image"
            raise InputError(message, "image_data")
        return prompt

    def latent_shape(self, settings: Any) -> tuple[int, ...]:
        channels, frames, *sides = super().latent_shape(settings)
        return channels, frames - self._given_frames(settings), *sides

    def tokens(self, settings: Any) -> int:
        rows, columns = self.grid(settings)
        return super().latent_shape(settings)[1] * rows * columns

    def encoder_settings(self, settings: Any) -> Hashable:
        size = (settings.height, settings.width, settings.num_frames) if settings.frame_indices else None
        return super().encoder_settings(settings), size

    def encode(self, prompt: Prompt, settings: Any) -> Conditioning:
        return WanFromImage.encode_batch(self, [prompt], settings)[0]

    def encode_batch(self, prompts: Sequence[Prompt], settings: Any) -> list[Conditioning]:
        def condition(prompt: Prompt) -> Conditioning:
            latents = self.shared_condition(prompt, settings, lambda: self._encode_images(prompt, settings))
            return {CONDITION: latents} | ({IMAGE_EMBEDS: self._clip(prompt)} if self.config.get("image_dim") else {})

        texts = zip(super().encode_batch(prompts, settings), prompts, strict=True)
        return [text | condition(prompt) if prompt.images else text for text, prompt in texts]

    def predict(self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: Any) -> Tensor:
        if not settings.frame_indices:
            return super().predict(transformer, latents, timesteps, batch, settings)
        condition = batch[CONDITION].to(latents.dtype)
        if not self.replaces_frame:
            return super().predict(transformer, torch.cat([latents, condition], dim=1), timesteps, batch, settings)
        # Each token has a timestep of its own, and those of the given frame are clean.
        rows, columns = self.grid(settings)
        timesteps = F.pad(timesteps[:, None].expand(-1, latents.shape[2] * rows * columns), (rows * columns, 0))
        return super().predict(transformer, torch.cat([condition, latents], dim=2), timesteps, batch, settings)[
            :, :, 1:
        ]

    def clean_latent(self, latent: Tensor, conditioning: Conditioning, settings: Any) -> Tensor:
        return torch.cat([conditioning[CONDITION], latent], dim=1) if self._given_frames(settings) else latent

    def _clip(self, prompt: Prompt) -> Tensor:
        pixels = self.image_processor(images=list(prompt.images), return_tensors="pt").to(self.device)
        return self.parts["image_encoder"](**pixels, output_hidden_states=True).hidden_states[-2].to(self.dtype)

    def _given_frames(self, settings: Any) -> int:
        return len(settings.frame_indices) if self.replaces_frame else 0

    def _encode_images(self, prompt: Prompt, settings: Any) -> Tensor:
        frames, size = 1 if self.replaces_frame else settings.num_frames, (settings.width, settings.height)
        video = torch.zeros(1, 3, frames, *size[::-1], dtype=self.dtype_of("vae"), device=self.device)
        is_given = torch.zeros(frames, device=self.device)
        for index, image in zip(settings.frame_indices, prompt.images, strict=True):
            video[0, :, index], is_given[index] = to_tensor(image.resize(size, Resampling.LANCZOS)) * 2 - 1, 1
        mean, std = self.latent_statistics
        latent = (self.parts["vae"].encode(video).latent_dist.mode()[0] - mean) / std
        if self.replaces_frame:
            return latent
        # A latent frame stands for four of the video's, and has a channel of the mask for each.
        mask = F.pad(is_given, (self.frame_stride - 1, 0), value=1).view(-1, self.frame_stride).T
        return torch.cat([mask[:, :, None, None].expand(-1, -1, *latent.shape[2:]), latent]).to(self.dtype)
