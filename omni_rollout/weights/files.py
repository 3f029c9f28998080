"""Weights from files, and adapters in the spellings that people download them in."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import open_checkpoint
from omni_rollout.pipelines.storage.model_index import UNUSED_PARTS, is_checkpoint
from omni_rollout.pipelines.storage.weight_files import weight_files
from omni_rollout.weights import verl_checkpoint
from omni_rollout.weights.lora_config import LORA_NAME, LoraSettings
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.names import WRAPPERS

FOREIGN_LORA = re.compile(r"lora[._](down|up)\.|_lora\d?\.(down|up)\.|\.alpha$|^diffusion_model\..*lora")
OTHER_METHODS = {"DoRA": "dora_scale|lora_magnitude", "LoKr": r"\.lokr_w", "LoHa": r"\.hada_w"}
FROZEN_PARTS = {"the text encoder": r"^(text_encoder|lora_te)", "LTX-2's connectors": "connector|text_embedding_proj"}


@dataclass
class Stored:
    tensors: dict[str, Tensor]
    """Mapped, and not read."""
    config: dict[str, Any] | None = None
    """An adapter's, from beside its file."""
    header: dict[str, str] = field(default_factory=dict)
    origin: str = ""
    """The name of its folder."""
    base: dict[str, Tensor] = field(default_factory=dict)
    """Some of the frozen tensors that an adapter was trained on."""


def read_files(path: Path, held: HeldWeights | None = None) -> Stored:
    stored = _read_files(path, held)
    stored.origin = (path if path.is_dir() else path.parent).name
    return stored


def _read_files(path: Path, held: HeldWeights | None) -> Stored:
    if is_checkpoint(path):
        checkpoint = open_checkpoint(path, held.architecture if held else None)
        found = {part.name for part in path.glob("transformer*/")} - {*UNUSED_PARTS}
        parts = sorted(found | {*filter(checkpoint.has, held.components if held else ())})
        return Stored({f"{part}.{name}": tensor for part in parts for name, tensor in checkpoint.tensors(part)})
    if path.is_dir() and (actor := verl_checkpoint.actor_folder(path)):
        tensors, config, base = verl_checkpoint.read_lora(actor)
        return Stored(tensors, config, base=base)
    stored = Stored({})
    try:
        for file in weight_files(path) if path.is_dir() else [path]:
            with safetensors.safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118
                    if name in stored.tensors:
                        raise InputError(f"{name} is in two files of {path}: name one file", "weights")
                    stored.tensors[name] = opened.get_tensor(name)
                stored.header |= opened.metadata() or {}
        beside = (path if path.is_dir() else path.parent) / "adapter_config.json"
        # It is PEFT's, and says nothing of a file in another tool's spelling.
        is_pefts = any(".lora_A." in x for x in stored.tensors) and not any(map(FOREIGN_LORA.search, stored.tensors))
        if beside.is_file() and is_pefts:
            stored.config = json.loads(beside.read_bytes())
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read safetensors from {path}: {error}", "weights") from None
    return stored


def first_lora_name(tensors: Mapping[str, Tensor]) -> str | None:
    for method, pattern in OTHER_METHODS.items():
        if name := next(filter(re.compile(pattern).search, tensors), None):
            cure = "merge it into the transformer (diffusers' fuse_lora, or the tool that trained it), and give that"
            raise InputError(f"is a {method} ({name}), and not a plain LoRA; {cure}", "weights")
    # A model may have an `alpha` of its own, as a vocoder's activations do.
    names = (name for name in tensors if not name.endswith(".alpha"))
    return next((name for name in names if LORA_NAME.fullmatch(name) or FOREIGN_LORA.search(name)), None)


