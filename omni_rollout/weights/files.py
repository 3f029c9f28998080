"""Weights from safetensors files, and adapters in the spellings that people download them in."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.model_index import UNUSED_PARTS, is_checkpoint
from omni_rollout.pipelines.weight_files import weight_files
from omni_rollout.weights.lora_config import LORA_NAME
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.names import WRAPPERS

FOREIGN_LORA = re.compile(r"lora[._](down|up)\.|_lora\d?\.(down|up)\.|\.alpha$|^diffusion_model\..*lora")


def read_files(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors, mapped and not read, and an adapter's config if there is one."""
    transformers = [part for part in sorted(path.glob("transformer*/")) if part.name not in UNUSED_PARTS]
    parts = transformers if is_checkpoint(path) else [path]
    tensors: dict[str, Tensor] = {}
    config = None
    try:
        for part in parts:
            prefix = "" if part == path else f"{part.name}."
            for file in weight_files(part) if part.is_dir() else [part]:
                with safetensors.safe_open(file, "pt") as opened:
                    for name in opened.keys():  # noqa: SIM118
                        if prefix + name in tensors:
                            raise InputError(f"{name} is in two files of {part}: name one file", "weights")
                        tensors[prefix + name] = opened.get_tensor(name)
                    config = config or _diffusers_lora_config(opened.metadata() or {})
        beside = (path if path.is_dir() else path.parent) / "adapter_config.json"
        if beside.is_file() and any(".lora_A." in name for name in tensors):
            config = json.loads(beside.read_text(encoding="utf-8"))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read safetensors from {path}: {error}", "weights") from None
    return tensors, config


def _diffusers_lora_config(metadata: dict[str, str]) -> dict[str, Any] | None:
    """diffusers saves an adapter's config inside its file."""
    stored = json.loads(metadata.get("lora_adapter_metadata", "{}"))
    return {key.removeprefix("transformer."): value for key, value in stored.items()} or None


def convert_lora(tensors: dict[str, Tensor], held: HeldWeights) -> tuple[dict[str, Tensor], dict[str, float]]:
    """An adapter that has no config, under PEFT's names and with its scales, as `load_lora_weights` takes it."""
    if dora := next((name for name in tensors if "dora_scale" in name or "lora_magnitude" in name), None):
        raise InputError(f"is a DoRA ({dora}); load it into a module, merge it, and push that", "weights")
    plain = {WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    converted = plain if _is_native(plain, held) else _with_diffusers(tensors, held.architecture)
    if strays := [name for name in converted if name.startswith("text_encoder")]:
        raise InputError(
            f"also adapts the text encoder ({strays[0]}), which stays frozen here; remove those", "weights"
        )
    alphas = {name.removesuffix(".alpha"): float(x) for name, x in converted.items() if name.endswith(".alpha")}
    adapter = {name: tensor for name, tensor in converted.items() if not name.endswith(".alpha")}
    if strays := [name for name in adapter if not LORA_NAME.fullmatch(name)]:
        raise InputError(f"{strays[0]} is no part of a LoRA that diffusers loads into {held.architecture}", "weights")
    downs = [match for match in map(LORA_NAME.fullmatch, adapter) if match and match["side"] == "A"]
    return adapter, {m[0]: alphas[m["layer"]] / len(adapter[m[0]]) if m["layer"] in alphas else 1.0 for m in downs}


def _is_native(tensors: dict[str, Tensor], held: HeldWeights) -> bool:
    def is_known(name: str) -> bool:
        layer = match["layer"] if (match := LORA_NAME.fullmatch(name)) else None
        return any(f"{prefix}{layer}.weight" in held.checksums for prefix in ("", "transformer."))

    return not held.components or all(map(is_known, tensors))


def _with_diffusers(tensors: dict[str, Tensor], architecture: str) -> dict[str, Any]:
    import diffusers

    own = getattr(diffusers, architecture, diffusers.QwenImagePipeline)
    try:
        if issubclass(own, diffusers.loaders.FluxLoraLoaderMixin):
            converted, alphas = own.lora_state_dict(dict(tensors), return_alphas=True)
            converted |= alphas or {}
        else:
            converted = own.lora_state_dict(dict(tensors))
        # Qwen-Image's converter reads kohya's spelling of any of diffusers' layers, which some models' own do not.
        if any(".lora_down." in name or name.startswith("diffusion_model.") for name in converted):
            bare = {name.removeprefix("transformer."): tensor for name, tensor in converted.items()}
            converted = diffusers.QwenImagePipeline.lora_state_dict(bare)
    except Exception as error:
        raise InputError(
            f"diffusers cannot convert this adapter for {architecture}: {error!r:.300}", "weights"
        ) from error
    if not converted:
        raise InputError(f"diffusers finds no layer of {architecture} in this adapter", "weights")
    return diffusers.utils.convert_unet_state_dict_to_peft(converted)
