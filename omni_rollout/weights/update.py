"""One update on a worker, from its first bucket to its last."""

from functools import cached_property
from typing import Any

from torch import Tensor

from omni_rollout.base.errors import TransferFailed, WeightSyncError
from omni_rollout.weights.checksums import check_arrival
from omni_rollout.weights.delta import PART, IncomingDelta
from omni_rollout.weights.loader import WeightLoader
from omni_rollout.weights.lora_config import LORA_NAME, LoraSettings
from omni_rollout.weights.manifest import Manifest


class IncomingUpdate:
    """Base tensors are written as they come. An adapter's are kept until all are there."""

    def __init__(
        self, loader: WeightLoader, peft_config: dict[str, Any] | None, manifest: Manifest | None = None
    ) -> None:
        self._loader, self._peft_config, self._manifest = loader, peft_config, manifest
        self._checksums = {entry.name: entry.checksum for entry in manifest.entries} if manifest else None
        self._awaited = set(self._checksums or ())
        self._adapter: dict[str, Tensor] = {}
        self._written: set[str] = set()
        self._buckets: list[list[int]] = []
        self._delta: IncomingDelta | None = None
        self._follows_a_delta = loader.loaded.last_delta == loader.loaded.changes
        if manifest is None:
            # verl's trainer takes the next delta from these weights, whether or not they arrive.
            loader.loaded.last_delta = None

    @cached_property
    def _settings(self) -> LoraSettings | None:
        return None if self._peft_config is None else LoraSettings.read(self._peft_config)

    def check(self) -> None:
        """All that a manifest can tell. verl's sender has none, so its buckets are checked one by one."""
        if self._manifest is not None:
            tensors = self._manifest.placeholders()
            if self._settings is not None:
                self._loader.check_adapter(tensors, self._settings)
                tensors = {name: tensor for name, tensor in tensors.items() if not LORA_NAME.fullmatch(name)}
            self._loader.check_base(tensors)

    def take(self, bucket: dict[str, Tensor]) -> None:
        if self._delta is None and self._manifest is None and any(map(PART.fullmatch, bucket)):
            self._delta = IncomingDelta(self._loader, self._follows_a_delta and not self._written)
        if self._delta is not None:
            self._buckets.append([tensor.nbytes for tensor in bucket.values()])
            for tensors in self._delta.take(bucket):
                self._written |= self._loader.load(tensors)
            return
        adapter = {name: x.to(self._loader.device, copy=True) for name, x in bucket.items() if self._is_adapters(name)}
        base = {name: tensor for name, tensor in bucket.items() if name not in adapter}
        if self._checksums is not None:
            if unexpected := bucket.keys() - self._awaited:
                raise TransferFailed(f"{min(unexpected)} arrived twice, or was never announced")
            self._awaited -= bucket.keys()
            check_arrival(adapter, self._checksums, self._loader.dtype)
        self._buckets.append([tensor.nbytes for tensor in bucket.values()])
        self._adapter |= adapter
        self._written |= self._loader.load(base, self._checksums)

    def finish(self) -> dict[str, Any]:
        is_empty = not any(self._buckets) and self._manifest is None
        # A delta of weights that have not changed has no tensors.
        if self._delta is not None or (is_empty and self._follows_a_delta):
            return self._finish_delta()
        if is_empty:
            raise WeightSyncError("the update held no tensors")
        if self._awaited:
            raise TransferFailed(f"{len(self._awaited)} announced tensors never arrived, such as {min(self._awaited)}")
        if self._settings is not None:
            self._loader.set_adapter(self._adapter, self._settings)
        self._loader.loaded.trust(self._written)
        return report_of(self._loader, "full" if self._written and not self._adapter else "lora", self._buckets)

    def _finish_delta(self) -> dict[str, Any]:
        for tensors in self._delta.finish() if self._delta else ():
            self._written |= self._loader.load(tensors)
        loaded = self._loader.loaded
        loaded.trust(self._written)
        loaded.last_delta = loaded.changes
        return report_of(self._loader, "full", self._buckets)

    def _is_adapters(self, name: str) -> bool:
        return belongs_to_adapter(name, self._peft_config if self._settings else None)


def belongs_to_adapter(name: str, peft_config: dict[str, Any] | None) -> bool:
    """With `scales`, an update was read off a module, and may hold base tensors too."""
    if peft_config is None or peft_config.get("scales") is None:
        return peft_config is not None
    return bool(LORA_NAME.fullmatch(name)) or "modules_to_save." in name


def report_of(loader: WeightLoader, kind: str, buckets: list[list[int]]) -> dict[str, Any]:
    return {
        "kind": kind,
        "tensors": sum(map(len, buckets)),
        "bytes": sum(map(sum, buckets)),
        "buckets": sum(map(bool, buckets)),
        "missing": len(loader.loaded.untrusted),
        "unchecked": len(loader.loaded.unchecked),
        "fingerprint": loader.fingerprint(),
    }
