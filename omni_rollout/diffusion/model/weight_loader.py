"""diffusers' names for a transformer's weights, on vllm-omni's version of that transformer."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.pipelines.family import Family
from omni_rollout.weights.loader import WeightLoader
from omni_rollout.weights.shards import LoraTarget, ReadBack, memory_of, read_back

RENAMED = {
    r"\.to_out\.0(?=\.|$)": ".to_out",
    r"\.net\.([02])(?=\.|$)": r".net_\1",
    r"^scale_shift_table$": "output_scale_shift_prepare.scale_shift_table",
}
FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "add_kv_proj": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "w13": ("w1", "w3"),
}
TENSORS_IN_A_LOAD = 32
"""Upstream lists all of the model's parameters at each call, which for Qwen-Image are nearly two thousand."""


class TransformerLoader(WeightLoader):
    def __init__(self, family: Family, awaited: Sequence[str] = (), tensor_group: Any = None) -> None:
        """`awaited` lists the transformers that start with no weights. Only sharded ones have a `tensor_group`."""
        self.transformers: dict[str, nn.Module] = family.policies
        self._checkpoint, self._has_one_transformer = family.checkpoint, len(family.transformers) == 1
        # The loader of someone else's family may rearrange a tensor.
        self._knows_the_loader = type(family).__module__.startswith("omni_rollout.")
        self.tensor_group, self.reads_back_whole = tensor_group, self._knows_the_loader and tensor_group is None
        self._tensor_rank = 0 if tensor_group is None else tensor_group.rank()
        self.architecture, self.components = family.checkpoint.architecture, list(self.transformers)
        layout: dict[str, Tensor] = {}
        self._required: set[str] = set()
        for part in self.transformers:
            reference = family.checkpoint.empty(part)
            layout |= reference.state_dict(prefix=f"{part}.")
            self._required |= {name for name, _ in reference.named_parameters(prefix=part)}
        self._awaited = awaited
        super().__init__(layout, family.dtype, self._required)
        self._targets = {
            part: {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
            for part, model in self.transformers.items()
        }

    def canonical(self, name: str) -> str:
        name = super().canonical(name)
        if self.split(name)[0] in self.transformers:
            return name
        if len(self.transformers) > 1 and not (self._has_one_transformer and f"transformer.{name}" in self.layout):
            choices = " or ".join(f"component={part!r}" for part in self.transformers)
            raise WeightSyncError(f"the model has more than one transformer that {name} could be for: pass {choices}")
        return f"transformer.{name}"

    def split(self, layer: str) -> tuple[str, str]:
        part, _, inner = layer.partition(".")
        return part, inner

    def stored(self, names: set[str]) -> Iterator[dict[str, Tensor]]:
        parts = sorted({self.split(name)[0] for name in names})
        everything = ((f"{part}.{name}", tensor) for part in parts for name, tensor in self._checkpoint.tensors(part))
        wanted = (pair for pair in everything if pair[0] in names)
        while bucket := dict(itertools.islice(wanted, TENSORS_IN_A_LOAD)):
            yield bucket

    def load_checkpoint(self) -> None:
        """The transformers that are not awaited."""
        names = {name for name in self.layout if self.split(name)[0] not in self._awaited}
        self.load_stored(names)
        if missing := names & self.loaded.untrusted:
            raise WeightSyncError(f"the checkpoint lacks {len(missing)} tensors, such as {min(missing)}")

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        by_part: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            part, inner = self.split(name)
            by_part[part][inner] = tensor
        for part, named in by_part.items():
            # Upstream passes over names that it does not know, so each must be seen to have a place and to be loaded.
            loaded = _load(self.transformers[part], named)
            for name in named:
                targets = {target for target, _ in _spellings(self.transformers[part], name)} & self._targets[part]
                if not targets or not (targets | {name}) & loaded:
                    raise WeightSyncError(f"vllm-omni's transformer did not load {part}.{name}")

    def locate(self, layer: str) -> LoraTarget | None:
        place = self._place(f"{layer}.weight")
        return place[0] if place else None

    def tensor(self, name: str) -> Tensor | None:
        """A view of the engine's memory under the trainer's name, without tensor parallelism."""
        place = self._place(name)
        return memory_of(*place).view(self.layout[name].shape) if place else None

    def read_back(self, name: str, sent: Tensor) -> ReadBack | None:
        place = self._place(name) if self._knows_the_loader else None
        return read_back(*place, sent, self._tensor_rank) if place else None

    def base_checksums(self) -> Mapping[str, int | None]:
        """A trainer need not send its buffers."""
        return {name: value for name, value in super().base_checksums().items() if name in self._required}

    def parameters(self) -> Iterator[Tensor]:
        for transformer in self.transformers.values():
            yield from transformer.parameters()

    def _place(self, name: str) -> tuple[LoraTarget, str] | None:
        """The engine's layer that holds the tensor, and its name for it."""
        part, inner = self.split(name)
        for target, index in _spellings(self.transformers[part], inner):
            if target in self._targets[part]:
                path, _, attribute = target.rpartition(".")
                return LoraTarget(self.transformers[part].get_submodule(path), index), attribute
        return None


def _load(module: Any, tensors: Mapping[str, Tensor]) -> set[str]:
    if hasattr(module, "load_weights"):
        return module.load_weights(tensors.items())
    return tensors.keys() - module.load_state_dict(tensors, strict=False).unexpected_keys


def _spellings(transformer: Any, name: str) -> Iterator[tuple[str, int | None]]:
    """The names that the engine may have for a tensor, each with the tensor's place in a fused layer."""
    if hasattr(transformer, "place_of"):
        yield transformer.place_of(name)
    yield name, None
    for pattern, replacement in RENAMED.items():
        yield re.sub(pattern, replacement, name), None
    for fused, members in FUSED.items():
        for index, member in enumerate(members):
            if f".{member}." in name:
                yield name.replace(f".{member}.", f".{fused}."), index
