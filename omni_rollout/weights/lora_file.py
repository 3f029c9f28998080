"""An adapter on disk that a launch or a replay starts with."""

import hashlib
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from omni_rollout.base.digests import file_state
from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.storage.model_index import is_checkpoint
from omni_rollout.weights.files import Stored, first_lora_name, read_files
from omni_rollout.weights.lora_config import LORA_NAME, LoraSettings
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.names import WRAPPERS
from omni_rollout.weights.sources import open_source
from omni_rollout.weights.verl_checkpoint import actor_folder

FIRST, SECOND = "transformer", "transformer_2"
STAGES = {FIRST: re.compile("high[-_ ]?noise", re.IGNORECASE), SECOND: re.compile("low[-_ ]?noise", re.IGNORECASE)}
"""Wan 2.2's makers name its two transformers by these."""
_NAMED_PATH = re.compile(f"(?:^|,)({SECOND}|{FIRST})=")
_OPEN: WeakValueDictionary[Hashable, "LoraPart"] = WeakValueDictionary()
"""While a command holds an adapter, its engine and its replay do not read the files again."""


@dataclass(frozen=True)
class LoraPart:
    """One file, or the files of one folder."""

    stored: Stored
    sha256: str
    """Of its tensors and its config."""

    @classmethod
    def read(cls, path: Path) -> "LoraPart":
        if not path.exists():
            raise InputError(f"there is no file or folder {str(path)!r}", "lora")
        beside = [path.with_name("adapter_config.json")] if path.is_file() else path.rglob("*")
        key = tuple(file_state(file) for file in (path, *beside) if file.exists())
        if (part := _OPEN.get(key)) is None:
            try:
                stored = read_files(path)
            except InputError as error:
                raise InputError(error.args[0], "lora") from None
            if first_lora_name(stored.tensors) is None:
                raise InputError(f"{path} holds no LoRA", "lora")
            part = _OPEN[key] = cls(stored, _sha256(stored))
        return part

    @property
    def names_the_second(self) -> bool:
        return any(name.startswith(SECOND) for name in self.stored.tensors)


@dataclass(frozen=True)
class LoraFile:
    source: str
    """What `open` takes, with absolute paths."""
    parts: dict[str | None, LoraPart]
    """By the transformer that each is for. None where nothing says."""
    is_placed_by_hand: bool = False

    @classmethod
    def open(cls, given: "str | Path | LoraFile") -> "LoraFile":
        """A path, or `transformer=PATH`, `transformer_2=PATH`, or both with a comma between."""
        if isinstance(given, LoraFile):
            return given
        if not _NAMED_PATH.match(str(given)):
            path = _absolute(given)
            paths = _pair_in(path) or {_transformer_of(path): path}
            return cls(str(path), {name: LoraPart.read(own) for name, own in paths.items()})
        pieces = _NAMED_PATH.split(str(given))[1:]
        paths = {name: _absolute(path) for name, path in zip(pieces[::2], pieces[1::2], strict=True)}
        if 2 * len(paths) < len(pieces):
            raise InputError("names one transformer twice", "lora")
        paths = dict(sorted(paths.items()))
        source = ",".join(f"{name}={path}" for name, path in paths.items())
        return cls(source, {name: LoraPart.read(path) for name, path in paths.items()}, is_placed_by_hand=True)

    @property
    def components(self) -> list[str]:
        return [name or FIRST for name in self.parts]

    @property
    def sha256(self) -> str:
        """Of each part, in the order of `components`."""
        return "+".join(part.sha256 for part in self.parts.values())

    def updates(self, held: HeldWeights) -> list[tuple[Stored, str | None]]:
        """The `weights` and the `component` of each update that loads it."""
        return [(part.stored, self._component(name, part, held)) for name, part in self.parts.items()]

    def add_to(self, modules: Mapping[str, nn.Module], architecture: str = "") -> None:
        """diffusers' transformers by their names in the checkpoint, or one transformers model under ""."""
        names = [f"{part}.{name}" for part, module in modules.items() for name in module.state_dict()]
        described: dict[str, Any] = {"components": [*filter(None, modules)], "checksums": dict.fromkeys(names)}
        held = HeldWeights(architecture=architecture, dtype="float32", device_type="cpu", **described)
        for stored, component in self.updates(held):
            with open_source(stored, None, component, lambda: held) as source:
                settings = source.adapter or LoraSettings.of_scales({})
                tensors = {entry.name: source.fetch(entry.name) for entry in source.entries}
            for part, module in modules.items():
                if own := {name: x for name, x in tensors.items() if not part or name.startswith(f"{part}.")}:
                    _inject(module, own, settings, f"{part}." if part else "")

    def _component(self, name: str | None, part: LoraPart, held: HeldWeights) -> str | None:
        if SECOND not in held.components:
            if name == SECOND and (self.is_placed_by_hand or len(self.parts) > 1):
                raise InputError(f"has a part for {SECOND}, which this model lacks", "lora")
            return held.components[0] if held.components else None
        if self.is_placed_by_hand:
            return name
        if part.names_the_second:
            return None
        if name is None:
            choices = f"{FIRST}={self.source} for the high-noise one, or {SECOND}={self.source} for the low-noise one"
            raise InputError(f"could be for either of this model's transformers; give {choices}", "lora")
        return name


def _absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def _pair_in(folder: Path) -> dict[str | None, Path]:
    """A subfolder for each transformer, or a file or a subfolder for each stage."""
    if not folder.is_dir() or is_checkpoint(folder):
        return {}
    pair: dict[str | None, Path] = {}
    for entry in sorted(folder.iterdir()):
        if (entry.is_dir() or entry.suffix == ".safetensors") and (name := _named_for(entry.name)):
            if name in pair:
                raise InputError(f"both {pair[name]} and {entry} are for {name}; name the one to load", "lora")
            pair[name] = entry
    return {name: pair[name] for name in STAGES if name in pair}


def _transformer_of(path: Path) -> str | None:
    # verl-omni trains the first alone.
    if path.is_dir() and actor_folder(path):
        return FIRST
    return _named_for(path.name) or _named_for(path.parent.name)


def _named_for(name: str) -> str | None:
    found = [transformer for transformer, stage in STAGES.items() if name == transformer or stage.search(name)]
    return found[0] if len(found) == 1 else None


def _sha256(stored: Stored) -> str:
    digest = hashlib.sha256(repr([stored.config, sorted(stored.header.items())]).encode())
    for name, tensor in sorted(stored.tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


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
    if not settings.target_parameters:
        for layer, scale in scales.items():
            module.get_submodule(layer).scaling["default"] = scale  # type: ignore[operator, index]
