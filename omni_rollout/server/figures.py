"""What a replica has done: counts, and a line in the log for each weight update and each rollout phase."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from omni_rollout.api.engine import Ticket
from omni_rollout.weights.report import SyncReport

logger = logging.getLogger(__name__)


@dataclass
class Phase:
    """The samples between two sleeps, updates or idle spells. They all have the same weights."""

    policy_version: int
    counts_before: Counter[str]
    began: float = field(default_factory=time.monotonic)
    seconds: float = 0.0


class Figures:
    def __init__(self, replica_rank: int) -> None:
        self.replica_rank = replica_rank
        self.counts: Counter[str] = Counter()
        self.engine_counters: dict[str, float] = {}
        """As last read, since reading them waits for a step to end."""
        self.update_seconds = 0.0
        self.phase: Phase | None = None

    @contextlib.contextmanager
    def sampling(self, ticket: Ticket) -> Iterator[None]:
        phase = self.phase = self.phase or Phase(ticket.policy_version, self._totals())
        try:
            yield
        finally:
            phase.seconds = time.monotonic() - phase.began

    def count_output(self, output: Any) -> None:
        self.counts[output.stop_reason] += 1
        self.counts["truncated"] += bool(getattr(output, "extra_fields", {}).get("truncated"))

    def count_update(self, report: SyncReport, seconds: float) -> None:
        self.counts["weight_updates"] += 1
        self.update_seconds = seconds
        self._log(
            f"sync: {report['kind']}, version {report['policy_version']}, {report['tensors']} tensors, "
            f"{report['bytes'] / 2**20:.1f} MiB in {seconds:.2f} s, {report['missing']} missing, "
            f"fingerprint {report['fingerprint'][:12]}"
        )

    def log_progress(self, running: int, waiting: int) -> None:
        if self.phase is not None:
            self._log(f"so far: {self._describe(self.phase)}, {running} running, {waiting} waiting")

    def end_phase(self) -> None:
        phase, self.phase = self.phase, None
        if phase is not None:
            self._log(f"rollout: {self._describe(phase)}")

    def _describe(self, phase: Phase) -> str:
        done = self._totals() - phase.counts_before
        batch = f", mean batch {done['forward_rows'] / done['forward_passes']:.1f}" if done["forward_passes"] else ""
        others = ", ".join(f"{done[name]} {name}" for name in ("truncated", "aborted", "failed"))
        return f"{done['completed']} samples in {phase.seconds:.2f} s, version {phase.policy_version}{batch}, {others}"

    def _totals(self) -> Counter[str]:
        return Counter({**self.engine_counters, **self.counts})

    def _log(self, line: str) -> None:
        logger.info("omni_rollout replica %d %s", self.replica_rank, line)


def show_figures() -> None:
    """Print the lines whatever the program's log level is. A trainer's is WARNING."""
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
