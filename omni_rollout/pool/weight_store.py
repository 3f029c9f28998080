"""The pool's copy of the current weights, from which a new replica is brought up to date."""

from dataclasses import dataclass
from typing import Any

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.pool.replica import Replica
from omni_rollout.weights.report import SyncReport


@dataclass(frozen=True)
class Update:
    """Base weights, an adapter, or with no tensors the removal of the adapter."""

    tensors: Any = None
    names: frozenset[str] = frozenset()
    peft_config: dict[str, Any] | None = None

    @property
    def is_base(self) -> bool:
        return bool(self.names) and self.peft_config is None

    async def apply(self, replica: Replica, version: int) -> SyncReport:
        if not self.names:
            return await replica.ask("remove_lora", version)
        return await replica.ask("update_weights", self.tensors, self.peft_config, version)


class WeightStore:
    def __init__(self) -> None:
        self.report: SyncReport | None = None
        """What a replica with the current weights says of them."""
        self._base: list[Update] = []
        self._adapter = Update()

    def record(self, update: Update, report: SyncReport) -> None:
        self.report = report
        if not update.is_base:
            self._adapter = update
            return
        # An update may hold only some tensors, so an older one is kept while any of its own still stands.
        kept, covered = [update], set(update.names)
        for older in reversed(self._base):
            if not older.names <= covered:
                kept.insert(0, older)
                covered |= older.names
        self._base = kept

    async def restore(self, replica: Replica, version: int) -> SyncReport:
        """Give the replica the current weights and version, and read back that it has them."""
        for update in [*self._base, self._adapter]:
            report = await update.apply(replica, version)
        self.report = self.report or report
        if fingerprint_of(report) != fingerprint_of(self.report):
            theirs, ours = fingerprint_of(report), fingerprint_of(self.report)
            raise WeightSyncError(f"replica {replica.rank} holds other weights ({theirs}) than the pool ({ours})")
        return report


def fingerprint_of(report: SyncReport) -> str:
    """Tensors that were never loaded hold anything, and the server does not sample from them."""
    return "incomplete" if report["missing"] else report["fingerprint"]
