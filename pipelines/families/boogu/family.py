"""Boogu-Image, from text and for editing. Its time runs from 0 at noise to 1, and its velocity points that way."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from PIL.Image import Image, Resampling
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.families.boogu.schedule import boogu_sigmas
from omni_rollout.pipelines.family import MAIN, Batch, Conditioning, Family, Prompt, TextInput, with_mask
from omni_rollout.pipelines.shared.image_slots import ImageSlots, Size
from omni_rollout.pipelines.shared.qwen_templates import BOOGU_INSTRUCTION, EDIT_INSTRUCTION
from omni_rollout.pipelines.shared.token_rows import id_tensor
from omni_rollout.pipelines.speedups.upsampling import fuse_upsampling
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings

ENCODER, CONDITION = "mllm", "condition_image_latents"
ENCODER_SIDE, LATENT_SIDE = 384, 2048
"""An input image is shrunk to the area of such a square, and to twice that side: for the encoder, and for the VAE."""
CLOSING_TOKENS = 2


class BooguImage(Family):
    engine_transformer = "omni_rollout.pipelines.families.boogu.model.BooguTransformer"
    defaults: ClassVar = {"guidance_scale": 4.0, "max_sequence_length": 1280}
    frozen_parts = (ENCODER, "vae")
    image_counts = range(2)
    shards = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        if self.config.get("instruction_feature_configs", {}).get("num_instruction_feature_layers", 1) > 1:
            raise InputError("reads several layers of its encoder, which no trainer replays", "model")
        if self.config.get("prompt_tuning_configs", {}).get("use_prompt_tuning"):
            raise InputError("has use_prompt_tuning, which is not served", "model")
        self.pixel_stride = 2 ** (len(checkpoint.config("vae")["block_out_channels"]) - 1)
        self.size_multiple = self.pixel_stride * self.config.get("patch_size", 2)

    @cached_property
    def processor(self) -> Any:
        return self.checkpoint.load("processor")

    @cached_property
    def slots(self) -> ImageSlots:
        return ImageSlots(self.processor.image_processor, self.processor.image_token_id)

    def load_frozen(self, part: str) -> nn.Module:
        module: Any = super().load_frozen(part)
        if part == ENCODER:
            return module.model
        fuse_upsampling(module)
        return module

    def dtype_of(self, part: str) -> torch.dtype:
        return torch.float32 if part == "vae" else self.dtype

    def is_encoder(self, part: str) -> bool:
        return part == ENCODER

    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        # The model was trained with the editing instruction wherever its prompt was dropped.
        instruction = EDIT_INSTRUCTION if images or not text.strip() else BOOGU_INSTRUCTION
        said = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        turns = [("system", [{"type": "text", "text": instruction}]), ("user", said)]
        chat = self.processor.apply_chat_template([{"role": role, "content": content} for role, content in turns])
        return {MAIN: self.processor.tokenizer(chat, verbose=False).input_ids}

    def tokenize_negative(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        """Only the transformer sees the input image in that branch."""
        return self.tokenize(text)

    def default_negative(self) -> Prompt:
        return Prompt({MAIN: tuple(self.tokenize("")[MAIN])})

    def unread_guidance(self, settings: SamplingSettings) -> tuple[str, ...]:
        return ("true_cfg_scale",)

    def text_inputs(self, settings: SamplingSettings) -> dict[str, TextInput]:
        longest = settings.max_sequence_length
        return {MAIN: TextInput(ENCODER, longest, ending=min(CLOSING_TOKENS, longest))}

    def defaults_for(self, images: Sequence[Image]) -> Mapping[str, Any]:
        if not images:
            return self.defaults
        width, height = self._shrunk(images[0], LATENT_SIDE)
        return {**self.defaults, "width": width, "height": height}

    def check_settings(self, settings: SamplingSettings) -> SamplingSettings:
        if settings.height * settings.width > LATENT_SIDE**2:
            raise InputError(f"cover more than the model's limit of {LATENT_SIDE} x {LATENT_SIDE}", "height, width")
        return super().check_settings(settings)

    def check_prompt(self, prompt: Prompt, settings: SamplingSettings, prefix: str = "") -> Prompt:
        prompt = super().check_prompt(prompt, settings, prefix)
        if prefix and self.slots.placeholder not in prompt.ids[MAIN]:
            return prompt
        ids = self.slots.expanded(prompt.ids[MAIN], self._encoder_sizes(prompt, prefix + MAIN))
        if len(ids) > settings.max_sequence_length:
            message = f"has {len(ids)} tokens with its image, over the limit of {settings.max_sequence_length}"
            raise InputError(f"{message}; raise max_sequence_length", prefix + MAIN)
        return prompt

    def latent_shape(self, settings: SamplingSettings) -> tuple[int, ...]:
        return self.config["in_channels"], settings.height // self.pixel_stride, settings.width // self.pixel_stride

    def schedule(self, settings: SamplingSettings) -> Schedule:
        pixels = math.prod(self.latent_shape(settings)[1:])
        sigmas = boogu_sigmas(self.scheduler_config, settings.num_inference_steps, pixels, settings.sigmas)
        return Schedule(tuple((sigmas * 1000).tolist()), (*sigmas.tolist(), 0.0))

    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        ids, vision = id_tensor(self.device, prompt.ids[MAIN]), {}
        if self.slots.placeholder in prompt.ids[MAIN]:
            sizes = self._encoder_sizes(prompt)
            ids = id_tensor(self.device, self.slots.expanded(prompt.ids[MAIN], sizes))
            vision = self.slots.vision_inputs(ids, prompt.images, sizes)
        text = self.parts[ENCODER](ids, use_cache=False, output_hidden_states=True, **vision).hidden_states[-1][0]
        if not prompt.images:
            return with_mask(text)
        return with_mask(text, **{CONDITION: self.shared_condition(prompt, settings, lambda: self._latent(prompt))})

    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        is_text = batch["prompt_embeds_mask"].bool() if batch.padded else None
        given = batch.tensors.get(CONDITION)
        return -transformer(latents, 1 - timesteps / 1000, batch["prompt_embeds"], is_text, given)

    def model_settings(self, prompt: Prompt, settings: SamplingSettings) -> Hashable:
        return super().model_settings(prompt, settings), *(self._shrunk(x, LATENT_SIDE) for x in prompt.images)

    def sequence_length(self, conditioning: Conditioning, settings: SamplingSettings) -> int:
        pixels = math.prod(conditioning[CONDITION].shape[1:]) if CONDITION in conditioning else 0
        return super().sequence_length(conditioning, settings) + pixels * self.pixel_stride**2 // self.size_multiple**2

    def decode(self, latents: Tensor, settings: SamplingSettings) -> Tensor:
        vae = self.parts["vae"]
        return vae.decode(latents / vae.config.scaling_factor + (vae.config.shift_factor or 0))[0]

    def _latent(self, prompt: Prompt) -> Tensor:
        [image], vae = prompt.images, self.parts["vae"]
        pixels = to_tensor(image.resize(self._shrunk(image, LATENT_SIDE), Resampling.LANCZOS)) * 2 - 1
        latent = vae.encode(pixels.to(self.device)[None]).latent_dist.mode()[0]
        return ((latent - (vae.config.shift_factor or 0)) * vae.config.scaling_factor).to(self.dtype)

    def _encoder_sizes(self, prompt: Prompt, field: str = MAIN) -> list[Size]:
        return self.slots.sizes(prompt.ids[MAIN], prompt.images, lambda x: self._shrunk(x, ENCODER_SIDE), field)

    def _shrunk(self, image: Image, side: int) -> Size:
        ratio = min(1.0, (side**2 / (image.width * image.height)) ** 0.5, 2 * side / max(image.size))
        width, height = (max(1, int(own * ratio) // self.size_multiple) * self.size_multiple for own in image.size)
        return width, height
