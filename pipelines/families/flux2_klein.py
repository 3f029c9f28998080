"""FLUX.2 klein. Reference images follow the latent as more tokens."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image, Resampling
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.config_checks import require_values
from omni_rollout.pipelines.families.qwen_image_edit import EditSettings
from omni_rollout.pipelines.family import MAIN, Batch, Conditioning, Prompt, TextInput, with_mask
from omni_rollout.pipelines.shared.packing import pack, unpack
from omni_rollout.pipelines.shared.qwen3_text import Qwen3Text
from omni_rollout.pipelines.shared.schedules import even_schedule
from omni_rollout.pipelines.shared.token_rows import id_rows
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings

READ_LAYERS = (9, 18, 27)
CLOSING_TOKENS = 9
POSITIONS_BETWEEN_IMAGES = 10
SHORTEST_SIDE, MOST_ASPECT, USUAL_PIXELS = 64, 8, 1024 * 1024


class Flux2Klein(Qwen3Text):
    engine_transformer = "vllm_omni.diffusion.models.flux2_klein.flux2_klein_transformer.Flux2Transformer2DModel"
    settings_class = EditSettings
    image_counts = range(9)
    thinks = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        require_values(self.config, "transformer", {"patch_size": 1})
        require_values(checkpoint.config("vae"), "vae", {"patch_size": (2, 2)})

    def load_frozen(self, part: str) -> nn.Module:
        module: Any = super().load_frozen(part)
        if part == "text_encoder":
            del module.layers[max(READ_LAYERS) + 1 :]
        return module

    def defaults_for(self, images: Sequence[Image]) -> Mapping[str, Any]:
        usual = {"num_inference_steps": 4} if self.checkpoint.index.get("is_distilled") else {"guidance_scale": 4.0}
        sides = zip(("width", "height"), self._cropped(images[0], USUAL_PIXELS), strict=True) if images else ()
        return usual | {name: side for name, side in sides if side}

    def check_settings(self, settings: SamplingSettings) -> SamplingSettings:
        if self.checkpoint.index.get("is_distilled") and settings.guidance_scale > 1:
            raise InputError("must be at most 1 for a distilled checkpoint; klein-base takes more", "guidance_scale")
        return super().check_settings(settings)

    def check_prompt(self, prompt: Prompt, settings: SamplingSettings, prefix: str = "") -> Prompt:
        prompt = super().check_prompt(prompt, settings, prefix)
        for index, image in enumerate(prompt.images):
            is_empty = not all(self._cropped(image, settings.condition_pixels))
            if is_empty or not SHORTEST_SIDE <= min(image.size) >= max(image.size) / MOST_ASPECT:
                limits = f"{SHORTEST_SIDE} pixels a side, {MOST_ASPECT}:1 and condition_pixels"
                raise InputError(
                    f"{image.width}x{image.height} is outside the limits of {limits}", f"image_data[{index}]"
                )
        return prompt

    def text_inputs(self, settings: SamplingSettings) -> dict[str, TextInput]:
        longest = settings.max_sequence_length
        return {MAIN: TextInput("text_encoder", longest, ending=min(CLOSING_TOKENS, longest))}

    @classmethod
    def padded_length(cls, settings: SamplingSettings) -> int:
        return settings.max_sequence_length

    def latent_shape(self, settings: SamplingSettings) -> tuple[int, ...]:
        return self.tokens(settings), self.config["in_channels"]

    def schedule(self, settings: SamplingSettings) -> Schedule:
        return even_schedule(self, settings)

    def log_shift(self, config: Any, tokens: int, steps: int) -> float:
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        return compute_empirical_mu(tokens, steps)

    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        return Flux2Klein.encode_batch(self, [prompt], settings)[0]

    def encode_batch(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> list[Conditioning]:
        # The transformer attends to the padding's states, so they are computed as they were in training.
        ids, length = [prompt.ids[MAIN] for prompt in prompts], settings.max_sequence_length
        inputs = (
            id_rows(self.device, ids, length, self.tokenizer.pad_token_id),
            id_rows(self.device, [[1] * len(x) for x in ids], length),
        )
        states = self.parts["text_encoder"](*inputs, use_cache=False, output_hidden_states=True).hidden_states
        texts = (torch.cat([states[layer][row] for layer in READ_LAYERS], dim=-1) for row in range(len(ids)))
        return [with_mask(text, **self._references(x, settings)) for text, x in zip(texts, prompts, strict=True)]

    def extra_fields(self, prompt: Prompt, settings: SamplingSettings) -> dict[str, Any]:
        """The (frames, rows, columns) of each image in the transformer's sequence."""
        sizes = [self._cropped(image, settings.condition_pixels) for image in prompt.images]
        references = [(1, height // self.size_multiple, width // self.size_multiple) for width, height in sizes]
        return {"img_shapes": [(1, *self.grid(settings)), *references]}

    def model_settings(self, prompt: Prompt, settings: SamplingSettings) -> Hashable:
        return super().model_settings(prompt, settings), *self.extra_fields(prompt, settings)["img_shapes"]

    def sequence_length(self, conditioning: Conditioning, settings: SamplingSettings) -> int:
        return super().sequence_length(conditioning, settings) + len(conditioning.get("condition_image_latents", ()))

    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        grids = enumerate((batch.fields or self.extra_fields(batch.prompt, settings))["img_shapes"])
        positions = [self._positions(POSITIONS_BETWEEN_IMAGES * index, *grid[1:], 1) for index, grid in grids]
        return transformer(
            hidden_states=torch.cat([latents, batch["condition_image_latents"]], 1) if positions[1:] else latents,
            encoder_hidden_states=batch["prompt_embeds"],
            timestep=timesteps / 1000,
            img_ids=torch.cat(positions),
            txt_ids=self._positions(0, 1, 1, settings.max_sequence_length),
        )[0][:, : latents.shape[1]]

    def decode(self, latents: Tensor, settings: SamplingSettings) -> Tensor:
        mean, std = self._statistics()
        return self.parts["vae"].decode(unpack(latents * std + mean, *self.grid(settings)).to(self.dtype))[0]

    def _statistics(self) -> tuple[Tensor, Tensor]:
        norm = self.parts["vae"].bn
        return norm.running_mean.float(), (norm.running_var.float() + norm.eps).sqrt()

    def _positions(self, image: int, *counts: int) -> Tensor:
        """Each token's image, row, column and place in the text."""
        bounds = (image, image + 1), *((0, count) for count in counts)
        return torch.cartesian_prod(*(torch.arange(*pair, device=self.device) for pair in bounds))

    def _references(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        def latent(image: Image) -> Tensor:
            scaled = image.resize(_shrunk(image, settings.condition_pixels), Resampling.LANCZOS)
            width, height = self._cropped(image, settings.condition_pixels)
            left, top, (mean, std) = (scaled.width - width) // 2, (scaled.height - height) // 2, self._statistics()
            pixels = to_tensor(scaled.crop((left, top, left + width, top + height))) * 2 - 1
            encoded = self.parts["vae"].encode(pixels.to(self.device, self.dtype)[None]).latent_dist.mode()
            return ((pack(encoded)[0] - mean) / std).to(self.dtype)

        if not prompt.images:
            return {}
        latents = self.shared_condition(prompt, settings, lambda: torch.cat([*map(latent, prompt.images)]))
        return {"condition_image_latents": latents}

    def _cropped(self, image: Image, most_pixels: int) -> list[int]:
        return [side - side % self.size_multiple for side in _shrunk(image, most_pixels)]


def _shrunk(image: Image, most_pixels: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(most_pixels / (image.width * image.height)))
    return int(image.width * scale), int(image.height * scale)
