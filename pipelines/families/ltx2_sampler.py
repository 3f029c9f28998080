"""LTX-2 as its makers sample it: from an image too, and with guidance of four kinds for the video and the sound."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.functional import to_tensor

from omni_rollout.base import upstream
from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.families.ltx2 import Ltx2, Ltx2Settings
from omni_rollout.pipelines.family import Batch, Conditioning, Prompt
from omni_rollout.pipelines.guidance import CONDITIONAL, NEGATIVE, Guidance, GuidanceBranch
from omni_rollout.pipelines.shared.keyframes import FIRST, check_indices, usual_indices
from omni_rollout.sampling.settings import GuidanceScale, Natural

CONDITION = "condition_image_latents"
WITHOUT_ATTENTION, ISOLATED = GuidanceBranch(change="without self-attention"), GuidanceBranch(change="isolated")
Share = Annotated[float, Field(ge=0, le=1)]
KINDS = ("guidance_scale", "stg_scale", "modality_scale", "guidance_rescale")


class Ltx2SamplerSettings(Ltx2Settings):
    """The names are diffusers'. A key for the sound that is None follows the video's."""

    stg_scale: GuidanceScale = 0.0
    """Spatio-temporal guidance, by a pass without self-attention in some blocks. It needs LTX-2.3."""
    modality_scale: GuidanceScale = 1.0
    """Cross-modal guidance, by a pass in which video and sound do not see each other. It is on above 1."""
    guidance_rescale: Share = 0.0
    """The share of the guided prediction that gets the conditional one's deviation back."""
    audio_guidance_scale: GuidanceScale | None = None
    """The sound's CFG scale. Each of these four follows the video's unless it is set."""
    audio_stg_scale: GuidanceScale | None = None
    """The sound's `stg_scale`."""
    audio_modality_scale: GuidanceScale | None = None
    """The sound's `modality_scale`."""
    audio_guidance_rescale: Share | None = None
    """The sound's `guidance_rescale`."""
    spatio_temporal_guidance_blocks: tuple[Natural, ...] = (28,)
    """The blocks that `stg_scale` weakens."""
    frame_indices: tuple[int, ...] = ()
    """[0], with an image."""
    image_crf: Annotated[int, Field(ge=0, le=51)] = 33
    """The H.264 compression that the image goes through first, as in training: 18 for LTX-2.5. 0 is none."""

    def scales(self, kind: str) -> tuple[float, float]:
        """The video's, and the sound's."""
        video, audio = getattr(self, kind), getattr(self, f"audio_{kind}")
        return video, video if audio is None else audio


