"""Qwen-Image."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor, nn

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.config_checks import require_scheduler, require_values
from omni_rollout.pipelines.family import MAIN, Batch, Conditioning, Family, Prompt, TextInput, with_mask
from omni_rollout.pipelines.sequence_split import Cut, SequenceSplit
from omni_rollout.pipelines.shared.packing import unpack
from omni_rollout.pipelines.shared.qwen_templates import GENERATE_INSTRUCTION, chat
from omni_rollout.pipelines.shared.schedules import even_schedule
from omni_rollout.pipelines.shared.token_rows import id_rows, id_tensor
from omni_rollout.pipelines.speedups.single_frame import flatten_convolutions
from omni_rollout.pipelines.speedups.upsampling import fuse_upsampling
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings

ROTARY_POSITIONS = 4096
"""The text's positions follow half of an image's longer side, in a table of this size."""


class QwenImage(Family):
    whole_on_each_rank = r"_mod\.1$"
    engine_transformer = "vllm_omni.diffusion.models.qwen_image.qwen_image_transformer.QwenImageTransformer2DModel"
    defaults: ClassVar = {"true_cfg_scale": 4.0}
    has_flow_shift = True
    template_length = 34
    """The hidden states of the system prompt, which the transformer never sees."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.size_multiple = 2 * 2 ** len(checkpoint.config("vae")["temperal_downsample"])
        require_scheduler(checkpoint)
        variants = dict.fromkeys(("guidance_embeds", "use_additional_t_cond", "use_layer3d_rope"), False)
        require_values(self.config, "transformer", variants | {"patch_size": 2})

    @cached_property
    def tokenizer(self) -> Any:
        return self.checkpoint.load("tokenizer")

    @property
    def reader(self) -> Any:
        """The text encoder, without its head."""
        return self.parts["text_encoder"]

    def load_frozen(self, part: str) -> nn.Module:
        module: Any = super().load_frozen(part)
        if part == "vae":
            flatten_convolutions(module)
            fuse_upsampling(module)
            return module
        # Only hidden states are read, so the head that makes logits is dropped.
        if max(self.image_counts) == 0:
            del module.model.visual
        return module.model

    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        return {MAIN: self.tokenizer(chat(GENERATE_INSTRUCTION, text)).input_ids}

    def text_inputs(self, settings: SamplingSettings) -> dict[str, TextInput]:
        longest = self.template_length + settings.max_sequence_length
        # The template closes with five tokens: <|im_end|>, a new line, and the assistant's header.
        return {
            MAIN: TextInput("text_encoder", longest, self.template_length + 1, min(5, settings.max_sequence_length))
        }

    def check_prompt(self, prompt: Prompt, settings: SamplingSettings, prefix: str = "") -> Prompt:
        prompt = super().check_prompt(prompt, settings, prefix)
        length = len(self.encoder_ids(prompt, settings, prefix + MAIN)) - self.template_length
        room = ROTARY_POSITIONS - max(map(max, self.grids(prompt, settings))) // 2
        if length > room:
            raise InputError(f"has {length} tokens, and the transformer has positions for {room}", prefix + MAIN)
        return prompt

    def encoder_ids(self, prompt: Prompt, settings: SamplingSettings, field: str = MAIN) -> Sequence[int]:
        return prompt.ids[MAIN]

    def latent_shape(self, settings: SamplingSettings) -> tuple[int, ...]:
        return self.tokens(settings), self.config["in_channels"]

    def schedule(self, settings: SamplingSettings) -> Schedule:
        return even_schedule(self, settings)

    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        return with_mask(self.read(prompt.ids[MAIN]))

    def encode_batch(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> list[Conditioning]:
        # The encoder is causal, so padding on the right needs no mask.
        ids = [prompt.ids[MAIN] for prompt in prompts]
        states = self.reader(input_ids=id_rows(self.device, ids), use_cache=False).last_hidden_state
        return [with_mask(row[self.template_length : len(own)].clone()) for row, own in zip(states, ids, strict=True)]

    def read(self, ids: Sequence[int], **vision: Tensor) -> Tensor:
        states = self.reader(input_ids=id_tensor(self.device, ids), use_cache=False, **vision)
        return states.last_hidden_state[0, self.template_length :].clone()

    def grids(self, prompt: Prompt, settings: SamplingSettings) -> list[tuple[int, int, int]]:
        """The (frames, rows, columns) of each image in the transformer's sequence."""
        return [(1, *self.grid(settings))]

    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        rows, text_length, _ = batch["prompt_embeds"].shape
        # vllm-omni's transformer is told the text's length, which diffusers' reads off the tensor.
        lengths = {"txt_seq_lens": [text_length] * rows} if self.in_engine else {}
        return transformer(
            hidden_states=latents,
            timestep=timesteps / 1000,
            encoder_hidden_states=batch["prompt_embeds"],
            encoder_hidden_states_mask=batch["prompt_embeds_mask"].bool() if batch.padded else None,
            img_shapes=[batch.fields.get("img_shapes") or self.grids(batch.prompt, settings)] * rows,
            **lengths,
        )[0]

    def sequence_split(self) -> SequenceSplit:
        def for_each_token(given: Mapping[str, Any], cut: Cut) -> dict[str, Any]:
            (of_image, of_text), index = given["image_rotary_emb"], given["modulate_index"]
            return {"image_rotary_emb": (cut(of_image, 0), of_text)} | (
                {} if index is None else {"modulate_index": cut(index, 1)}
            )

        return SequenceSplit(("transformer_blocks",), "hidden_states", 1, ("attn",), for_each_token)

    def guidance_scale(self, settings: SamplingSettings) -> float:
        return settings.true_cfg_scale

    def unread_guidance(self, settings: SamplingSettings) -> tuple[str, ...]:
        return ("guidance_scale",)

    def guide(self, conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
        mixed = super().guide(conditional, unconditional, scale)
        return mixed * (conditional.norm(dim=-1, keepdim=True) / mixed.norm(dim=-1, keepdim=True))

    @cached_property
    def latent_statistics(self) -> Tensor:
        """The mean and the deviation of each of the VAE's channels."""
        config = self.parts["vae"].config
        return torch.tensor([config.latents_mean, config.latents_std], device=self.device).view(2, -1, 1, 1)

    def decode(self, latents: Tensor, settings: SamplingSettings) -> Tensor:
        mean, std = self.latent_statistics
        grid = unpack(latents, *self.grid(settings))
        frames, vae = (grid * std + mean).to(self.dtype).unsqueeze(2), self.parts["vae"]
        # `decode` would clamp an infinity out of sight.
        return (vae.decode(frames)[0] if vae.use_tiling else vae.decoder(vae.post_quant_conv(frames))).squeeze(2)
