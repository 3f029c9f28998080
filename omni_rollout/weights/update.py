"""One update on a worker, from its first bucket to its last."""

from typing import Any, Literal

from torch import Tensor

from omni_rollout.base.errors import TransferFailed, WeightSyncError
from omni_rollout.weights.checksums import check_arrival
from omni_rollout.weights.delta import PART, IncomingDelta
from omni_rollout.weights.loader import WeightLoader
from omni_rollout.weights.lora_config import LORA_NAME, LoraSettings
from omni_rollout.weights.manifest import Manifest
from omni_rollout.weights.report import RankReport


class IncomingUpdate:
    """Base tensors are written as they come. An adapter's are kept until all are there."""

    def __init__(self, loader: WeightLoader, adapter: LoraSettings | None, manifest: Manifest | None = None) -> None:
        self._loader, self._settings, self._manifest = loader, adapter, manifest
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

    @classmethod
    def from_verl(cls, loader: WeightLoader, peft_config: dict[str, Any] | None) -> "IncomingUpdate":
        update = cls(loader, None)
        # Only now, since even an update that is refused ends a run of deltas.
        update._settings = None if peft_config is None else LoraSettings.read(peft_config)
        return update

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

    def finish(self) -> RankReport:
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

    def _finish_delta(self) -> RankReport:
        if self._delta is not None:
            for tensors in self._delta.finish():
                self._written |= self._loader.load(tensors)
        loaded = self._loader.loaded
        loaded.trust(self._written)
        loaded.last_delta = loaded.changes
        return report_of(self._loader, "full", self._buckets)

    def _is_adapters(self, name: str) -> bool:
        return belongs_to_adapter(name, self._settings)


def belongs_to_adapter(name: str, adapter: LoraSettings | None) -> bool:
    """With `scales`, an update was read off a module, and may hold base tensors too."""
    if adapter is None or adapter.scales is None:
        return adapter is not None
    return bool(LORA_NAME.fullmatch(name)) or "modules_to_save." in name


def report_of(loader: WeightLoader, kind: Literal["full", "lora"], buckets: list[list[int]]) -> RankReport:
    return {
        "kind": kind,
        "tensors": sum(map(len, buckets)),
        "bytes": sum(map(sum, buckets)),
        "buckets": sum(map(bool, buckets)),
        "missing": len(loader.loaded.untrusted),
        "unchecked": len(loader.loaded.unchecked),
        "fingerprint": loader.fingerprint(),
    }