class Ltx2Sampler(Ltx2):
    """A frame that is given is no part of the latent, so it takes no noise and no share of the log-prob."""

    settings_class = Ltx2SamplerSettings
    image_counts = range(2)

    def defaults_for(self, images: Sequence[Image.Image]) -> Mapping[str, Any]:
        return {**self.defaults, "frame_indices": usual_indices(images), "image_crf": self._trained_crf}

    @cached_property
    def _trained_crf(self) -> int:
        """LTX-2.5 is known by its encoder, as in diffusers."""
        return 18 if self.checkpoint.config("text_encoder").get("model_type") in ("gemma4", "gemma4_unified") else 33

    def check_settings(self, settings: Any) -> Any:
        if max(settings.scales("stg_scale")):
            blocks, count = settings.spatio_temporal_guidance_blocks, self.config["num_layers"]
            if not self.config.get("perturbed_attn"):
                raise InputError("needs a transformer with perturbed_attn, as LTX-2.3 has", "stg_scale")
            if not blocks or max(blocks) >= count:
                raise InputError(f"must name some of the {count} blocks", "spatio_temporal_guidance_blocks")
        return super().check_settings(settings)

    def check_prompt(self, prompt: Prompt, settings: Any, prefix: str = "") -> Prompt:
        prompt = super().check_prompt(prompt, settings, prefix)
        check_indices(settings.frame_indices, prompt.images, [FIRST])
        if prompt.images:
            upstream.require("LTX-2 from an image", "image_data")
            if settings.num_frames == 1:
                raise InputError("must be 9 or more with an image, which is the first frame", "num_frames")
        return prompt

    def latent_shape(self, settings: Any) -> tuple[int, ...]:
        return self.tokens(settings) - self._given(settings), self.config["in_channels"]

    def encoder_settings(self, settings: Any) -> Hashable:
        return settings.max_sequence_length, settings.frame_indices and (
            settings.height,
            settings.width,
            settings.image_crf,
        )

    def encode(self, prompt: Prompt, settings: Any) -> Conditioning:
        text = super().encode(prompt, settings)
        if not prompt.images:
            return text
        return text | {CONDITION: self.shared_condition(prompt, settings, lambda: self._first_frame(prompt, settings))}

    def extra_fields(self, prompt: Prompt, settings: Any) -> dict[str, Any]:
        fields = super().extra_fields(prompt, settings)
        return fields | {"video_seq_len": fields["video_seq_len"] - self._given(settings)}

    def speed_up(self, transformer: Any) -> None:
        # diffusers' pipeline tells this layer a row's sigma, where vllm-omni would tell it each token's.
        def by_row(_: Any, args: tuple[Tensor], kwargs: dict[str, Any]) -> Any:
            return (args[0].view(kwargs["batch_size"], -1)[:, -1],), kwargs

        transformer.av_cross_attn_video_scale_shift.register_forward_pre_hook(by_row, with_kwargs=True)

    def predict(self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: Any) -> Tensor:
        """With an image, the given frame's velocities come first, for `mix` to measure and then drop."""
        changes = self._weakening(batch.change, latents, settings)
        if not (given := self._given(settings)):
            return self.velocities(transformer, latents, timesteps, batch, settings, **changes)
        each = F.pad(timesteps[:, None].expand(-1, self.video_tokens(settings) - given), (given, 0))
        changes |= {"timestep": each, "audio_timestep": timesteps} | (
            {} if self.in_engine else {"use_cross_timestep": True}
        )
        joined = torch.cat([batch[CONDITION].to(latents.dtype), latents], dim=1)
        velocities = self.velocities(transformer, joined, timesteps, batch, settings, **changes)
        # As from a latent of zeros, so that `mix` finds the same clean frame without being given the image.
        return velocities - F.pad(batch[CONDITION], (0, 0, 0, latents.shape[1])) / timesteps.view(-1, 1, 1) * 1000

    def guidance_scale(self, settings: Any) -> float:
        return max(settings.scales("guidance_scale"))

    def guidance(self, settings: Any, timestep: float, has_negative: bool) -> Guidance:
        branches = [CONDITIONAL]
        if has_negative:
            branches.append(NEGATIVE)
        if max(settings.scales("stg_scale")) > 0:
            branches.append(WITHOUT_ATTENTION)
        if max(settings.scales("modality_scale")) > 1:
            branches.append(ISOLATED)
        rescales = max(settings.scales("guidance_rescale")) > 0
        return Guidance(tuple(branches), settings.guidance_scale, timestep if rescales else None)

    def mix(self, velocities: Sequence[Tensor], latents: Sequence[Tensor], guidance: Guidance, settings: Any) -> Tensor:
        given, video_tokens = self._given(settings), self.video_tokens(settings)
        if (
            guidance.branches == (CONDITIONAL, NEGATIVE)
            and guidance.timestep is None
            and settings.audio_guidance_scale is None
        ):
            return super().mix(velocities, latents, guidance, settings)[:, given:]
        streams = []
        for stream, own in enumerate((slice(video_tokens), slice(video_tokens, None))):
            cfg, stg, modality, rescale = (settings.scales(kind)[stream] for kind in KINDS)
            weights, mixed = {NEGATIVE: cfg - 1, WITHOUT_ATTENTION: stg, ISOLATED: modality - 1}, velocities[0][:, own]
            for branch, weaker in zip(guidance.branches[1:], velocities[1:], strict=True):
                mixed = mixed + weights[branch] * (velocities[0][:, own] - weaker[:, own])
            if rescale and guidance.timestep is not None:
                noisy = F.pad(torch.stack([*latents]), (0, 0, given, 0))[:, own]
                mixed = _rescaled(mixed, velocities[0][:, own], noisy, guidance.timestep / 1000, rescale)
            streams.append(mixed)
        return torch.cat(streams, dim=1)[:, given:]

    def clean_latent(self, latent: Tensor, conditioning: Conditioning, settings: Any) -> Tensor:
        return torch.cat([conditioning[CONDITION], latent]) if self._given(settings) else latent

    def _given(self, settings: Any) -> int:
        rows, columns = self.grid(settings)
        return len(settings.frame_indices) * rows * columns

    def _weakening(self, change: str | None, latents: Tensor, settings: Any) -> dict[str, Any]:
        if change is None:
            return {}
        blocks, is_isolated = list(settings.spatio_temporal_guidance_blocks), change == ISOLATED.change
        off = latents.new_zeros(len(latents), 1, 1)
        if not self.in_engine:
            return (
                {"isolate_modalities": True}
                if is_isolated
                else {"spatio_temporal_guidance_blocks": blocks, "perturbation_mask": off}
            )
        layers = ("a2v_cross", "v2a_cross") if is_isolated else ("video_self", "audio_self")
        masks: dict[str, Any] = {f"{layer}_attention_mask": off for layer in layers}
        masks |= {} if is_isolated else {f"{layer}_attention_blocks": blocks for layer in layers}
        return {"attention_kwargs": {"ltx_perturbation_kwargs": masks}}

    def _first_frame(self, prompt: Prompt, settings: Any) -> Tensor:
        from diffusers.pipelines.ltx2.utils import apply_image_conditioning_crf

        image, vae = prompt.images[0], self.parts["vae"]
        if settings.image_crf:
            # The model was trained on frames of compressed video, and keeps a clean image still.
            image = Image.fromarray(apply_image_conditioning_crf(np.array(image), settings.image_crf))
        pixels = to_tensor(image.resize((settings.width, settings.height), Image.Resampling.BILINEAR)) * 2 - 1
        latent = vae.encode(pixels.to(self.device, self.dtype)[None, :, None]).latent_dist.mode()
        return (latent[0].flatten(1).T.float() - vae.latents_mean) / vae.latents_std


def _rescaled(mixed: Tensor, conditional: Tensor, noisy: Tensor, sigma: float, share: float) -> Tensor:
    """Guidance widens the predicted data. This gives a share of it the conditional branch's deviation back."""
    data, usual = noisy - sigma * mixed, noisy - sigma * conditional
    factor = share * usual.std((1, 2), keepdim=True) / data.std((1, 2), keepdim=True) + 1 - share
    return mixed + data * (1 - factor) / sigma
