"""A made-up LoRA in the shape of the recipes'."""

from typing import Any

import torch
from peft import LoraConfig

RANK, ALPHA = 64, 128
TARGETS = (
    r".*(blocks|layers)\..*\."
    r"(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out|net\.0\.proj|net\.2|w[123]|linear_in|linear_out|to_qkv_mlp_proj)"
)
"""In Qwen-Image, the recipe's twelve layers of each block."""
SHARE_OF_THE_BASE = 0.1


def usual_config() -> LoraConfig:
    return LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=TARGETS)


@torch.no_grad()
def add_adapter(module: Any, config: LoraConfig | None = None, share: float = SHARE_OF_THE_BASE) -> None:
    """The same one each time, on any device. It changes each layer by about that share."""
    module.add_adapter(config or usual_config())
    generator = torch.Generator().manual_seed(0)
    for layer in (layer for layer in module.modules() if hasattr(layer, "lora_A")):
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        down.copy_(torch.randn(down.shape, generator=generator) / down.shape[1])
        size = share * (down.shape[1] / len(down)) ** 0.5 / 1.75 / layer.scaling["default"]
        up.copy_(torch.randn(up.shape, generator=generator) * size)


@torch.no_grad()
def nudge(module: Any, share: float, of_adapter: bool) -> None:
    """Change each value by about that share of itself."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in module.named_parameters():
        if ("lora_" in name) == of_adapter:
            weight.copy_(
                weight.float() * (1 + share * torch.randn(weight.shape, generator=generator).to(weight.device))
            )
