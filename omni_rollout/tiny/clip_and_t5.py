"""Tiny SD3.5 and FLUX.1 pipelines with random weights."""

from typing import Any

import diffusers
import transformers

from omni_rollout.tiny.size import Size
from omni_rollout.tiny.tokenizer import clip_tokenizer, t5_tokenizer


def t5_parts(size: Size, config: Any, model: Any) -> tuple[Any, Any]:
    tokenizer, width = t5_tokenizer(), size.text_width
    options = {"d_kv": width // 2, "d_ff": 2 * width, "num_heads": 2, "feed_forward_proj": "gated-gelu"}
    return tokenizer, model(config(vocab_size=len(tokenizer), d_model=width, num_layers=2, **options))


def _clip_parts(width: int, model: Any, **tokenizer_options: Any) -> tuple[Any, Any]:
    tokenizer = clip_tokenizer(**tokenizer_options)
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        projection_dim=width,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return tokenizer, model(config)


def image_vae(size: Size) -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=tuple(size.vae_width * factor for factor in (1, 2, 4, 4)),
        latent_channels=16,
        norm_num_groups=2,
        scaling_factor=1.5305,
        shift_factor=0.0609,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def _parts(size: Size, *text_parts: tuple[Any, Any]) -> dict[str, Any]:
    parts = {"vae": image_vae(size)}
    for suffix, (tokenizer, encoder) in zip(("", "_2", "_3"), text_parts, strict=False):
        parts |= {f"tokenizer{suffix}": tokenizer, f"text_encoder{suffix}": encoder}
    return parts


def sd3(size: Size) -> Any:
    clip_width, clip = size.text_width // 4, transformers.CLIPTextModelWithProjection
    t5 = t5_parts(size, transformers.T5Config, transformers.T5EncoderModel)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=32,
        num_layers=size.layers,
        num_attention_heads=size.heads,
        attention_head_dim=size.head_width,
        joint_attention_dim=size.text_width,
        caption_projection_dim=size.heads * size.head_width,
        pooled_projection_dim=2 * clip_width,
        pos_embed_max_size=64,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    # As in the real model, the second CLIP pads with another token than the first.
    parts = _parts(size, _clip_parts(clip_width, clip), _clip_parts(clip_width, clip, pad_token="!"), t5)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.StableDiffusion3Pipeline(transformer=transformer, scheduler=scheduler, **parts)


def flux(size: Size) -> Any:
    clip_width = size.text_width // 4
    t5 = t5_parts(size, transformers.T5Config, transformers.T5EncoderModel)
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=size.layers // 2,
        num_single_layers=size.layers // 2,
        num_attention_heads=size.heads,
        attention_head_dim=size.head_width,
        joint_attention_dim=size.text_width,
        pooled_projection_dim=clip_width,
        guidance_embeds=True,
        axes_dims_rope=size.rope_axes,
    )
    parts = _parts(size, _clip_parts(clip_width, transformers.CLIPTextModel), t5)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return diffusers.FluxPipeline(transformer=transformer, scheduler=scheduler, **parts)
