"""The pool's copy of the current weights, from which a new replica is brought up to date.

It is on disk, in files that have no name, so it takes no memory and goes with the process however that ends.
"""

import mmap
import tempfile
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from omni_rollout.base.errors import UpdateRefused
from omni_rollout.weights.fingerprint import digest_of
from omni_rollout.weights.report import SyncReport
from omni_rollout.weights.sources import Source
from omni_rollout.weights.update import belongs_to_adapter

EVERY_ADAPTER = "the adapters"


@dataclass(frozen=True)
class Update:
    source: Source | None = None
    """None removes the adapter."""

    @property
    def replaces(self) -> set[str]:
        """The base tensors and the adapters that it leaves nothing of."""
        if self.source is None:
            return {EVERY_ADAPTER}
        adapter = self.source.adapter
        base = {entry.name for entry in self.source.entries if not belongs_to_adapter(entry.name, adapter)}
        if adapter is None:
            return base
        components = adapter.components if len(self.source.held.components) > 1 else None
        return base | ({f"the adapter of {name}" for name in components} if components else {EVERY_ADAPTER})


class WeightStore:
    def __init__(self) -> None:
        self.report: SyncReport | None = None
        """What a replica with the current weights says of them."""
        self.updates = [Update()]
        """Those that still matter, in order."""

    def record(self, update: Update, report: SyncReport) -> None:
        # An update may hold only some tensors, so an older one is kept while any of its own still stands.
        kept, replaced = [update], update.replaces
        for older in reversed(self.updates):
            standing = older.replaces - replaced
            if any(not name.startswith("the adapter") or EVERY_ADAPTER not in replaced for name in standing):
                kept.insert(0, older)
                replaced |= standing
        self.updates, self.report = kept, report


def copy_to_disk(source: Source, folder: str) -> Source:
    offsets, entries = {}, {entry.name: entry for entry in source.entries}
    try:
        file = tempfile.TemporaryFile(dir=folder, buffering=mmap.PAGESIZE)  # noqa: SIM115
        for name in entries:
            offsets[name] = file.seek(-file.tell() % 16, 1)
            file.write(source.fetch(name).cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
    except OSError as error:
        raise UpdateRefused(
            f"the pool cannot keep its copy in {folder}: {error.strerror}", "weight_store_dir"
        ) from None

    def fetch(name: str) -> Tensor:
        """Mapped only while it is in use."""
        entry, skipped = entries[name], offsets[name] % mmap.ALLOCATIONGRANULARITY
        if not entry.nbytes:
            return entry.view(torch.empty(0, dtype=torch.uint8), 0)
        pages = mmap.mmap(file.fileno(), skipped + entry.nbytes, offset=offsets[name] - skipped)
        return entry.view(torch.frombuffer(pages, dtype=torch.uint8), skipped)

    return replace(source, fetch=fetch)


def fingerprint_of(report: SyncReport) -> str:
    """Tensors that were never loaded hold anything, and the server does not sample from them."""
    return "incomplete" if report["missing"] else digest_of(report["fingerprint"])
