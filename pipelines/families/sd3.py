"""Stable Diffusion 3 and 3.5."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.config_checks import require_values
from omni_rollout.pipelines.family import Batch, Conditioning, Prompt, TextInput
from omni_rollout.pipelines.shared.clip_and_t5 import CLIP_LENGTH, ClipAndT5, with_pooled
from omni_rollout.pipelines.shared.schedules import flow_schedule
from omni_rollout.pipelines.speedups.repeated_rows import RepeatedRows
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings


class StableDiffusion3(ClipAndT5):
    whole_on_each_rank = r"\.norm1"
    engine_transformer = "vllm_omni.diffusion.models.sd3.sd3_transformer.SD3Transformer2DModel"
    defaults: ClassVar = {"num_inference_steps": 28, "max_sequence_length": 256}
    frozen_parts = ("text_encoder", "text_encoder_2", "text_encoder_3", "vae")
    has_flow_shift = has_empty_negative = True
    t5_suffix = "_3"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.longest_side = self.config["pos_embed_max_size"] * self.size_multiple
        self.zeros_for_t5 = RepeatedRows()
        require_values(self.config, "transformer", {"patch_size": 2})

    def defaults_for(self, images: Sequence[Image]) -> Mapping[str, Any]:
        side = self.config.get("sample_size", 128) * self.size_multiple // 2
        return {"height": side, "width": side, **self.defaults}

    def unread_guidance(self, settings: SamplingSettings) -> tuple[str, ...]:
        return ("true_cfg_scale",)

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
        sigmas = np.array(settings.sigmas) if settings.sigmas else None
        return flow_schedule(self, settings.num_inference_steps, sigmas, self.tokens(settings), settings.flow_shift)

    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        return StableDiffusion3.encode_batch(self, [prompt], settings)[0]

    def encode_batch(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> list[Conditioning]:
        clips = [self.clip_outputs(prompts, suffix) for suffix in ("", "_2")]
        states = torch.cat([clip.hidden_states[-2] for clip in clips], dim=-1)
        states = F.pad(states, (0, self.config["joint_attention_dim"] - states.shape[-1]))
        if self.t5 in self.parts:
            states = torch.cat([states, self.t5_states(prompts, settings)], dim=1)
        else:
            states = F.pad(states, (0, 0, 0, settings.max_sequence_length))
        return with_pooled(states, torch.cat([clip.text_embeds for clip in clips], dim=-1))

    def speed_up(self, transformer: Any) -> None:
        if not self.checkpoint.has(self.t5):
            self.zeros_for_t5.install(block.attn for block in transformer.transformer_blocks)

    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        text = batch["prompt_embeds"]
        if self.in_engine and self.t5 not in self.parts:
            text = self.zeros_for_t5.shorten(text, CLIP_LENGTH)
        return transformer(
            hidden_states=latents,
            timestep=timesteps,
            encoder_hidden_states=text,
            pooled_projections=batch["pooled_prompt_embeds"],
        )[0]
