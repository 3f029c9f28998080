"""LTX-2 and 2.3, from text to video with sound. A latent is the video's tokens, and then the sound's."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from pydantic import model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.config_checks import require_scheduler, require_values
from omni_rollout.pipelines.family import MAIN, Batch, Conditioning, Family, Prompt, TextInput, with_mask
from omni_rollout.pipelines.sequence_split import Cut, SequenceSplit
from omni_rollout.pipelines.shared.schedules import even_schedule
from omni_rollout.pipelines.shared.step_window import window_of_the_step
from omni_rollout.pipelines.shared.token_rows import id_tensor
from omni_rollout.pipelines.shared.windows import decode_in_windows
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings, Whole

WINDOW, CONTEXT = 16, (8, 8)
"""In latent frames. A video of up to their sum, 249 frames, is decoded whole."""


class Ltx2Settings(SamplingSettings):
    sde_contiguous: bool = True
    sde_window_seed: Whole = 42

    @model_validator(mode="before")
    @classmethod
    def _any_step_may_be_noisy(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"sde_window_range": (0, values.get("num_inference_steps", 2)), **values}

    @property
    def returns_pairs(self) -> bool:
        return True

    def own_window(self, steps: range, size: int) -> Sequence[int]:
        return window_of_the_step(self, steps, size)


class Ltx2(Family):
    engine_transformer = "vllm_omni.diffusion.models.ltx2.ltx2_transformer.LTX2VideoTransformer3DModel"
    settings_class = Ltx2Settings
    defaults: ClassVar = {
        "height": 512,
        "width": 768,
        "num_frames": 121,
        "num_inference_steps": 40,
        "guidance_scale": 4.0,
        "max_sequence_length": 1024,
        "sde_type": "cps",
        "noise_level": 0.8,
    }
    frozen_parts = ("text_encoder", "connectors", "vae", "audio_vae", "vocoder")
    media = ("video", "audio")
    has_flow_shift = has_empty_negative = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.frame_stride, self.size_multiple, _ = self.config["vae_scale_factors"]
        self.registers = checkpoint.config("connectors")["video_connector_num_learnable_registers"]
        self.sample_rate = checkpoint.config("vocoder")["output_sampling_rate"]
        require_scheduler(checkpoint)
        patches = dict.fromkeys(("patch_size", "patch_size_t", "audio_patch_size", "audio_patch_size_t"), 1)
        require_values(self.config, "transformer", patches)
        # The pipeline takes these from the VAEs, and the transformer's positions from its own config.
        ratios = {"temporal_compression_ratio": self.frame_stride, "spatial_compression_ratio": self.size_multiple}
        require_values({key: x for key, x in checkpoint.config("vae").items() if x is not None}, "vae", ratios)
        rates = {"sample_rate": self.config["audio_sampling_rate"], "mel_hop_length": self.config["audio_hop_length"]}
        require_values(checkpoint.config("audio_vae"), "audio_vae", rates)

    def read_settings(self, given: Mapping[str, Any], images: Sequence[Image] = ()) -> SamplingSettings:
        if self.checkpoint.has("duration_head") and given.get("num_frames") is None:
            message = "is needed, since the checkpoint's duration_head, which would predict it, is not run"
            raise InputError(message, "num_frames")
        return super().read_settings(given, images)

    def unread_guidance(self, settings: SamplingSettings) -> tuple[str, ...]:
        return ("true_cfg_scale",)

    @cached_property
    def tokenizer(self) -> Any:
        return self.checkpoint.load("tokenizer")

    def load_frozen(self, part: str) -> nn.Module:
        module: Any = super().load_frozen(part)
        return module.model.language_model if part == "text_encoder" else module

    def dtype_of(self, part: str) -> torch.dtype:
        # In bfloat16, errors build up along the two generators of 2.3's vocoder.
        has_two = part == "vocoder" and self.checkpoint.index[part][1].endswith("WithBWE")
        return torch.float32 if has_two else self.dtype

    def is_encoder(self, part: str) -> bool:
        return part in ("text_encoder", "connectors")

    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        return {MAIN: self.tokenizer(text.strip(), verbose=False).input_ids}

    def text_inputs(self, settings: SamplingSettings) -> dict[str, TextInput]:
        return {MAIN: TextInput("text_encoder", settings.max_sequence_length)}

    @classmethod
    def padded_length(cls, settings: SamplingSettings) -> int:
        return settings.max_sequence_length

    def check_settings(self, settings: SamplingSettings) -> SamplingSettings:
        if settings.max_sequence_length % self.registers:
            raise InputError(f"must be a multiple of the connectors' {self.registers} registers", "max_sequence_length")
        return super().check_settings(settings)

    def check_frames(self, settings: SamplingSettings) -> SamplingSettings:
        settings = settings.model_copy(update={"num_frames": self._frames(self.grid_in_time(settings)[0])})
        if self._audio_tokens(settings) < 1:
            raise InputError(f"leaves no time for sound in {settings.num_frames} frame(s)", "frame_rate")
        return settings

    def grid_in_time(self, settings: SamplingSettings) -> tuple[int, int, int]:
        return (settings.num_frames - 1) // self.frame_stride + 1, *self.grid(settings)

    def tokens(self, settings: SamplingSettings) -> int:
        return self.video_tokens(settings) + self._audio_tokens(settings)

    def sequence_length(self, conditioning: Conditioning, settings: SamplingSettings) -> int:
        # The text is attended to, and does not pass through the blocks.
        return self.tokens(settings)

    def latent_shape(self, settings: SamplingSettings) -> tuple[int, ...]:
        return self.tokens(settings), self.config["in_channels"]

    def schedule(self, settings: SamplingSettings) -> Schedule:
        return even_schedule(self, settings, self.video_tokens(settings))

    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        # The connectors mask the padding, and Gemma's positions are relative, so Gemma need not read any.
        ids = id_tensor(self.device, prompt.ids[MAIN])
        states = self.parts["text_encoder"](ids, use_cache=False, output_hidden_states=True).hidden_states
        padding = settings.max_sequence_length - ids.shape[1]
        padded = F.pad(torch.stack(states, dim=-1).flatten(2), (0, 0, padding, 0))
        video, audio, _ = self.parts["connectors"](padded, F.pad(torch.ones_like(ids), (padding, 0)))
        return with_mask(video[0], audio_prompt_embeds=audio[0])

    def extra_fields(self, prompt: Prompt, settings: SamplingSettings) -> dict[str, Any]:
        return {"video_seq_len": torch.tensor(self.video_tokens(settings)), "audio_sample_rate": self.sample_rate}

    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        return self.velocities(transformer, latents, timesteps, batch, settings)

    def velocities(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: Any, **changes: Any
    ) -> Tensor:
        """`changes` are more arguments of the transformer."""
        video, audio = latents.tensor_split([self.video_tokens(settings)], dim=1)
        mask = batch["prompt_embeds_mask"] if batch.padded else None
        named = {
            "timestep": timesteps,
            "sigma": timesteps,
            "fps": settings.frame_rate,
            "return_dict": False,
            "encoder_attention_mask": mask,
            "audio_encoder_attention_mask": mask,
            **dict(zip(("num_frames", "height", "width"), self.grid_in_time(settings), strict=True)),
            "audio_num_frames": audio.shape[1],
        }
        texts = batch["prompt_embeds"], batch["audio_prompt_embeds"]
        velocities = transformer(video.contiguous(), audio.contiguous(), *texts, **named | changes)
        # verl-omni's trainer mixes this model's guidance in float32.
        return torch.cat(velocities, dim=1).float()

    def sequence_split(self) -> SequenceSplit:
        def for_each_token(given: Mapping[str, Any], cut: Cut) -> dict[str, Any]:
            tables = {
                name: tuple(cut(x, -2) for x in given[name]) for name in ("video_rotary_emb", "ca_video_rotary_emb")
            }
            return tables | ({"temb": cut(given["temb"], 1)} if given["temb"].shape[1] > 1 else {})

        # The sound is short, and every rank has all of it.
        listening = ("video_to_audio_attn",)
        return SequenceSplit(
            ("transformer_blocks",), "hidden_states", 0, ("attn1", *listening), for_each_token, listening
        )

    def decode(self, latents: Tensor, settings: SamplingSettings) -> Iterator[Tensor]:
        vae, video = self.parts["vae"], self._for_the_video_vae(latents, settings).to(self.dtype)
        clean = video.new_zeros(len(video)) if vae.config.timestep_conditioning else None
        return decode_in_windows(lambda window: vae.decode(window, clean)[0], video, self._frames, WINDOW, CONTEXT)

    def decode_extras(self, latents: Tensor, settings: SamplingSettings) -> dict[str, Tensor]:
        spectrogram = self.parts["audio_vae"].decode(self._for_the_audio_vae(latents, settings).to(self.dtype))[0]
        return {"audio": self.parts["vocoder"](spectrogram.to(self.dtype_of("vocoder"))).float()}

    def native_latents(self, clean: Tensor, settings: SamplingSettings) -> dict[str, Tensor]:
        return {
            "video_latent": self._for_the_video_vae(clean[None], settings)[0],
            "audio_latent": self._for_the_audio_vae(clean[None], settings)[0],
        }

    def _for_the_video_vae(self, latents: Tensor, settings: SamplingSettings) -> Tensor:
        vae, tokens = self.parts["vae"], latents[:, : self.video_tokens(settings)]
        scaled = tokens * vae.latents_std / vae.config.scaling_factor + vae.latents_mean
        return scaled.transpose(1, 2).unflatten(2, self.grid_in_time(settings))

    def _for_the_audio_vae(self, latents: Tensor, settings: SamplingSettings) -> Tensor:
        vae, tokens = self.parts["audio_vae"], latents[:, self.video_tokens(settings) :]
        scaled = tokens * vae.latents_std + vae.latents_mean
        return scaled.unflatten(2, (vae.config.latent_channels, -1)).transpose(1, 2)

    def _frames(self, latent_frames: int) -> int:
        return (latent_frames - 1) * self.frame_stride + 1

    def video_tokens(self, settings: SamplingSettings) -> int:
        return self.grid_in_time(settings)[0] * super().tokens(settings)

    def _audio_tokens(self, settings: SamplingSettings) -> int:
        rate = self.config["audio_sampling_rate"] / self.config["audio_hop_length"] / self.config["audio_scale_factor"]
        return round(settings.num_frames / settings.frame_rate * rate)
