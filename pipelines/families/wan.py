"""Wan 2.1 and 2.2, from text to video."""

import html
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import ftfy
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional as F

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.config_checks import EULER, require_scheduler, require_values
from omni_rollout.pipelines.family import MAIN, Batch, Conditioning, Family, Prompt, TextInput, with_mask
from omni_rollout.pipelines.guidance import Guidance
from omni_rollout.pipelines.sequence_split import Cut, SequenceSplit
from omni_rollout.pipelines.shared.schedules import flow_schedule
from omni_rollout.pipelines.shared.token_rows import id_rows
from omni_rollout.pipelines.speedups.causal_video import decode_in_order, skip_zero_padding
from omni_rollout.pipelines.speedups.repeated_rows import RepeatedRows
from omni_rollout.pipelines.speedups.upsampling import fuse_upsampling
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import GuidanceScale, SamplingSettings, Shift

TRAINERS_SHIFT = 5.0
"""verl-omni's trainer replays with this unless its config has `shift`, whatever the checkpoint says."""
PLAIN_FLOW = {
    **dict.fromkeys(("use_dynamic_shifting", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"), False),
    "prediction_type": "flow_prediction",
    "use_flow_sigmas": True,
}
IMAGE_EMBEDS = "image_embeds"
TEXT_BESIDE_IMAGE = 512
"""Wan 2.1 takes all but the last so many rows of its context for the image's."""


class WanSettings(SamplingSettings):
    whole_timesteps: bool = False
    guidance_scale_2: GuidanceScale | None = None
    shift: Shift | None = None
    """verl-omni's name for `flow_shift`, which its Wan trainer does read."""


class Wan(Family):
    engine_transformer = "vllm_omni.diffusion.models.wan2_2.wan2_2_transformer.WanTransformer3DModel"
    settings_class = WanSettings
    defaults: ClassVar = {
        "height": 480,
        "width": 832,
        "num_frames": 81,
        "num_inference_steps": 40,
        "guidance_scale": 5.0,
        "noise_level": 1.2,
        "sde_type": "dance_sde",
        "share_start": True,
    }
    transformer_parts = ("transformer", "transformer_2")
    media = ("video",)
    has_flow_shift = has_empty_negative = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        vae = checkpoint.config("vae")
        self.frame_stride = vae.get("scale_factor_temporal") or 4
        self.pixel_stride = vae.get("scale_factor_spatial") or 8
        self.size_multiple = self.pixel_stride * self.config["patch_size"][1]
        require_scheduler(checkpoint, ("UniPCMultistepScheduler", EULER))
        require_values(self.scheduler_config, "scheduler", PLAIN_FLOW)
        for part in filter(checkpoint.has, self.transformer_parts):
            require_values(checkpoint.config(part), part, {"patch_size": (1, 2, 2), "qk_norm": "rms_norm_across_heads"})
        self.padding = RepeatedRows()
        self.positions = self.config.get("rope_max_seq_len") or 1024
        self.longest_side = min(self.longest_side, self.positions * self.size_multiple)
        if (head_width := self.config["attention_head_dim"]) // 3 % 2:
            message = f"vllm-omni and diffusers split the rotary embedding of a head of width {head_width} differently"
            raise InputError(f"{message}, so its rollouts would not replay", "model")

    @cached_property
    def tokenizer(self) -> Any:
        return self.checkpoint.load("tokenizer")

    def load_frozen(self, part: str) -> nn.Module:
        module = super().load_frozen(part)
        if part != "vae":
            return module
        fuse_upsampling(module)
        skip_zero_padding(module)
        # The VAE's convolutions run faster with channels last.
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d | nn.Conv3d):
                layout = torch.channels_last if isinstance(layer, nn.Conv2d) else torch.channels_last_3d
                layer.weight.data = layer.weight.data.contiguous(memory_format=layout)
        return module

    def dtype_of(self, part: str) -> torch.dtype:
        return torch.float32 if part in ("vae", "image_encoder") else self.dtype

    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        # As in training. diffusers leaves ftfy out where it is not installed.
        mended = html.unescape(html.unescape(ftfy.fix_text(text)))
        return {MAIN: self.tokenizer(" ".join(mended.split()), verbose=False).input_ids}

    def text_inputs(self, settings: SamplingSettings) -> dict[str, TextInput]:
        most = TEXT_BESIDE_IMAGE if self.config.get("image_dim") else settings.max_sequence_length
        return {MAIN: TextInput("text_encoder", min(settings.max_sequence_length, most))}

    @classmethod
    def padded_length(cls, settings: SamplingSettings) -> int:
        return settings.max_sequence_length

    def read_settings(self, given: Mapping[str, Any], images: Sequence[Image] = ()) -> SamplingSettings:
        settings: Any = super().read_settings(given, images)
        if settings.flow_shift or settings.whole_timesteps:
            return settings
        key = "shift" if self.checkpoint.index["scheduler"][1] == EULER else "flow_shift"
        return settings.model_copy(update={"flow_shift": settings.shift or self.scheduler_config.get(key, 1.0)})

    def check_settings(self, settings: Any) -> SamplingSettings:
        has_second = self.checkpoint.has("transformer_2") and self.checkpoint.index.get("boundary_ratio") is not None
        if settings.guidance_scale_2 is not None and not has_second:
            raise InputError("is for Wan 2.2's second transformer, which this checkpoint lacks", "guidance_scale_2")
        return super().check_settings(settings)

    def check_frames(self, settings: SamplingSettings) -> SamplingSettings:
        # The VAE codes the first frame alone, and the others in fours.
        frames = settings.num_frames // self.frame_stride * self.frame_stride + 1
        if frames > (most := (self.positions - 1) * self.frame_stride + 1):
            raise InputError(f"{settings.num_frames} is over the model's limit of {most}", "num_frames")
        return settings.model_copy(update={"num_frames": frames})

    def latent_shape(self, settings: SamplingSettings) -> tuple[int, ...]:
        sides = settings.height // self.pixel_stride, settings.width // self.pixel_stride
        return self.config["out_channels"], settings.num_frames // self.frame_stride + 1, *sides

    def tokens(self, settings: SamplingSettings) -> int:
        return self.latent_shape(settings)[1] * super().tokens(settings)

    def sequence_length(self, conditioning: Conditioning, settings: SamplingSettings) -> int:
        # The text is attended to, and does not pass through the blocks.
        return self.tokens(settings)

    def schedule(self, settings: Any) -> Schedule:
        # Shifted in float32, as trainers do it: they look timesteps up by equality.
        steps, shift = settings.num_inference_steps, settings.flow_shift or settings.shift or TRAINERS_SHIFT
        sigmas = np.array(settings.sigmas or np.linspace(1.0, 0.0, steps + 1)[:steps], dtype=np.float32)
        # verl-omni's trainer lets an Euler scheduler's own shift act as well.
        return flow_schedule(
            self, steps, shift * sigmas / (1 + (shift - 1) * sigmas), shift=1.0 if settings.flow_shift else None
        )

    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        return Wan.encode_batch(self, [prompt], settings)[0]

    def encode_batch(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> list[Conditioning]:
        ids = [prompt.ids[MAIN] for prompt in prompts]
        states = self.parts["text_encoder"](
            id_rows(self.device, ids), id_rows(self.device, [[1] * len(own) for own in ids])
        )[0]
        rows = (row[: len(own)] for row, own in zip(states, ids, strict=True))
        length = TEXT_BESIDE_IMAGE if self.config.get("image_dim") else settings.max_sequence_length
        return [with_mask(F.pad(row, (0, 0, 0, length - len(row)))) for row in rows]

    def speed_up(self, transformer: Any) -> None:
        self.padding.install(block.attn2 for block in transformer.blocks)

    def sequence_split(self) -> SequenceSplit:
        def for_each_token(given: Mapping[str, Any], cut: Cut) -> dict[str, Any]:
            times = cut(given["temb"], 1) if given["temb"].ndim == 4 else given["temb"]
            return {"temb": times, "rotary_emb": tuple(cut(table, 1) for table in given["rotary_emb"])}

        return SequenceSplit(("blocks",), "hidden_states", None, ("attn1",), for_each_token)

    def transformer_at(self, timestep: float) -> str:
        boundary = self.checkpoint.index.get("boundary_ratio")
        late = boundary is not None and timestep < boundary * 1000 and self.checkpoint.has("transformer_2")
        return "transformer_2" if late else "transformer"

    def guidance_scale(self, settings: Any) -> float:
        return max(settings.guidance_scale, settings.guidance_scale_2 or 0)

    def unread_guidance(self, settings: SamplingSettings) -> tuple[str, ...]:
        """verl-omni's trainer has that key for the same scale, and the launch compares the two."""
        return () if settings.whole_timesteps else ("true_cfg_scale",)

    def guidance(self, settings: Any, timestep: float, has_negative: bool) -> Guidance:
        if settings.guidance_scale_2 is not None and self.transformer_at(timestep) == "transformer_2":
            return Guidance.cfg(settings.guidance_scale_2, has_negative)
        return Guidance.cfg(settings.guidance_scale, has_negative and settings.guidance_scale > 1)

    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        timesteps = timesteps.long() if settings.whole_timesteps else timesteps
        text = batch["prompt_embeds"]
        if IMAGE_EMBEDS in batch.tensors:
            # A first and a last frame come as two rows.
            image = batch[IMAGE_EMBEDS].flatten(0, 1)
            return transformer(latents, timesteps, text, encoder_hidden_states_image=image)[0]
        if self.in_engine:
            text = self.padding.shorten(text, max((len(x.ids[MAIN]) for x in batch.prompts), default=text.shape[1]))
        return transformer(hidden_states=latents, timestep=timesteps, encoder_hidden_states=text)[0]

    @cached_property
    def latent_statistics(self) -> Tensor:
        config = self.parts["vae"].config
        return torch.tensor([config.latents_mean, config.latents_std], device=self.device).view(2, -1, 1, 1, 1)

    def decode(self, latents: Tensor, settings: SamplingSettings) -> Iterator[Tensor]:
        mean, std = self.latent_statistics
        for frames in decode_in_order(self.parts["vae"], latents * std + mean):
            yield frames.transpose(1, 2)
