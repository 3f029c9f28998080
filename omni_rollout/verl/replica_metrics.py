"""The replicas' figures of one training step, under the names that the trainer's logger gets."""

from collections import Counter
from collections.abc import Mapping, Sequence

PREFIX = "omni_rollout/"
SUMMED = ("filler_rows", "late_compiles", "eager_blocks", "truncated", "failed", "restarts")
TIMED = ("sleep_s", "wake_s", "sync_s")
"""The step waits for the slowest replica."""


class ReplicaTotals:
    def __init__(self, fast_steps: str | None) -> None:
        self._fast_steps = fast_steps
        self._before: dict[int, Mapping[str, float]] = {}

    def since_last_step(self, totals: Mapping[int, Mapping[str, float]]) -> dict[str, float]:
        """`totals` has each replica's `get_totals()`, by its rank."""
        done = [_difference(own, self._before.get(rank, {})) for rank, own in totals.items()]
        self._before |= totals
        metrics = {name: _sum(done, name) for name in SUMMED}
        metrics |= {name: max((own[name] for own in done), default=0) for name in TIMED}
        if self._fast_steps:
            metrics[f"{self._fast_steps}_rows"] = _sum(done, "fast_rows")
        if samples := _sum(done, "rollout_samples"):
            metrics["busiest_replica_share"] = max(own["rollout_samples"] for own in done) / samples
        return {PREFIX + name: value for name, value in metrics.items()}


def _difference(now: Mapping[str, float], before: Mapping[str, float]) -> Counter[str]:
    if now.get("restarts") != before.get("restarts"):
        # A new process counts from zero.
        before = {"restarts": before.get("restarts", 0)}
    difference = Counter(now)
    difference.subtract(before)
    return difference


def _sum(done: Sequence[Counter[str]], name: str) -> float:
    return sum(own[name] for own in done)
