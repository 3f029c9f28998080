"""A tiny Qwen2.5-VL and a tiny Qwen3 with random weights, for token rollouts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from omni_rollout.tiny.qwen import qwen_tokenizer, vision_language_model, vision_processor
from omni_rollout.tiny.qwen3_text import decoder_config
from omni_rollout.tiny.size import Size
from omni_rollout.tiny.tokenizer import byte_tokenizer


@dataclass(frozen=True)
class ModelWithProcessor:
    model: Any
    processor: Any

    def save_pretrained(self, out: Path) -> None:
        self.model.save_pretrained(out)
        self.processor.save_pretrained(out)


def qwen_vl(size: Size) -> ModelWithProcessor:
    tokenizer = qwen_tokenizer()
    tokenizer.eos_token = "<|im_end|>"
    model = vision_language_model(tokenizer, size.text_width)
    sharpen(model)
    return ModelWithProcessor(model, vision_processor(tokenizer, transformers.Qwen2_5_VLProcessor))


def sharpen(model: nn.Module) -> None:
    """With transformers' small initial weights every token is about as likely, and a wrong context would not show."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            inputs = parameter.shape[-1] if ".experts." in name else parameter[0].numel()
            nn.init.normal_(parameter, std=inputs**-0.5)


def qwen_text(size: Size) -> ModelWithProcessor:
    tokenizer = byte_tokenizer(["system", "user", "assistant"], eos_token="<|im_end|>")
    decoder = decoder_config(tokenizer, size.text_width, size.layers)
    config = transformers.Qwen3Config(**decoder, max_position_embeddings=4096, eos_token_id=tokenizer.eos_token_id)
    model = transformers.Qwen3ForCausalLM(config)
    sharpen(model)
    return ModelWithProcessor(model, tokenizer)
