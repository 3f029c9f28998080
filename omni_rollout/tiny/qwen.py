"""Tiny Qwen-Image and Qwen-Image-Edit pipelines with random weights."""

from collections.abc import Sequence
from typing import Any

import diffusers
import transformers

from omni_rollout.pipelines.shared.qwen_templates import EDIT_INSTRUCTION, GENERATE_INSTRUCTION
from omni_rollout.tiny.size import Size
from omni_rollout.tiny.tokenizer import byte_tokenizer


def qwen_tokenizer(words: Sequence[str] = ()) -> Any:
    # With one token for each word, the templates are 34 and 64 tokens long, as the real ones are.
    return byte_tokenizer([GENERATE_INSTRUCTION, EDIT_INSTRUCTION, "system", "user", "assistant", *words])


def vision_language_model(tokenizer: Any, width: int) -> Any:
    token_id = tokenizer.convert_tokens_to_ids
    pairs = width // 4
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "rope_parameters": {"rope_type": "default", "mrope_section": [pairs // 2, pairs // 4, pairs // 4]},
        "bos_token_id": None,
        "eos_token_id": token_id("<|im_end|>"),
    }
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": width,
        "fullatt_block_indexes": [0],
    }
    config = transformers.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=vision,
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def vision_processor(tokenizer: Any, kind: Any) -> Any:
    # At most 16 tokens for an image.
    size = {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}
    return kind(
        image_processor=transformers.Qwen2VLImageProcessor(size=size),
        video_processor=transformers.Qwen2VLVideoProcessor(size=size),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
    )


def _parts(size: Size, words: Sequence[str] = ()) -> dict[str, Any]:
    tokenizer = qwen_tokenizer(words)
    return {
        "tokenizer": tokenizer,
        "text_encoder": vision_language_model(tokenizer, size.text_width),
        "vae": diffusers.AutoencoderKLQwenImage(base_dim=size.vae_width, num_res_blocks=1),
        "transformer": diffusers.QwenImageTransformer2DModel(
            num_layers=size.layers,
            num_attention_heads=size.heads,
            attention_head_dim=size.head_width,
            joint_attention_dim=size.text_width,
            axes_dims_rope=size.rope_axes,
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True,
            base_shift=0.5,
            max_shift=0.9,
            max_image_seq_len=8192,
            shift_terminal=0.02,
        ),
    }


def qwen_image(size: Size, words: Sequence[str] = ()) -> Any:
    return diffusers.QwenImagePipeline(**_parts(size, words))


def qwen_image_edit(size: Size, plus: bool = False) -> Any:
    parts = _parts(size)
    pipeline = diffusers.QwenImageEditPlusPipeline if plus else diffusers.QwenImageEditPipeline
    return pipeline(**parts, processor=vision_processor(parts["tokenizer"], transformers.Qwen2VLProcessor))


def qwen_image_edit_plus(size: Size) -> Any:
    return qwen_image_edit(size, plus=True)
