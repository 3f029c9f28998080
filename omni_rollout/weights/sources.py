"""Weights to send, from the forms that a trainer has them in."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor, nn

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.weight_files import weight_files
from omni_rollout.weights.lora_config import LoraSettings, plain_lora_config


@dataclass(frozen=True)
class Source:
    tensors: Callable[[], Iterator[tuple[str, Tensor]]]
    sizes: list[int]
    """The bytes of each tensor, in order."""
    peft_config: dict[str, Any] | None


def read_source(weights: Any, peft_config: Any = None) -> Source:
    """A state dict, a module (its active adapter, if it has one), or a safetensors file or folder."""
    if isinstance(weights, str | os.PathLike):
        tensors, found_config = _read_files(Path(weights).expanduser())
    elif isinstance(weights, nn.Module):
        tensors, found_config = _read_module(weights)
    elif isinstance(weights, Mapping):
        tensors, found_config = dict(weights), None
    else:
        raise InputError(f"must be a state dict, a module or a path, not {type(weights).__name__}", "weights")
    if not tensors:
        raise InputError("holds no tensors", "weights")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor) or hasattr(tensor, "full_tensor"):
            raise InputError(f"{name!r} must name a whole tensor, not a {type(tensor).__name__}", "weights")
    config = plain_lora_config(found_config if peft_config is None else peft_config)
    if config is not None:
        LoraSettings.read(config)
    elif lora := next((name for name in tensors if ".lora_A." in name), None):
        raise InputError(f"is needed for the scale of an adapter, which {lora} belongs to", "peft_config")
    return Source(lambda: iter(tensors.items()), [tensor.nbytes for tensor in tensors.values()], config)


def _read_module(module: Any) -> tuple[dict[str, Tensor], Any]:
    configs = getattr(module, "peft_config", None)
    if not configs:
        return module.state_dict(), None

    from peft import get_peft_model_state_dict

    active = module.active_adapters() if callable(module.active_adapters) else module.active_adapters
    if len(active) != 1:
        raise InputError(f"must have one active adapter, and has {active}", "weights")
    return get_peft_model_state_dict(module, adapter_name=active[0], save_embedding_layers=False), configs[active[0]]


def _read_files(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors are mapped, not read, so a checkpoint need not fit in memory."""
    parts = sorted(path.glob("transformer*/")) if (path / "model_index.json").is_file() else [path]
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
