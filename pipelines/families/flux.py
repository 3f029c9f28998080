"""FLUX.1."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from PIL.Image import Image
from torch import Tensor

from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.config_checks import require_values
from omni_rollout.pipelines.family import Batch, Conditioning, Prompt
from omni_rollout.pipelines.sequence_split import Cut, SequenceSplit
from omni_rollout.pipelines.shared.clip_and_t5 import ClipAndT5, with_pooled
from omni_rollout.pipelines.shared.packing import unpack
from omni_rollout.pipelines.shared.schedules import even_schedule
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings, Shift

DANCE_GRPO = {"shift": 3.0, "timestep_fraction": 0.6, "guidance_scale": 1.0}
"""What verl-omni's trainer replays with, where its config does not say."""


class FluxSettings(SamplingSettings):
    shift: Shift | None = None
    """verl-omni's name for `flow_shift`, which its FLUX trainer does read."""
    timestep_sample_strategy: Literal["random_subset", "continuous"] = "random_subset"
    """`continuous` returns every step, whatever `timestep_fraction` is."""

    @property
    def returns_pairs(self) -> bool:
        return self.for_verl_omni or super().returns_pairs


class Flux(ClipAndT5):
    """`guidance_scale` is the distilled guidance, an input of the model. `true_cfg_scale` uses a negative prompt."""

    whole_on_each_rank = r"\.norm1?(_context)?\.linear|\.proj_(mlp|out)"
    engine_transformer = "vllm_omni.diffusion.models.flux.flux_transformer.FluxTransformer2DModel"
    settings_class = FluxSettings
    defaults: ClassVar = {"num_inference_steps": 28, "guidance_scale": 3.5}
    frozen_parts = ("text_encoder", "text_encoder_2", "vae")
    has_flow_shift = True
    t5_suffix = "_2"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        require_values(self.config, "transformer", {"patch_size": 1})

    def defaults_for(self, images: Sequence[Image]) -> Mapping[str, Any]:
        return self.defaults if self.config["guidance_embeds"] else {**self.defaults, "guidance_scale": 1.0}

    def unread_guidance(self, settings: SamplingSettings) -> tuple[str, ...]:
        return () if self.config["guidance_embeds"] else ("guidance_scale",)

    def read_settings(self, given: Mapping[str, Any], images: Sequence[Image] = ()) -> SamplingSettings:
        if given.get("for_verl_omni") and given.get("algorithm") == "dance_grpo":
            given = DANCE_GRPO | {key: value for key, value in given.items() if value is not None}
        if given.get("timestep_sample_strategy") == "continuous":
            given = {**given, "timestep_fraction": None}
        return super().read_settings(given, images)

    def latent_shape(self, settings: SamplingSettings) -> tuple[int, ...]:
        return self.tokens(settings), self.config["in_channels"]

    def schedule(self, settings: Any) -> Schedule:
        return even_schedule(self, settings.model_copy(update={"flow_shift": settings.flow_shift or settings.shift}))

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

    def verl_omni_fields(
        self, fields: Mapping[str, Any], steps: Sequence[int], settings: SamplingSettings
    ) -> dict[str, Any]:
        return {"text_ids": fields["txt_ids"], "image_ids": fields["img_ids"]}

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
