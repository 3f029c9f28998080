"""A tiny Qwen3-Omni with random weights: the thinker, with a talker beside it as in the published checkpoint."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from omni_rollout.tiny.qwen3_text import decoder_config
from omni_rollout.tiny.qwen_vl import ModelWithProcessor, sharpen
from omni_rollout.tiny.size import Size
from omni_rollout.tiny.tokenizer import byte_tokenizer

MEDIA_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_token": "<|audio_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
VIDEO_PART = "{% elif part.type == 'video' %}"
AUDIO_PART = "{% elif part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
POSITIONS_PER_SECOND = 13


@dataclass(frozen=True)
class OmniCheckpoint(ModelWithProcessor):
    def save_pretrained(self, out: Path) -> None:
        """With the two files that the published checkpoint has, and that transformers no longer writes."""
        super().save_pretrained(out)
        (out / "chat_template.json").write_text(json.dumps({"chat_template": self.processor.chat_template}))
        parts = self.processor.image_processor.to_dict() | self.processor.feature_extractor.to_dict()
        (out / "preprocessor_config.json").write_text(json.dumps(parts))


def qwen_omni(size: Size) -> OmniCheckpoint:
    tokenizer = byte_tokenizer(["system", "user", "assistant"], eos_token="<|im_end|>", **MEDIA_TOKENS)
    tokenizer.chat_template = tokenizer.chat_template.replace(VIDEO_PART, AUDIO_PART + VIDEO_PART)
    model = transformers.Qwen3OmniMoeForConditionalGeneration(_config(tokenizer, size.text_width))
    sharpen(model.thinker)
    # transformers leaves its experts as whatever the memory held.
    sharpen(model.talker)
    _never_write(model.thinker, tokenizer.convert_tokens_to_ids(list(MEDIA_TOKENS.values())))
    pictures = {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}}
    processor = transformers.Qwen3OmniMoeProcessor(
        transformers.Qwen2VLImageProcessor(**pictures),
        transformers.Qwen2VLVideoProcessor(**pictures),
        transformers.WhisperFeatureExtractor(feature_size=128),
        tokenizer,
        tokenizer.chat_template,
    )
    return OmniCheckpoint(model, processor)


def _config(tokenizer: Any, width: int) -> Any:
    token_id = tokenizer.convert_tokens_to_ids
    marks = {f"{kind}_token_id": token_id(f"<|{kind}_pad|>") for kind in ("image", "video", "audio")}
    marks |= {f"{mark}_token_id": token_id(f"<|{mark}|>") for mark in ("vision_start", "audio_start", "audio_end")}
    marks["position_id_per_seconds"] = POSITIONS_PER_SECOND
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    decoder = decoder_config(tokenizer, width, layers=2)
    text = decoder | EXPERTS | {"rope_parameters": rope, "max_position_embeddings": 4096}
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "deepstack_visual_indexes": [0]}
    # vLLM reads these, and transformers does not.
    vision |= {"image_size": 768, "apply_vit_abs_pos_embed": True}
    thinker = {
        "text_config": text | {"eos_token_id": tokenizer.eos_token_id},
        "audio_config": audio | {"downsample_hidden_size": 4, "output_dim": width},
        "vision_config": vision | {"out_hidden_size": width},
    }
    talker = {
        "text_config": text | {"shared_expert_intermediate_size": width},
        "code_predictor_config": decoder | {"num_code_groups": 2},
        "thinker_hidden_size": width,
        "spatial_merge_size": 2,
    }
    vocoder = {"codebook_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vocoder |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_quantizers": 2, "decoder_dim": 16}
    return transformers.Qwen3OmniMoeConfig(
        thinker_config=thinker | marks, talker_config=talker | marks, code2wav_config=vocoder
    )


@torch.no_grad()
def _never_write(thinker: Any, token_ids: list[int]) -> None:
    """A trainer fails on a response that holds a placeholder. One channel stays constant, as the head's bias."""
    thinker.model.embed_tokens.weight[:, 0] = 1
    for layer in thinker.model.layers:
        layer.self_attn.o_proj.weight[0] = 0
        layer.mlp.experts.down_proj[:, 0] = 0
    thinker.lm_head.weight[token_ids, 0] = -40
