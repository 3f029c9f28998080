"""A tiny Qwen2.5-VL with random weights, for token rollouts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from omni_rollout.tiny.qwen import qwen_tokenizer, vision_language_model, vision_processor
from omni_rollout.tiny.size import Size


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
    # With transformers' small initial weights every token is about as likely, and a wrong context would not show.
    for parameter in model.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    return ModelWithProcessor(model, vision_processor(tokenizer, transformers.Qwen2_5_VLProcessor))
