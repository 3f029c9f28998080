"""A tiny MiniMax-H3 checkpoint with random weights, for diffusers' modular pipeline."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch

from omni_rollout.pipelines.storage.model_index import MODULAR_INDEX
from omni_rollout.tiny.qwen3_text import qwen3_vl_encoder, qwen3_vl_processor
from omni_rollout.tiny.size import Size
from omni_rollout.tiny.tokenizer import byte_tokenizer


class MiniMaxH3Parts:
    def __init__(self, size: Size) -> None:
        tokenizer = byte_tokenizer([])
        self.parts = {
            "tokenizer": tokenizer,
            "processor": qwen3_vl_processor(tokenizer),
            # The pipeline reads the 50th layer.
            "text_encoder": qwen3_vl_encoder(tokenizer, size.text_width, 52),
            "transformer": _transformer(size),
            "vae": diffusers.AutoencoderKLMiniMaxH3(
                block_out_channels=(size.vae_width,) * 6,
                layers_per_block=1,
                norm_num_groups=2,
                decoder_num_layers=1,
                decoder_num_attention_heads=size.vae_width // 2,
                decoder_attention_head_dim=16,
                **_statistics(24),
            ),
            "audio_vae": diffusers.AutoencoderKLMiniMaxH3Audio(
                encoder_dim=2,
                latent_dim=64,
                num_attention_heads=2,
                decoder_dim=32,
                decoder_rates=(10, 10, 8),
                decoder_kernel_sizes=(20, 20, 16),
                **_statistics(32),
                resblock_kernel_sizes=(3,),
                resblock_dilation_sizes=((1,),),
            ),
            "scheduler": diffusers.MiniMaxH3Scheduler(12.0),
            "audio_scheduler": diffusers.MiniMaxH3Scheduler(3.0),
        }
        self.parts["transformer_ref"] = _transformer(size)

    def save_pretrained(self, folder: Path) -> None:
        index: dict[str, Any] = {"_class_name": "MiniMaxH3ModularPipeline", "_blocks_class_name": "MiniMaxH3Blocks"}
        for name, part in self.parts.items():
            part.save_pretrained(folder / name)
            kind = [type(part).__module__.partition(".")[0], type(part).__name__]
            place = {"pretrained_model_name_or_path": str(folder.resolve()), "subfolder": name}
            index[name] = [*kind, {"type_hint": kind, **place}]
        (folder / MODULAR_INDEX).write_text(json.dumps(index, indent=2))


def _transformer(size: Size) -> Any:
    width = size.width or size.heads * size.head_width
    return diffusers.MiniMaxH3Transformer3DModel(
        size.heads,
        size.head_width,
        width,
        size.layers,
        num_refiner_layers=1,
        ffn_dim=size.ffn_width or 3 * width,
        text_dim=size.text_width,
        time_embed_hidden_dim=width,
        time_embed_dim=width // 2,
        rope_freq_dim=size.head_width // 8,
    )


def _statistics(channels: int) -> dict[str, list[float]]:
    return {"latents_mean": (torch.randn(channels) / 10).tolist(), "latents_std": (torch.rand(channels) + 0.5).tolist()}
