"""What a weight update returns."""

from typing import Any, Literal, TypedDict

from omni_rollout.base.errors import TransferFailed, UpdateRefused, WeightSyncError
from omni_rollout.base.validation import read_integer
from omni_rollout.weights.fingerprint import Fingerprint


class SyncReport(TypedDict):
    kind: Literal["full", "lora"]
    tensors: int
    bytes: int
    buckets: int
    missing: int
    """Tensors that a dummy load or a failed update has left without a trusted value."""
    unchecked: int
    """Base tensors that were written, by this update or before, and could not be read back from the engine's memory."""
    fingerprint: str
    """Of the base weights and the adapter, as in a diffusion output's `weights_fingerprint`."""
    policy_version: int


def read_version(version: Any, field: str = "version") -> int | None:
    return None if version is None else read_integer(version, field, -(2**62), 2**62)


def combine_reports(reports: list[dict[str, Any]], policy_version: int) -> SyncReport:
    is_unchanged = all(report.get("unchanged") for report in reports)
    # A rank that refuses an update can spoil the others' transfer.
    for rank, report in sorted(enumerate(reports), key=lambda pair: bool(pair[1].get("in_transfer"))):
        if report.get("error"):
            message = report["error"] + (f" (on rank {rank})" if len(reports) > 1 else "")
            if report["in_transfer"]:
                raise TransferFailed(message, changed_nothing=is_unchanged)
            raise (UpdateRefused if is_unchanged else WeightSyncError)(message)
    if len({(report["kind"], report["tensors"], report["bytes"]) for report in reports}) > 1:
        raise WeightSyncError(f"the ranks were sent different updates: {reports}")
    first = reports[0]
    return SyncReport(
        kind=first["kind"],
        tensors=first["tensors"],
        bytes=first["bytes"],
        buckets=first["buckets"],
        missing=max(report["missing"] for report in reports),
        unchecked=max(report["unchecked"] for report in reports),
        fingerprint=str(Fingerprint.of_ranks([Fingerprint.parse(report["fingerprint"]) for report in reports])),
        policy_version=policy_version,
    )
