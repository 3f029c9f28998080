"""A LoRA in the shape that a trainer's model config asks for, before there is a trainer."""

from collections.abc import Mapping
from typing import Any

from peft import LoraConfig

from omni_rollout.weights.lora_config import ALL_LINEAR


def lora_config_of(model: Mapping[str, Any]) -> LoraConfig:
    """With verl-omni's keys, and its default targets."""
    return LoraConfig(
        r=model["lora_rank"],
        lora_alpha=model.get("lora_alpha") or model["lora_rank"],
        target_modules=model.get("target_modules") or ALL_LINEAR,
        exclude_modules=model.get("exclude_modules"),
    )
