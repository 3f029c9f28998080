"""Which weights an engine holds, or a sample was made with, a block at a time.

A diffusion model's is made from checksums of whole tensors, in the trainer's names and the engine's dtype. So fusing
and sharding do not show in it, and a trainer can compute it too.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from omni_rollout.weights.checksums import cast_checksums, checksums_of_terms
from omni_rollout.weights.lora import LoraPair
from omni_rollout.weights.lora_config import LORA_NAME
from omni_rollout.weights.names import WRAPPERS
from omni_rollout.weights.sharded import whole

BLOCK = re.compile(r"[^.]+\.[^.]+(\.\d+(?=\.))?")
"""A transformer's name, then one of its layers or one block of a list."""
DIGEST_LENGTH = 12


@dataclass(frozen=True)
class Fingerprint:
    dtype: str
    base: dict[str, str]
    adapter: dict[str, str]

    @classmethod
    def of(
        cls, dtype: torch.dtype, checksums: Mapping[str, int | None], term_checksums: Iterable[tuple | None]
    ) -> Self:
        adapter = _by_block(filter(None, term_checksums))
        return cls(str(dtype).removeprefix("torch."), _by_block(checksums.items()), adapter)

    @classmethod
    def of_modules(cls, modules: Mapping[str, nn.Module], dtype: torch.dtype) -> Self:
        """Of diffusers' transformers, by their names in the checkpoint. A sharded one needs all of its ranks."""
        from omni_rollout.weights.modules import read_module

        checksums: dict[str, int] = {}
        pairs = []
        for part, module in modules.items():
            state = read_module(module)
            own = {name: x for name, x in (state.base | state.adapter).items() if not LORA_NAME.fullmatch(name)}
            names = [name for name in own if name not in state.buffers]
            sums = cast_checksums((whole(own[name]) for name in names), dtype)
            checksums |= {f"{part}.{WRAPPERS.sub('', name)}": value for name, value in zip(names, sums, strict=True)}
            for down, scale in state.scales.items():
                up = down.replace(".lora_A.", ".lora_B.")
                bias = state.adapter.get(up.removesuffix("weight") + "bias")
                matrices = whole(state.adapter[down]), whole(state.adapter[up])
                layer = f"{part}.{down.partition('.lora_A.')[0]}"
                pairs.append((layer, LoraPair(*matrices, scale, 0, None if bias is None else whole(bias))))
        return cls.of(dtype, checksums, checksums_of_terms(pairs, dtype))

    @classmethod
    def of_ranks(cls, ranks: Sequence["Fingerprint"]) -> Self:
        """A replica's. It is each rank's own wherever they agree."""
        return cls(ranks[0].dtype, _joined([x.base for x in ranks]), _joined([x.adapter for x in ranks]))

    def __str__(self) -> str:
        """A string passes through any trainer's batch. It begins with a digest of the rest, which logs show."""
        blocks = [f"{name}={self.base.get(name, '')}+{self.adapter.get(name, '')}" for name in self.base | self.adapter]
        return " ".join([_digest([self.dtype, *sorted(blocks)], DIGEST_LENGTH), self.dtype, *blocks])

    @classmethod
    def parse(cls, text: str) -> Self:
        """Stored outputs may have one without the digest."""
        blocks = re.findall(r" (\S+)=(\w*)\+(\w*)", text)
        base, adapter = {name: x for name, x, _ in blocks if x}, {name: x for name, _, x in blocks if x}
        dtype = [word for word in text.split() if "=" not in word][-1]
        return cls(dtype, base, adapter)

    def difference(self, trainers: "Fingerprint") -> str | None:
        """Where the rollout's weights first differ from the trainer's."""
        blocks = list(trainers.base | self.base)
        if bases := [name for name in blocks if self.base.get(name) != trainers.base.get(name)]:
            return f"{bases[0]} has other base weights in the rollout{_and_more(bases)}"
        if adapters := [name for name in blocks if self.adapter.get(name) != trainers.adapter.get(name)]:
            ours, theirs = adapters[0] in self.adapter, adapters[0] in trainers.adapter
            what = "another adapter" if ours and theirs else "an adapter only" if ours else "no adapter"
            return f"{adapters[0]} has {what} in the rollout{_and_more(adapters)}"
        return None

    def may_be_merged_from(self, trainers: "Fingerprint") -> bool:
        """A merge changes just the blocks that have an adapter, in a way that no checksum can follow."""
        changed = {name for name in trainers.base if self.base.get(name) != trainers.base[name]}
        return not self.adapter and bool(changed) and changed == trainers.adapter.keys()


def digest_of(fingerprint: str) -> str:
    return fingerprint.partition(" ")[0]


def _by_block(entries: Iterable[tuple]) -> dict[str, str]:
    blocks = defaultdict(list)
    for entry in entries:
        blocks[block[0] if (block := BLOCK.match(entry[0])) else entry[0]].append(entry)
    return {name: _digest(sorted(own)) for name, own in blocks.items()}


def _joined(ranks: Sequence[Mapping[str, str]]) -> dict[str, str]:
    by_block = {name: [rank.get(name, "") for rank in ranks] for rank in ranks for name in rank}
    return {name: own[0] if len(set(own)) == 1 else _digest(own) for name, own in by_block.items()}


def _digest(values: list, length: int = 10) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=length // 2).hexdigest()


def _and_more(blocks: list[str]) -> str:
    return f", and {len(blocks) - 1} more differ" if blocks[1:] else ""
