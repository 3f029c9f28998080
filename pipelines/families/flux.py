"""FLUX.1."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from omni_rollout.pipelines.clip_and_t5 import ClipAndT5, with_pooled
from omni_rollout.pipelines.family import Batch, Conditioning, Prompt
from omni_rollout.pipelines.sequence_split import Cut, SequenceSplit
from omni_rollout.pipelines.shared.packing import unpack
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings


class Flux(ClipAndT5):
    """`guidance_scale` is the distilled guidance, an input of the model. `true_cfg_scale` uses a negative prompt."""

    whole_on_each_rank = r"\.norm1?(_context)?\.linear|\.proj_(mlp|out)"
    engine_transformer = "vllm_omni.diffusion.models.flux.flux_transformer.FluxTransformer2DModel"
    defaults: ClassVar = {"num_inference_steps": 28, "guidance_scale": 3.5}
    frozen_parts = ("text_encoder", "text_encoder_2", "vae")
    has_flow_shift = True
    t5_suffix = "_2"

    def latent_shape(self, settings: SamplingSettings) -> tuple[int, ...]:
        return self.tokens(settings), self.config["in_channels"]

    def schedule(self, settings: SamplingSettings) -> Schedule:
        return self.even_schedule(settings)

    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        return Flux.encode_batch(self, [prompt], settings)[0]

    def encode_batch(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> list[Conditioning]:
        return with_pooled(self.t5_states(prompts, settings), self.clip_outputs(prompts).pooler_output)

    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        return transformer(
            hidden_states=latents,
            timestep=timesteps / 1000,
            guidance=torch.full_like(timesteps, settings.guidance_scale) if self.config["guidance_embeds"] else None,
            encoder_hidden_states=batch["prompt_embeds"],
            pooled_projections=batch["pooled_prompt_embeds"],
            **self.extra_fields(batch.prompt, settings),
        )[0]

    def extra_fields(self, prompt: Prompt, settings: SamplingSettings) -> dict[str, Any]:
        """Each token's position: (0, row, column) in the image, and the origin for text."""
        axes = [torch.arange(count, dtype=torch.float32, device=self.device) for count in (1, *self.grid(settings))]
        positions = torch.cartesian_prod(*axes)
        return {"img_ids": positions, "txt_ids": positions.new_zeros(settings.max_sequence_length, 3)}

    def sequence_split(self) -> SequenceSplit:
        def for_each_token(given: Mapping[str, Any], cut: Cut) -> dict[str, Any]:
            return {"image_rotary_emb": tuple(cut(table, 0) for table in given["image_rotary_emb"])}

        blocks = "transformer_blocks", "single_transformer_blocks"
        return SequenceSplit(blocks, "hidden_states", 1, ("attn",), for_each_token)

    def guidance_scale(self, settings: SamplingSettings) -> float:
        return settings.true_cfg_scale

    def model_settings(self, prompt: Prompt, settings: SamplingSettings) -> Hashable:
        return super().model_settings(prompt, settings), settings.guidance_scale

    def decode(self, latents: Tensor, settings: SamplingSettings) -> Tensor:
        return super().decode(unpack(latents, *self.grid(settings)), settings)