def convert_lora(stored: Stored, held: HeldWeights) -> tuple[dict[str, Tensor], LoraSettings]:
    """An adapter that has no config of PEFT's, under PEFT's names and with the config that diffusers gives it."""
    plain = {WRAPPERS.sub("", name): tensor for name, tensor in stored.tensors.items()}
    _refuse_frozen_parts(plain)
    converted = plain if _is_native(plain, held) else _with_diffusers(stored, held.architecture)
    header = json.loads(stored.header.get("lora_adapter_metadata", "null"))
    alphas = {name.removesuffix(".alpha"): float(x) for name, x in converted.items() if name.endswith(".alpha")}
    adapter = {name: tensor for name, tensor in converted.items() if not name.endswith(".alpha")}
    if header:
        # To diffusers, a layer that is targeted and not in the file adds nothing.
        config = {key.removeprefix("transformer."): value for key, value in header.items()}
        return adapter, LoraSettings.read(config | {"target_modules": None})
    if strays := [name for name in adapter if not LORA_NAME.fullmatch(name)]:
        raise InputError(f"{strays[0]} is no part of a LoRA that diffusers loads into {held.architecture}", "weights")
    downs = [match for match in map(LORA_NAME.fullmatch, adapter) if match and match["side"] == "A"]
    if held.architecture.startswith("MiniMaxH3") and (alpha := _alpha_in_header(stored)) is not None:
        alphas = {match["layer"]: alpha for match in downs}
    scales = {m[0]: alphas[m["layer"]] / len(adapter[m[0]]) if m["layer"] in alphas else 1.0 for m in downs}
    return adapter, LoraSettings.of_scales(scales)


def with_own_ranks(config: dict[str, Any] | None, tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """verl saves one `r` beside an adapter whose layers differ in rank."""
    if config is None or config.get("rank_pattern") or config.get("target_parameters"):
        return config
    downs = (match for match in map(LORA_NAME.fullmatch, tensors) if match and match["side"] == "A")
    # A tensor of experts stacks all their ranks.
    ranks = {match["layer"]: len(tensors[match[0]]) for match in downs if "experts" not in match["layer"]}
    if len(set(ranks.values())) < 2:
        return config
    names = {layer: re.sub(r"^transformer(_2)?\.", "", WRAPPERS.sub("", layer)) for layer in ranks}
    return config | {"rank_pattern": {f"^{re.escape(names[layer])}": rank for layer, rank in ranks.items()}}


def with_bagels_names(stored: Stored) -> Stored:
    """Its makers' code, and flow_grpo's, hold the layers inside a language model."""

    def renamed(name: str) -> str:
        return re.sub(r"^(base_model\.model\.|transformer\.)?(language_model\.)?model\.(?=layers\.)", r"\1", name)

    return replace(stored, tensors={renamed(name): tensor for name, tensor in stored.tensors.items()})


def _alpha_in_header(stored: Stored) -> float | None:
    """diffusers reads it for MiniMax-H3 alone, and only where no layer has its own."""
    if "alpha" not in stored.header or any(name.endswith(".alpha") for name in stored.tensors):
        return None
    try:
        return float(stored.header["alpha"])
    except ValueError:
        raise InputError(
            f"its header has alpha={stored.header['alpha']!r:.40}, which is no number", "weights"
        ) from None


def _refuse_frozen_parts(tensors: Mapping[str, Tensor]) -> None:
    for part, pattern in FROZEN_PARTS.items():
        if name := next(filter(re.compile(pattern).search, tensors), None):
            cure = "remove those tensors, or give a checkpoint that has it fused in (load_lora_weights, fuse_lora)"
            raise InputError(f"also adapts {part} ({name}), and only the transformer takes one; {cure}", "weights")


def _is_native(tensors: dict[str, Tensor], held: HeldWeights) -> bool:
    def is_known(name: str) -> bool:
        layer = match["layer"] if (match := LORA_NAME.fullmatch(name)) else None
        return any(f"{prefix}{layer}.weight" in held.checksums for prefix in ("", "transformer."))

    return not held.components or all(map(is_known, tensors))


def _with_diffusers(stored: Stored, architecture: str) -> dict[str, Any]:
    import diffusers

    loaders = diffusers.loaders
    own = getattr(diffusers, architecture, diffusers.QwenImagePipeline)
    own = loaders.MiniMaxH3LoraLoaderMixin if architecture.startswith("MiniMaxH3") else own
    source = dict(stored.tensors)
    try:
        if issubclass(own, loaders.FluxLoraLoaderMixin):
            converted, alphas = own.lora_state_dict(source, return_alphas=True)
            converted |= alphas or {}
        else:
            converted = own.lora_state_dict(source)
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
