"""Tiny Qwen3 encoders, and the Z-Image and FLUX.2 klein pipelines, with random weights."""

from typing import Any

import diffusers
import transformers

from omni_rollout.tiny.clip_and_t5 import image_vae
from omni_rollout.tiny.size import Size
from omni_rollout.tiny.tokenizer import byte_tokenizer

THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def decoder_config(tokenizer: Any, width: int, layers: int) -> dict[str, Any]:
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    return {"vocab_size": len(tokenizer), "hidden_size": width, "intermediate_size": width, **heads} | {
        "num_hidden_layers": layers,
        "initializer_range": 0.1,
    }


def qwen3_vl_processor(tokenizer: Any, **options: Any) -> Any:
    patches = {"size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}, "patch_size": 16}
    images, videos = transformers.Qwen2VLImageProcessor(**patches), transformers.Qwen3VLVideoProcessor(**patches)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, **options)


def qwen3_vl_encoder(tokenizer: Any, width: int, layers: int) -> Any:
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 16}
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    config = transformers.Qwen3VLConfig(
        text_config=decoder_config(tokenizer, width, layers) | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": width, "deepstack_visual_indexes": [0]},
        **{f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()},
    )
    return transformers.Qwen3VLForConditionalGeneration(config)


def _text_parts(size: Size, layers: int, kind: Any) -> dict[str, Any]:
    tokenizer = byte_tokenizer(["user", "assistant", "think"])
    tokenizer.chat_template += THINKING
    config = transformers.Qwen3Config(**decoder_config(tokenizer, size.text_width, layers))
    return {"tokenizer": tokenizer, "text_encoder": kind(config)}


def z_image(size: Size) -> Any:
    transformer = diffusers.ZImageTransformer2DModel(
        dim=size.heads * size.head_width,
        n_layers=size.layers,
        n_refiner_layers=1,
        n_heads=size.heads,
        n_kv_heads=size.heads,
        cap_feat_dim=size.text_width,
        axes_dims=size.rope_axes,
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        token.data.normal_()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0)
    text = _text_parts(size, 3, transformers.Qwen3Model)
    return diffusers.ZImagePipeline(transformer=transformer, scheduler=scheduler, vae=image_vae(size), **text)


def flux2_klein(size: Size) -> Any:
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=size.layers // 2,
        num_single_layers=size.layers // 2,
        num_attention_heads=size.heads,
        attention_head_dim=size.head_width,
        joint_attention_dim=3 * size.text_width,
        axes_dims_rope=(size.head_width // 4,) * 4,
        guidance_embeds=False,
    )
    widths = tuple(size.vae_width * factor for factor in (1, 2, 4, 4))
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=widths, layers_per_block=1, norm_num_groups=2)
    vae.bn.running_mean.normal_(std=0.1)
    vae.bn.running_var.uniform_(0.5, 2)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    # The pipeline reads the 27th layer.
    text = _text_parts(size, 29, transformers.Qwen3ForCausalLM)
    return diffusers.Flux2KleinPipeline(transformer=transformer, scheduler=scheduler, vae=vae, **text)
