"""Weights to send, from the forms that a trainer has them in."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from omni_rollout.base.errors import InputError
from omni_rollout.base.validation import as_dict
from omni_rollout.pipelines.storage.model_index import BAGEL_ARCHITECTURE
from omni_rollout.weights.checksums import checked_checksums
from omni_rollout.weights.files import (
    FOREIGN_LORA,
    Stored,
    convert_lora,
    first_lora_name,
    read_files,
    with_bagels_names,
    with_own_ranks,
)
from omni_rollout.weights.lora_config import LoraSettings
from omni_rollout.weights.manifest import Entry, HeldWeights
from omni_rollout.weights.names import WRAPPERS
from omni_rollout.weights.sharded import gathering


@dataclass(frozen=True)
class Source:
    """An update whose values have been checked. Each tensor is fetched only when it is sent."""

    entries: list[Entry]
    fetch: Callable[[str], Tensor]
    adapter: LoraSettings | None
    held: HeldWeights
    device: torch.device
    """Where the trainer has its tensors. A sender may be on a thread, whose current GPU is the first."""


@dataclass
class _Found:
    tensors: dict[str, Tensor]
    adapter: LoraSettings | None = None
    origin: str | None = None
    """The name of the folder that it came from."""
    frozen: Mapping[str, bool] | None = None
    """The base of a module that has an adapter, and whether each tensor is known to have changed."""
    claims_no_component: bool = False
    """diffusers' files say `transformer.` whichever one they are for."""


@contextlib.contextmanager
def open_source(
    weights: Any, peft_config: Any, component: str | None, describe: Callable[[], HeldWeights]
) -> Iterator[Source]:
    """A state dict, a module, or a safetensors file or folder, for the engine that `describe` describes."""
    with gathering(weights) as whole:
        held = describe()
        found = _read(weights, _settings_of(peft_config), held)
        _put_in_component(found, component, held)

        def fetch(name: str) -> Tensor:
            return whole(found.tensors[name]).detach()

        checksums = checked_checksums(((name, fetch(name)) for name in found.tensors), getattr(torch, held.dtype))
        entries = [
            Entry(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), checksums[name])
            for name, tensor in found.tensors.items()
            if name not in (found.frozen or ()) or _is_new(name, checksums[name], found, held)
        ]
        device = next((tensor.device for tensor in found.tensors.values()), torch.device("cpu"))
        yield Source(entries, fetch, found.adapter, held, device)


def _is_new(name: str, checksum: int, found: _Found, held: HeldWeights) -> bool:
    """A merge, some initialisations and an earlier update all leave a frozen base unlike the engine's."""
    return held.checksums[name] != checksum if name in held.checksums else (found.frozen or {})[name]


def _settings_of(peft_config: Any) -> LoraSettings | None:
    if peft_config is None or isinstance(peft_config, LoraSettings):
        return peft_config
    return LoraSettings.read(as_dict(peft_config, "peft_config"))


def _read(weights: Any, adapter: LoraSettings | None, held: HeldWeights) -> _Found:
    if isinstance(weights, nn.Module):
        found = _read_module(weights)
        stored = Stored(found.tensors)
    elif isinstance(weights, str | os.PathLike | Stored):
        stored = weights if isinstance(weights, Stored) else read_files(Path(weights).expanduser().absolute(), held)
        if held.architecture == BAGEL_ARCHITECTURE:
            stored = with_bagels_names(stored)
        _check_base(stored.base, held)
        adapter = adapter or _settings_of(with_own_ranks(stored.config, stored.tensors))
        found = _Found(stored.tensors, adapter, stored.origin)
        found.claims_no_component = any("lora" in name for name in stored.tensors)
    elif isinstance(weights, Mapping):
        found = _Found(dict(weights), adapter)
        stored = Stored(found.tensors)
    else:
        raise InputError(f"must be a state dict, a module or a path, not {type(weights).__name__}", "weights")
    if not found.tensors and (adapter is None or adapter.scales is None):
        raise InputError("holds no tensors", "weights")
    for name, tensor in found.tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor) or tensor.is_meta:
            raise InputError(f"{name!r} must name a tensor that has values, not {tensor!r:.80}", "weights")
    if found.adapter is None and (lora := first_lora_name(found.tensors)):
        if found.origin is None and not any(map(FOREIGN_LORA.search, found.tensors)):
            raise InputError(f"is needed for the scale of an adapter, which {lora} belongs to", "peft_config")
        found.tensors, found.adapter = convert_lora(stored, held)
        found.claims_no_component = True
    return found


def _check_base(base: Mapping[str, Tensor], held: HeldWeights) -> None:
    for sent, tensor in base.items():
        name = WRAPPERS.sub("", sent)
        if held.components:
            name = f"transformer.{name}"
        # The trainer may have held it in half precision.
        dtype = getattr(torch, held.dtype)
        is_comparable = held.checksums.get(name) is not None and tensor.dtype in (torch.float32, dtype)
        if is_comparable and checked_checksums([(name, tensor)], dtype)[name] != held.checksums[name]:
            cause = "another model, or an initialisation such as PiSSA that changes the base"
            raise InputError(f"was trained on other weights than the engine has ({name}): {cause}", "weights")


def _read_module(module: nn.Module) -> _Found:
    # peft takes seconds to import.
    from omni_rollout.weights.modules import read_module, unwrap

    state, config = read_module(module), getattr(unwrap(module), "config", None)
    frozen = {name: name in state.changed for name in state.base} if state.is_adapted else None
    origin = Path(str(getattr(config, "_name_or_path", ""))).name
    return _Found(
        state.base | state.adapter, LoraSettings.of_scales(state.scales, state.has_wider_adapter), origin, frozen
    )


def _put_in_component(found: _Found, component: str | None, held: HeldWeights) -> None:
    """Prefix each name with its transformer's. A name that is left without one is the engine's to place or refuse."""
    if component is not None and component not in held.components:
        raise InputError(f"must be one of {held.components}, not {component!r}", "component")
    named = {WRAPPERS.sub("", name).partition(".")[0] for name in found.tensors} & {*held.components}
    if component is None and found.origin in held.components and (not named or found.claims_no_component):
        component = found.origin
    if component is None and (named - {"transformer"} or (named and not found.claims_no_component)):
        return
    if component is not None and named - {"transformer", component}:
        raise InputError(f"is {component!r}, and the tensors' names say {sorted(named)}", "component")
    if component is None and len(held.components) == 1:
        component = held.components[0]

    def placed(name: str) -> str:
        head, _, rest = name.partition(".")
        bare = rest if head in held.components else name.removeprefix("module.")
        return f"{component}.{bare}" if component else bare

    if held.components:
        found.tensors = {placed(name): tensor for name, tensor in found.tensors.items()}
        found.frozen = found.frozen and {placed(name): changed for name, changed in found.frozen.items()}
    if found.adapter is not None and component is not None:
        scales = found.adapter.scales and {placed(name): scale for name, scale in found.adapter.scales.items()}
        found.adapter = found.adapter.model_copy(update={"scales": scales, "components": [component]})
