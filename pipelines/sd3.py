"""Stable Diffusion 3 and 3.5."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.clip_and_t5 import CLIP_LENGTH, ClipAndT5
from omni_rollout.pipelines.family import Batch, Conditioning, Prompt, TextInput, with_mask
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings


class StableDiffusion3(ClipAndT5):
    engine_transformer = "vllm_omni.diffusion.models.sd3.sd3_transformer.SD3Transformer2DModel"
    defaults: ClassVar = {"num_inference_steps": 28, "max_sequence_length": 256}
    frozen_parts = ("text_encoder", "text_encoder_2", "text_encoder_3", "vae")
    t5_suffix = "_3"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.longest_side = self.config["pos_embed_max_size"] * self.size_multiple

    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        arguments = super().tokenize(text, images)
        # The second CLIP pads with "!", and so reads it differently. Other prompts keep their ids, and their keys.
        if (second := self.clip_ids(text, "_2")) != arguments["extra_prompt_ids"]["clip"]:
            arguments["extra_prompt_ids"]["clip_2"] = second
        return arguments

    def text_inputs(self, settings: SamplingSettings) -> dict[str, TextInput]:
        return super().text_inputs(settings) | {"clip_2": TextInput("text_encoder_2", CLIP_LENGTH, optional=True)}

    @classmethod
    def padded_length(cls, settings: SamplingSettings) -> int:
        return CLIP_LENGTH + settings.max_sequence_length

    def latent_shape(self, settings: SamplingSettings) -> tuple[int, ...]:
        scale = self.size_multiple // 2
        return self.config["in_channels"], settings.height // scale, settings.width // scale

    def schedule(self, settings: SamplingSettings) -> Schedule:
        return self.flow_schedule(settings.num_inference_steps, tokens=self.tokens(settings))

    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        clips = [self.read_clip(prompt, suffix) for suffix in ("", "_2")]
        states = torch.cat([clip.hidden_states[-2][0] for clip in clips], dim=-1)
        width = self.config["joint_attention_dim"]
        if self.t5 in self.parts:
            t5 = self.read_t5(prompt, settings)
        else:
            t5 = states.new_zeros(settings.max_sequence_length, width)
        return with_mask(
            torch.cat([F.pad(states, (0, width - states.shape[-1])), t5]),
            pooled_prompt_embeds=torch.cat([clip.text_embeds[0] for clip in clips]),
        )

    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        return transformer(
            hidden_states=latents,
            timestep=timesteps,
            encoder_hidden_states=batch["prompt_embeds"],
            pooled_projections=batch["pooled_prompt_embeds"],
        )[0]
