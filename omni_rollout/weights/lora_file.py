"""An adapter on disk that a launch or a replay starts with."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from omni_rollout.base.errors import InputError
from omni_rollout.weights.files import first_lora_name, read_files
from omni_rollout.weights.lora_config import LORA_NAME, LoraSettings
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.names import WRAPPERS
from omni_rollout.weights.sources import open_source

SECOND = "transformer_2"


@dataclass(frozen=True)
class LoraFile:
    path: Path
    sha256: str
    """Of its tensors and its config."""
    names_its_transformer: bool

    @classmethod
    def open(cls, given: str | Path) -> "LoraFile":
        if not (path := Path(given).expanduser().absolute()).exists():
            raise InputError(f"there is no file or folder {str(given)!r}", "lora")
        try:
            stored = read_files(path)
        except InputError as error:
            raise InputError(error.args[0], "lora") from None
        if first_lora_name(stored.tensors) is None:
            raise InputError(f"{path} holds no LoRA", "lora")
        digest = hashlib.sha256(repr([stored.config, sorted(stored.header.items())]).encode())
        for name, tensor in sorted(stored.tensors.items()):
            digest.update(name.encode())
            digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
        is_second = SECOND in (path.name, path.parent.name) or any(x.startswith(SECOND) for x in stored.tensors)
        return cls(path, digest.hexdigest(), is_second)

    def component(self, held: HeldWeights) -> str | None:
        """As in diffusers, it goes to the first transformer unless it says otherwise."""
        return held.components[0] if held.components and not self.names_its_transformer else None

    def add_to(self, modules: Mapping[str, nn.Module], architecture: str = "") -> None:
        """diffusers' transformers by their names in the checkpoint, or one transformers model under ""."""
        names = [f"{part}.{name}" for part, module in modules.items() for name in module.state_dict()]
        described: dict[str, Any] = {"components": [*filter(None, modules)], "checksums": dict.fromkeys(names)}
        held = HeldWeights(architecture=architecture, dtype="float32", device_type="cpu", **described)
        with open_source(self.path, None, self.component(held), lambda: held) as source:
            settings, tensors = (
                LoraSettings.read(source.peft_config or {}),
                {x.name: source.fetch(x.name) for x in source.entries},
            )
        for part, module in modules.items():
            if own := {name: x for name, x in tensors.items() if not part or name.startswith(f"{part}.")}:
                _inject(module, own, settings, f"{part}." if part else "")


def _inject(module: nn.Module, tensors: Mapping[str, torch.Tensor], settings: LoraSettings, prefix: str) -> None:
    import peft

    state, ranks, scales = {}, {}, {}
    for sent, tensor in tensors.items():
        name = WRAPPERS.sub("", sent).removeprefix(prefix)
        if match := LORA_NAME.fullmatch(name):
            layer, name = match["layer"], f"{match['layer']}.lora_{match['side']}.{match['kind']}"
            if match["side"] == "A":
                ranks[layer], scales[layer] = len(tensor), (settings.scales or {}).get(sent, settings.scale(layer))
        state[name] = tensor
    config = settings.model_dump(exclude={"scales", "components", "float32", "init_lora_weights"})
    if not settings.target_parameters:
        config |= {"target_modules": "|".join(map(re.escape, ranks)), "layers_to_transform": None}
        config |= {"rank_pattern": {f"^{re.escape(layer)}": rank for layer, rank in ranks.items()}}
    try:
        has_bias = any(name.endswith("lora_B.bias") for name in state)
        peft.inject_adapter_in_model(peft.LoraConfig(**config, lora_bias=has_bias), module)
        if strays := peft.set_peft_model_state_dict(module, state).unexpected_keys:
            raise ValueError(f"the model has no place for {strays[0]}")
    except (ValueError, RuntimeError) as error:
        raise InputError(f"does not fit the model: {error!s:.300}", "lora") from None
    for layer, scale in () if settings.target_parameters else scales.items():
        module.get_submodule(layer).scaling["default"] = scale  # type: ignore[operator, index]
