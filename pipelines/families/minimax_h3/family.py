"""MiniMax-H3, from text and keyframes to video with sound. A latent is flat: the video's rows, and then the sound's.

The sound has a schedule of its own, of a smaller shift. Scaled by the ratio of the two sigmas, its latent is exactly a
flow on the video's schedule, towards data scaled by the ratio of the two shifts. The loop steps it in that form,
unless `two_schedules` is set.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from omni_rollout.base.devices import to_device
from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.config_checks import require_scheduler, require_values
from omni_rollout.pipelines.families.minimax_h3 import conditions, for_verl_omni
from omni_rollout.pipelines.families.minimax_h3 import settings as sizes
from omni_rollout.pipelines.families.minimax_h3.sequence import keyframe_layout, run_transformer
from omni_rollout.pipelines.family import MAIN, Batch, Conditioning, Family, Prompt, TextInput, with_mask
from omni_rollout.pipelines.sequence_split import Cut, SequenceSplit
from omni_rollout.pipelines.shared.keyframes import BOTH, FIRST, LAST, check_indices, usual_indices
from omni_rollout.pipelines.shared.packing import unpack
from omni_rollout.pipelines.shared.schedules import shifted_sigmas
from omni_rollout.pipelines.shared.token_rows import id_tensor
from omni_rollout.pipelines.shared.windows import decode_in_windows
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import overlay

MOST_ASPECT = 4
SERVED_VAE = {
    "spatial_downsample_factors": (2, 2, 2, 2, 1, 1),
    "temporal_downsample_factors": (1, 2, 2, 1, 1, 1),
    "clip_length": sizes.CHUNK_FRAMES,
    "token_drop": sizes.CHUNK_LATENTS - sizes.LAST_LATENTS,
}
SERVED_AUDIO_VAE = {"encoder_rates": (2, 4, 4, 5, 5), "sampling_rate": 32_000}
"""Which make 40 latents in a second."""
WINDOW, CONTEXT = 6 * sizes.CHUNK_LATENTS, (sizes.CHUNK_LATENTS, sizes.LAST_LATENTS)
"""The VAE blends each chunk with the one before and no other, so these windows change no pixel."""


class MiniMaxH3(Family):
    engine_transformer = "omni_rollout.pipelines.families.minimax_h3.engine.EngineTransformer"
    settings_class: ClassVar[Any] = sizes.MiniMaxH3Settings
    frozen_parts = ("text_encoder", "vae", "audio_vae")
    media, image_counts = ("video", "audio"), range(3)
    size_multiple = sizes.PIXEL_STRIDE * sizes.PATCH
    has_flow_shift = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        require_values(self.config, "transformer", {"patch_size": (1, sizes.PATCH, sizes.PATCH)})
        require_values(checkpoint.config("vae"), "vae", SERVED_VAE)
        require_values(checkpoint.config("audio_vae"), "audio_vae", SERVED_AUDIO_VAE)
        self.shifts = {}
        for key, part in (("video_flow_shift", "scheduler"), ("audio_flow_shift", "audio_scheduler")):
            require_scheduler(checkpoint, ("MiniMaxH3Scheduler",), part)
            self.shifts[key] = checkpoint.config(part).get("shift", 12.0)
        self.short_side = checkpoint.index.get("canvas_short_edge", 768)
        self.most_pixels = checkpoint.index.get("canvas_max_pixels", 768 * 1344)

    @cached_property
    def processor(self) -> Any:
        return self.checkpoint.load("processor")

    @cached_property
    def sample_rate(self) -> int:
        return self.checkpoint.config("audio_vae")["sampling_rate"]

    @property
    def vae(self) -> Any:
        # It was trained on tiles, and vllm-omni switches them off unless asked for them.
        self.parts["vae"].use_tiling = True
        return self.parts["vae"]

    def load_frozen(self, part: str) -> nn.Module:
        module: Any = super().load_frozen(part)
        if part != "text_encoder":
            return module
        del module.model.language_model.layers[conditions.READ_LAYER + 1 :]
        return module.model

    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        return {MAIN: self.processor.tokenizer(text, add_special_tokens=False, verbose=False).input_ids}

    def text_inputs(self, settings: Any) -> dict[str, TextInput]:
        return {MAIN: TextInput("text_encoder", settings.max_sequence_length)}

    def defaults_for(self, images: Sequence[Image]) -> Mapping[str, Any]:
        return self.shifts | {"task": "fl2va" if images else "t2va", "frame_indices": usual_indices(images)}

    def read_settings(self, given: Mapping[str, Any], images: Sequence[Image] = ()) -> Any:
        from diffusers.modular_pipelines.minimax_h3.modular_pipeline import resolve_canvas_size

        if given.get("for_verl_omni"):
            given = overlay(for_verl_omni.trainers_defaults(given), given)
        settings: Any = super().read_settings(given, images)
        if not (unset := {"height", "width"} - settings.model_fields_set):
            return settings
        wide, high = images[0].size if images else map(int, (settings.aspect_ratio or "16:9").split(":"))
        if len(unset) == 1 or max(wide, high) > MOST_ASPECT * min(wide, high):
            raise InputError(f"give both, or neither and proportions within {MOST_ASPECT}:1", "height, width")
        height, width = resolve_canvas_size(wide, high, self.size_multiple, self.short_side, self.most_pixels)
        return settings.model_copy(update={"height": height, "width": width})

    def check_frames(self, settings: Any) -> Any:
        if settings.frame_rate != sizes.FRAME_RATE:
            raise InputError(f"must be {sizes.FRAME_RATE}, the only one that MiniMax-H3 makes", "frame_rate")
        if (frames := settings.chunks * sizes.CHUNK_FRAMES + sizes.LAST_FRAMES) > sizes.MOST_FRAMES:
            raise InputError(f"{settings.num_frames} is over the model's limit of {sizes.MOST_FRAMES}", "num_frames")
        return settings.model_copy(update={"num_frames": frames})

    def check_settings(self, settings: Any) -> Any:
        for key in ("guidance_scale", "true_cfg_scale"):
            if getattr(settings, key) > 1:
                raise InputError("must be at most 1, since MiniMax-H3's guidance is distilled into it", key)
        # `predict` reads it, and only the family's own keys keep requests out of one pass.
        shift = settings.flow_shift or settings.video_flow_shift
        settings = settings.model_copy(update={"video_flow_shift": shift})
        if settings.two_schedules and settings.tail_steps:
            raise InputError("cannot be set with two_schedules", "tail_steps")
        if settings.for_verl_omni:
            for_verl_omni.check_replayable(settings)
        return super().check_settings(settings)

    def check_prompt(self, prompt: Prompt, settings: Any, prefix: str = "") -> Prompt:
        prompt = super().check_prompt(prompt, settings, prefix)
        if bool(prompt.images) != (settings.task == "fl2va"):
            takes = "no image" if prompt.images else "one image or two"
            raise InputError(f"task={settings.task} takes {takes}, and got {len(prompt.images)}", "image_data")
        check_indices(settings.frame_indices, prompt.images, [FIRST, LAST, BOTH])
        return prompt

    def tokens(self, settings: Any) -> int:
        return settings.video_rows + settings.audio_rows

    def sequence_length(self, conditioning: Conditioning, settings: Any) -> int:
        return super().sequence_length(conditioning, settings) + len(conditioning.get("condition_image_latents", ()))

    def latent_shape(self, settings: Any) -> tuple[int, ...]:
        return (self._video_values(settings) + settings.audio_rows * self.config["audio_in_channels"],)

    def schedule(self, settings: Any) -> Schedule:
        video = shifted_sigmas(settings, settings.video_flow_shift)
        audio = shifted_sigmas(settings, settings.audio_flow_shift)
        tables = tuple((video[:-1] * 1000).tolist()), tuple(video.tolist())
        if settings.two_schedules:
            return Schedule(*tables, tuple(audio.tolist()), self._video_values(settings))
        return Schedule(*tables)

    def encoder_settings(self, settings: Any) -> Hashable:
        return (settings.height, settings.width) if settings.frame_indices else None

    def encode(self, prompt: Prompt, settings: Any) -> Conditioning:
        encoder = self.parts["text_encoder"]
        if not prompt.images:
            states = encoder(
                id_tensor(self.device, prompt.ids[MAIN]), use_cache=False, output_hidden_states=True
            ).hidden_states
            return with_mask(states[conditions.READ_LAYER][0])
        keyframes = conditions.on_canvas(prompt.images, settings.width, settings.height)
        text, tags = conditions.read_prompt(encoder, self.processor, prompt.ids[MAIN], keyframes)
        rows, _ = conditions.picture_rows(self.vae, [np.array(keyframe)[None] for keyframe in keyframes])
        return with_mask(text, prompt_token_tags=tags, condition_image_latents=rows)

    def extra_fields(self, prompt: Prompt, settings: Any) -> dict[str, Any]:
        meta = settings.video_rows, settings.audio_rows, *settings.video_shape, settings.audio_frames
        return {"latent_meta": torch.tensor(meta), "audio_sample_rate": self.sample_rate}

    def verl_omni_fields(self, fields: Mapping[str, Any], steps: Sequence[int], settings: Any) -> dict[str, Any]:
        if "all_latents" not in fields:
            return for_verl_omni.condition_fields(fields, settings)
        table = self.cached_schedule(settings).timesteps
        sigmas, _ = _clocks(to_device([table[step] for step in steps], self.device, torch.float32), settings)
        return for_verl_omni.flow_grpo_fields(fields, steps, sigmas, settings)

    def native_latents(self, clean: Tensor, settings: Any) -> dict[str, Tensor]:
        [video], [audio] = self._split(clean[None], settings)
        frames = unpack(video.unflatten(0, (settings.video_shape[0], -1)), *self.grid(settings))
        return {
            "video_latent": frames.transpose(0, 1),
            "audio_latent": audio.unflatten(0, (sizes.AUDIO_CHANNELS, -1)).transpose(1, 2),
        }

    def model_input(self, latents: Tensor) -> Tensor:
        return latents

    def predict(self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: Any) -> Tensor:
        (video, audio), (sigmas, scale) = self._split(latents, settings), _clocks(timesteps, settings)
        if settings.two_schedules:
            velocities = run_transformer(self, transformer, (video, audio), sigmas, batch, settings)
            return torch.cat([velocity.flatten(1) for velocity in velocities], dim=1)
        audio, audio_sigma = audio / scale[:, None, None], sigmas[:, 1, None, None]
        of_video, of_audio = run_transformer(self, transformer, (video, audio), sigmas, batch, settings)
        ratio = settings.video_flow_shift / settings.audio_flow_shift
        noise, data = audio + (1 - audio_sigma) * of_audio, audio - audio_sigma * of_audio
        return torch.cat([of_video.flatten(1), (noise - ratio * data).flatten(1)], dim=1)

    def layout(self, batch: Batch, row: int, settings: Any) -> dict[str, Tensor]:
        """Where each token of a row stands, on the host."""
        return keyframe_layout(batch.lengths[row], settings.video_shape, settings.audio_frames, settings.frame_indices)

    def sequence_split(self) -> SequenceSplit:
        def for_each_token(given: Mapping[str, Any], cut: Cut) -> dict[str, Any]:
            if "rope_table" in given:
                return {name: cut(given[name], 0) for name in ("combined_indices", "rope_table")}
            tables = tuple(cut(table, 0) for table in given["rotary_emb"])
            return {"adaln_indices": cut(given["adaln_indices"], 0), "rotary_emb": tables}

        blocks, stream = ("blocks", "x") if self.in_engine else ("transformer_blocks", "hidden_states")
        return SequenceSplit((blocks,), stream, None, ("attn",), for_each_token, kernel="attention")

    def clean_latent(self, latent: Tensor, conditioning: Conditioning, settings: Any) -> Tensor:
        if settings.two_schedules:
            return latent
        video, audio = latent.tensor_split([self._video_values(settings)])
        return torch.cat([video, audio * (settings.audio_flow_shift / settings.video_flow_shift)])

    def decode(self, latents: Tensor, settings: Any) -> Iterator[Tensor]:
        vae, rows = self.vae, self._split(latents, settings)[0]
        frames = unpack(rows.unflatten(1, (settings.video_shape[0], -1)).flatten(0, 1), *self.grid(settings))
        video = self._unnormalized(frames, vae.config.latents_mean, vae.config.latents_std)

        def decode(window: Tensor) -> Tensor:
            with torch.autocast("cuda", torch.float16, enabled=self.device.type == "cuda"):
                pixels = vae.decode(window)[0]
            return self._unnormalized(pixels.float(), conditions.PIXEL_MEAN, conditions.PIXEL_STD).mul_(2).sub_(1)

        video = video.unflatten(0, (len(latents), -1)).transpose(1, 2)
        return decode_in_windows(
            decode, video, lambda n: n // sizes.CHUNK_LATENTS * sizes.CHUNK_FRAMES, WINDOW, CONTEXT
        )

    def decode_extras(self, latents: Tensor, settings: Any) -> dict[str, Tensor]:
        vae, rows = self.parts["audio_vae"], self._split(latents, settings)[1]
        # The VAE takes each channel of the sound alone.
        channels = rows.unflatten(1, (sizes.AUDIO_CHANNELS, -1)).flatten(0, 1).transpose(1, 2)
        audio = vae.decode(self._unnormalized(channels, vae.config.latents_mean, vae.config.latents_std))[0]
        return {"audio": audio.float().view(len(latents), sizes.AUDIO_CHANNELS, -1)}

    def _video_values(self, settings: Any) -> int:
        return math.prod(settings.video_shape) * self.config["in_channels"]

    def _split(self, latents: Tensor, settings: Any) -> tuple[Tensor, Tensor]:
        video, audio = latents.tensor_split([self._video_values(settings)], dim=1)
        return video.unflatten(1, (settings.video_rows, -1)), audio.unflatten(1, (settings.audio_rows, -1))

    def _unnormalized(self, values: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
        shift, scale = to_device([mean, std], self.device, torch.float32).view(2, -1, *[1] * (values.ndim - 2))
        return torch.addcmul(shift, values, scale)


def _clocks(timesteps: Tensor, settings: Any) -> tuple[Tensor, Tensor]:
    """For each of the video's timesteps, its sigma beside the sound's, and the ratio of the two."""
    sigma, ratio = timesteps / 1000, settings.video_flow_shift / settings.audio_flow_shift
    scale = ratio - (ratio - 1) * sigma
    return torch.stack([sigma, sigma / scale], dim=1), scale
