"""Qwen-Image-Edit and Edit-Plus: the input images are read by the encoder, and follow the latent as more tokens."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image, Resampling
from pydantic import Field
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from omni_rollout.pipelines.families.qwen_image import QwenImage
from omni_rollout.pipelines.family import MAIN, Batch, Conditioning, Prompt, with_mask
from omni_rollout.pipelines.shared.image_slots import ImageSlots
from omni_rollout.pipelines.shared.packing import pack
from omni_rollout.pipelines.shared.qwen_templates import EDIT_INSTRUCTION, IMAGE_SLOT, chat
from omni_rollout.pipelines.shared.token_rows import id_tensor
from omni_rollout.sampling.settings import SamplingSettings


class EditSettings(SamplingSettings):
    condition_pixels: int = Field(1024 * 1024, ge=32 * 32, le=2048 * 2048)


class QwenImageEdit(QwenImage):
    settings_class = EditSettings
    image_counts = range(1, 2)
    template_length = 64
    image_heading = ""
    encoder_pixels: int | None = None
    """The area at which the encoder sees an image, if not `condition_pixels`."""

    @cached_property
    def slots(self) -> ImageSlots:
        placeholder = self.tokenizer.convert_tokens_to_ids("<|image_pad|>")
        return ImageSlots(self.checkpoint.load("processor").image_processor, placeholder)

    def defaults_for(self, images: Sequence[Image]) -> Mapping[str, Any]:
        sides = dict(zip(("width", "height"), _fit(images[-1], 1024 * 1024), strict=True)) if images else {}
        return {**self.defaults, **sides}

    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        slots = "".join(self.image_heading.format(number + 1) + IMAGE_SLOT for number in range(len(images)))
        return {MAIN: self.tokenizer(chat(EDIT_INSTRUCTION, slots + text)).input_ids}

    def encoder_ids(self, prompt: Prompt, settings: SamplingSettings, field: str = MAIN) -> Sequence[int]:
        return self.slots.expanded(prompt.ids[MAIN], self._encoder_sizes(prompt, settings, field))

    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        ids, sizes = self.encoder_ids(prompt, settings), self._encoder_sizes(prompt, settings)
        vision = self.slots.vision_inputs(id_tensor(self.device, ids), prompt.images, sizes)
        return with_mask(self.read(ids, **vision), condition_image_latents=self._condition(prompt, settings))

    def grids(self, prompt: Prompt, settings: SamplingSettings) -> list[tuple[int, int, int]]:
        sizes = [_fit(image, settings.condition_pixels) for image in prompt.images]
        inputs = [(1, height // self.size_multiple, width // self.size_multiple) for width, height in sizes]
        return super().grids(prompt, settings) + inputs

    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        joined = torch.cat([latents, batch["condition_image_latents"]], dim=1)
        return super().predict(transformer, joined, timesteps, batch, settings)[:, : latents.shape[1]]

    def model_settings(self, prompt: Prompt, settings: SamplingSettings) -> Hashable:
        return tuple(self.grids(prompt, settings)), repr(settings.family_values)

    def extra_fields(self, prompt: Prompt, settings: SamplingSettings) -> dict[str, Any]:
        return {"img_shapes": self.grids(prompt, settings)}

    def sequence_length(self, conditioning: Conditioning, settings: SamplingSettings) -> int:
        return super().sequence_length(conditioning, settings) + len(conditioning["condition_image_latents"])

    def _condition(self, prompt: Prompt, settings: SamplingSettings) -> Tensor:
        return self.shared_condition(
            prompt, settings, lambda: torch.cat([self._latent(image, settings) for image in prompt.images])
        )

    def _latent(self, image: Image, settings: SamplingSettings) -> Tensor:
        pixels = to_tensor(image.resize(_fit(image, settings.condition_pixels), Resampling.LANCZOS)) * 2 - 1
        vae, (mean, std) = self.parts["vae"], self.latent_statistics
        moments = vae.quant_conv(vae.encoder(pixels.to(self.device, self.dtype)[None, :, None]))
        return pack((moments[:, : len(mean), 0] - mean) / std)[0].to(self.dtype)

    def _encoder_sizes(self, prompt: Prompt, settings: SamplingSettings, field: str = MAIN) -> list[tuple[int, int]]:
        area = self.encoder_pixels or settings.condition_pixels
        return self.slots.sizes(prompt.ids[MAIN], prompt.images, lambda image: _fit(image, area), field)


class QwenImageEditPlus(QwenImageEdit):
    image_counts = range(1, 9)
    image_heading = "Picture {}: "
    encoder_pixels = 384 * 384


def _fit(image: Image, area: int) -> tuple[int, int]:
    """A width and a height in the image's proportions that cover about `area`, as multiples of 32."""
    ratio = image.width / image.height
    width = math.sqrt(area * ratio)
    return max(32, round(width / 32) * 32), max(32, round(width / ratio / 32) * 32)
