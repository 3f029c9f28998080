"""LoRA settings with which verl-omni's sync cannot work. The first sync would refuse them, or fail."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from omni_rollout.weights.lora_config import ALL_LINEAR, LoraSettings


def lora_sync_faults(
    rollout: Mapping[str, Any], model: Mapping[str, Any], transformer: nn.Module | None
) -> Iterator[str]:
    """`transformer` needs no weights, and is None where the checkpoint is not at hand."""
    if not model.get("lora_rank") or not rollout.get("layered_summon"):
        return
    if "dummy" in str(rollout.get("load_format")):
        yield "layered_summon cannot send the base weights; set rollout.load_format=safetensors"
    targets, blocks = model.get("target_modules"), tuple(model.get("fsdp_layer_prefixes") or ["transformer_blocks."])
    lora = LoraSettings(r=1, lora_alpha=1, target_modules=targets, exclude_modules=model.get("exclude_modules"))
    if transformer is None:
        unsent = ["the input and output layers"] if targets == ALL_LINEAR and not lora.exclude_modules else []
    else:
        linears = (name for name, module in transformer.named_modules() if isinstance(module, nn.Linear))
        unsent = [name for name in linears if lora.targets(name, True) and not name.startswith(blocks)]
    if unsent:
        yield (
            f"layered_summon sends only the layers under model.fsdp_layer_prefixes {list(blocks)}, and the LoRA also "
            f"targets {', '.join(unsent[:4])}{', ...' * (len(unsent) > 4)}; "
            "list only layers of the blocks in model.target_modules, and name the blocks in model.fsdp_layer_prefixes"
        )
