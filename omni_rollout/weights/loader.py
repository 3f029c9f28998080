"""The weights that a trainer may change, and the proof that it changed them."""

import abc
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch import distributed as dist

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.weights.adapter import LoraLayer, read_adapter, refuse_unchanged_base
from omni_rollout.weights.checksums import (
    cast_checksums,
    check_arrival,
    checked_checksums,
    checksums_of_terms,
)
from omni_rollout.weights.fingerprint import Fingerprint
from omni_rollout.weights.loaded import AdaptedLayer, Loaded
from omni_rollout.weights.lora import LoraPair, make_pair, set_pairs
from omni_rollout.weights.lora_config import LORA_NAME, LoraSettings, changes_base
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.names import ModelNames
from omni_rollout.weights.read_back import check_installed
from omni_rollout.weights.shards import ReadBack


class WeightLoader(ModelNames):
    """Names are the trainer's. A subclass knows how an engine's model lays them out."""

    architecture = ""
    components: Sequence[str] = ()
    keeps_adapter_dtype = False
    """Otherwise an adapter is cast to the base's dtype, in which it is faster."""
    reads_back_whole = False
    """Whether `read_back` gives every tensor whole."""
    tensor_group: Any = None
    """The process group of the ranks that share the tensors, if there are several."""

    def __init__(self, layout: Mapping[str, Tensor], dtype: torch.dtype, awaited: Iterable[str] = ()) -> None:
        self.layout, self.dtype, self.loaded = layout, dtype, Loaded(set(awaited))
        self._fingerprinted = -1, ""

    @abc.abstractmethod
    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy known, well-shaped tensors into the model. Raise, naming it, if one did not go in."""

    @abc.abstractmethod
    def parameters(self) -> Iterable[Tensor]: ...

    @abc.abstractmethod
    def read_back(self, name: str, sent: Tensor) -> ReadBack | None:
        """None where it is not known how the engine's loader stores the tensor."""

    def base_checksums(self) -> Mapping[str, int | None]:
        """For the fingerprint."""
        return {name: held.checksum for name, held in self.loaded.base.items()}

    def stored(self, names: set[str]) -> Iterable[dict[str, Tensor]]:
        """These tensors as the checkpoint has them, in buckets. By default, none can be had."""
        return ()

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters())).device

    @property
    def pairs(self) -> list[tuple[str, LoraPair]]:
        """The adapter, by the trainer's names of its layers."""
        return [(each.name, each.pair) for each in self.loaded.adapter]

    def describe(self) -> HeldWeights:
        needed = map(self.whole, (*self.loaded.untrusted, *self.loaded.replaced))
        return HeldWeights(
            architecture=self.architecture,
            dtype=str(self.dtype).removeprefix("torch."),
            device_type=self.device.type,
            components=list(self.components),
            checksums={name: held.checksum for name, held in self.loaded.base.items()} | dict.fromkeys(needed),
        )

    def held_whole(self, name: str) -> Tensor:
        """A copy of a tensor that can be read back, in the trainer's layout. Every rank must ask for it."""
        like = self.layout[name]
        held, due = cast(ReadBack, self.read_back(name, like))
        if held.is_meta:
            # The engine leaves it out.
            return torch.zeros(like.shape, dtype=self.dtype, device=self.device)
        if due.numel() == like.numel():
            return held.reshape(like.shape).clone()
        places = torch.arange(like.numel(), dtype=torch.int32, device=held.device).view(like.shape)
        whole = held.new_full(like.shape, -math.inf)
        whole.view(-1)[cast(ReadBack, self.read_back(name, places)).due.flatten()] = held.flatten()
        # Not a sum, since several ranks may hold the same shard.
        dist.all_reduce(whole, dist.ReduceOp.MAX, self.tensor_group)
        return whole

    def on_any_rank(self, is_true: bool) -> bool:
        flag = torch.tensor(int(is_true), device=self.device)
        if self.tensor_group is not None:
            dist.all_reduce(flag, dist.ReduceOp.MAX, self.tensor_group)
        return bool(flag)

    def check_adapter(self, tensors: Mapping[str, Tensor], settings: LoraSettings) -> list[LoraLayer]:
        layers = read_adapter(self, tensors, settings)
        is_checkpoints = (self.loaded[f"{layer.name}.weight"].is_checkpoints for layer in layers)
        if changes_base(settings.init_lora_weights) and any(is_checkpoints):
            refuse_unchanged_base(settings)
        return layers

    def load(self, bucket: Mapping[str, Tensor], checksums: Mapping[str, int] | None = None) -> set[str]:
        """Write one bucket. Its names stay untrusted until the caller has seen the update end.

        `checksums` are a manifest's. Values that do not have them raise `TransferFailed`.
        """
        names = self.check_base(bucket)
        tensors = {sent: tensor.to(self.device) for sent, tensor in bucket.items()}
        if checksums is None:
            checksums = checked_checksums(tensors.items(), self.dtype)
        elif not (self.reads_back_whole and self.loaded.dirty):
            # Once the old weights are lost, reading back finds the same faults.
            check_arrival(tensors, checksums, self.dtype)
        return self._write_checked(tensors, names, checksums)

    def load_stored(self, names: set[str]) -> None:
        """Those of them that the checkpoint has."""
        for bucket in self.stored(names):
            tensors = {name: tensor.to(self.device) for name, tensor in bucket.items()}
            checksums = dict(zip(tensors, cast_checksums(tensors.values(), self.dtype), strict=True))
            self.loaded.trust(self._write_checked(tensors, self.check_base(tensors), checksums))
            for name, value in checksums.items():
                self.loaded.note(name, checkpoints_checksum=value)

    def set_adapter(self, tensors: Mapping[str, Tensor], settings: LoraSettings | None) -> None:
        """Replace the adapter, or with no settings remove it. One that does not fit raises, and changes nothing.

        Tensors that are not a LoRA's, as from PEFT's `modules_to_save`, replace the base's while the adapter lasts.
        """
        tensors = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        own = {name: tensor for name, tensor in tensors.items() if not LORA_NAME.fullmatch(name)}
        layers = self.check_adapter(tensors, settings) if settings else []
        own_names, checksums = self.check_base(own), checked_checksums(tensors.items(), self.dtype)
        adapted = self._adapted(layers, bool(settings and settings.float32))

        def is_leaving(name: str) -> bool:
            return not (settings and settings.components) or self.split(name)[0] in (settings.components or ())

        self.loaded.changes += 1
        self._put_back(filter(is_leaving, self.loaded.replaced), own_names.values())
        before = {name: self.loaded[name] for name in own_names.values()}
        self.loaded.trust(self._write_checked(own, own_names, checksums))
        for name, held in before.items():
            origin = "the checkpoint's" if held.is_checkpoints else "an update's"
            self.loaded.note(name, replaced=held.replaced or origin)
        # Under an adapter the base is frozen, so whatever a trainer has not sent of it is the checkpoint's.
        if settings is not None:
            self.load_stored(set(self.loaded.awaited))
        previous = self.loaded.adapter
        kept = [each for each in previous if not is_leaving(each.name)]
        self._install(sorted([*kept, *adapted], key=lambda each: each.name))
        try:
            check_installed(layers)
        except WeightSyncError:
            # A later update of the base alone must not put the wrong adapter to work.
            self._install(previous)
            raise

    def move_adapter(self, device: torch.device) -> None:
        """For sleep, since an adapter is not among a model's parameters."""

        def moved(pair: LoraPair) -> LoraPair:
            tensors: dict[str, Any] = {name: tensor.to(device) for name, tensor in pair.tensors.items()}
            return replace(pair, **tensors)

        self._install([each._replace(pair=moved(each.pair)) for each in self.loaded.adapter])

    def fingerprint(self) -> str:
        """Of the base weights and the adapter. An update's report and each diffusion output carry it."""
        if self._fingerprinted[0] != self.loaded.changes:
            pairs = (each.checksums for each in self.loaded.adapter)
            self._fingerprinted = self.loaded.changes, str(Fingerprint.of(self.dtype, self.base_checksums(), pairs))
        return self._fingerprinted[1]

    def _write_checked(
        self, tensors: Mapping[str, Tensor], names: Mapping[str, str], checksums: Mapping[str, int]
    ) -> set[str]:
        if written := {piece for name in names.values() for piece in self.pieces(name)}:
            self.loaded.begin_writing(written)
            for sent, name in names.items():
                # A piece's checksum is not its whole's, so a sender that has the whole will send it again.
                self.loaded.note(self.whole(name), checksum=checksums[sent], replaced=None)
            self.write({names[sent]: tensor for sent, tensor in tensors.items()})
            self._check_written(tensors, names, checksums)
        return written

    def _check_written(
        self, tensors: Mapping[str, Tensor], names: Mapping[str, str], checksums: Mapping[str, int]
    ) -> None:
        pairs = {}
        for sent, name in names.items():
            if (pair := self.read_back(name, tensors[sent])) is None:
                self.loaded.unchecked.add(self.whole(name))
            else:
                pairs[sent] = pair
        shards = {sent: pair.due for sent, pair in pairs.items() if pair.due is not tensors[sent]}
        due = {**checksums, **dict(zip(shards, cast_checksums(shards.values(), self.dtype), strict=True))}
        for sent, found in zip(pairs, cast_checksums((x.held for x in pairs.values()), self.dtype), strict=True):
            if found != due[sent]:
                check_arrival(tensors, checksums, self.dtype)
                raise WeightSyncError(f"{sent} arrived whole, and the engine's loader stored other values for it")

    def _adapted(self, layers: list[LoraLayer], in_float32: bool) -> list[AdaptedLayer]:
        dtype = (torch.float32 if in_float32 else self.dtype) if self.keeps_adapter_dtype else None
        sums = checksums_of_terms([(x.name, LoraPair(x.down, x.up, x.scale, 0, x.bias)) for x in layers], self.dtype)
        return [
            AdaptedLayer(x.name, x.target.layer, make_pair(x.target, x.down, x.up, x.scale, x.bias, dtype), own)
            for x, own in zip(layers, sums, strict=True)
        ]

    def _put_back(self, names: Iterable[str], replaced_again: Collection[str]) -> None:
        """What the last adapter replaced. A value that the checkpoint does not have must be sent again."""
        leaving = {name: self.loaded[name].replaced for name in names if name not in replaced_again}
        for name in leaving:
            self.loaded.note(name, replaced=None)
            self.loaded.dirty.update(self.pieces(name))
        self.load_stored({name for name, origin in leaving.items() if origin == "the checkpoint's"})

    def _install(self, adapter: list[AdaptedLayer]) -> None:
        before, pairs = {each.layer for each in self.loaded.adapter}, defaultdict(list)
        for each in adapter:
            pairs[each.layer].append(each.pair)
        for layer in before | pairs.keys():
            set_pairs(layer, pairs[layer])
        self.loaded.adapter = adapter
