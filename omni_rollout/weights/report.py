"""What a weight update returns."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, cast

from omni_rollout.base.errors import TransferFailed, UpdateRefused, WeightSyncError
from omni_rollout.base.validation import read_integer
from omni_rollout.weights.fingerprint import Fingerprint


class RankReport(TypedDict):
    """A worker's answer to an update that it took. Messages are dicts, which both engines' RPCs carry as they are."""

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


class SyncReport(RankReport):
    policy_version: int


class RankFailure(TypedDict):
    error: str
    in_transfer: bool
    unchanged: bool
    """Whether the weights are as they were."""


def read_version(version: Any, field: str = "version") -> int | None:
    return None if version is None else read_integer(version, field, -(2**62), 2**62)


def raise_failures(answers: Sequence[RankReport | RankFailure | None]) -> None:
    """None is from a rank that has only checked the update, and found no fault."""
    failures = {rank: cast(RankFailure, answer) for rank, answer in enumerate(answers) if answer and "error" in answer}
    if not failures:
        return
    is_unchanged = all(failures[rank]["unchanged"] if rank in failures else not x for rank, x in enumerate(answers))
    # A rank that refuses an update can spoil the others' transfer.
    rank = min(failures, key=lambda rank: failures[rank]["in_transfer"])
    message = failures[rank]["error"] + (f" (on rank {rank})" if len(answers) > 1 else "")
    if failures[rank]["in_transfer"]:
        raise TransferFailed(message, changed_nothing=is_unchanged)
    raise (UpdateRefused if is_unchanged else WeightSyncError)(message)


def combine_reports(answers: Sequence[RankReport | RankFailure], policy_version: int) -> SyncReport:
    raise_failures(answers)
    reports = cast(Sequence[RankReport], answers)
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
