"""What a replica has done: counts, and a line in the log for each weight update, rollout and validation."""

import contextlib
import json
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from omni_rollout.api.engine import Admission, Job
from omni_rollout.server.gate import OpenRequest
from omni_rollout.weights.fingerprint import digest_of
from omni_rollout.weights.report import SyncReport

logger = logging.getLogger("omni_rollout.server.figures")
"""Under the name that the manual gives."""

STATS_VARIABLE = "OMNI_ROLLOUT_STATS"
"""Names a file to which each of a trainer's replicas adds its figures."""
OUTCOMES = ("truncated", "aborted", "failed")
OPTIONAL_COUNTERS = ("filler_rows", "fast_rows", "late_compiles", "eager_blocks")
"""Only an engine that is exact, has `fast_steps` or is compiled has these."""


@dataclass
class Phase:
    """The samples of training, or of validation, between two sleeps, updates or idle spells."""

    policy_version: int
    counters_before: Counter[str]
    counts: Counter[str] = field(default_factory=Counter)
    steps: set[int] = field(default_factory=set)
    prompts: set[Hashable] = field(default_factory=set)
    began: float = field(default_factory=time.monotonic)
    seconds: float = 0.0


class StatsLogger:
    def __init__(self, replica_rank: int) -> None:
        self.replica_rank = replica_rank
        self.counts: Counter[str] = Counter()
        self.engine_counters: dict[str, float] = {}
        """As last read, since reading them waits for a step to end."""
        self.update_seconds = 0.0
        self._seconds: dict[str, float] = defaultdict(float)
        self.phases: dict[str, Phase] = {}
        """By `OpenRequest.purpose`. An asynchronous trainer has both at once."""
        self._last_step: int | None = None

    @contextlib.contextmanager
    def sampling(self, call: OpenRequest, job: Job, admission: Admission) -> Iterator[None]:
        if (phase := self.phases.get(call.purpose)) is None:
            phase = self.phases[call.purpose] = Phase(admission.policy_version, Counter(self.engine_counters))
        # verl-omni's validation names no step, and follows the last one.
        self._last_step = next((x for x in (call.step, admission.global_steps, self._last_step) if x is not None), None)
        phase.steps.update([] if self._last_step is None else [self._last_step])
        phase.prompts.add(job.prompt_key)
        try:
            yield
        finally:
            phase.seconds = time.monotonic() - phase.began

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds[name] += time.monotonic() - started

    def totals(self) -> dict[str, float]:
        return {**self.engine_counters, **self.counts, **self._seconds}

    def count(self, call: OpenRequest, **outcomes: int) -> None:
        self.counts.update(outcomes)
        if call.purpose in self.phases:
            self.phases[call.purpose].counts.update(outcomes)

    def count_output(self, call: OpenRequest, output: Any) -> None:
        is_truncated = bool(getattr(output, "extra_fields", {}).get("truncated"))
        self.count(call, **{output.stop_reason: 1}, truncated=int(is_truncated))
        if output.stop_reason != "aborted":
            self.counts[f"{call.purpose}_samples"] += 1

    def count_update(self, report: SyncReport, seconds: float) -> None:
        self.counts["weight_updates"] += 1
        self.update_seconds = seconds
        self._seconds["sync_s"] += seconds
        digest = digest_of(report["fingerprint"])
        line = (
            f"{report['kind']}, version {report['policy_version']}, {report['tensors']} tensors, "
            f"{report['bytes'] / 2**20:.1f} MiB in {seconds:.2f} s, {report['missing']} missing, "
            f"fingerprint {digest}"
        )
        self._log("sync", line, kind=report["kind"], version=report["policy_version"], fingerprint=digest)

    def log_progress(self, running: int, waiting: int) -> None:
        for phase in self.phases.values():
            self._log("so far", f"{self._describe(phase)}, {running} running, {waiting} waiting")

    def end_phases(self, *purposes: str) -> None:
        """By default, all."""
        for purpose in [name for name in self.phases if name in purposes or not purposes]:
            phase = self.phases.pop(purpose)
            self._log(purpose, self._describe(phase), **self._done(phase), prompts=len(phase.prompts))

    def _done(self, phase: Phase) -> Counter[str]:
        done = Counter(self.engine_counters)
        done.subtract(phase.counters_before)
        done.update(phase.counts)
        return done

    def _describe(self, phase: Phase) -> str:
        done, steps = self._done(phase), sorted(phase.steps)
        parts = [
            f"{done['completed']} samples in {phase.seconds:.2f} s",
            f"version {phase.policy_version}",
            done["forward_passes"] and f"mean batch {done['forward_rows'] / done['forward_passes']:.1f}",
            *(f"{done[name]} {name}" for name in OUTCOMES),
            steps and (f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"),
            f"{len(phase.prompts)} prompts",
            *(f"{done[name]} {name.replace('_', ' ')}" for name in OPTIONAL_COUNTERS if name in done),
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    def _log(self, event: str, line: str, **values: Any) -> None:
        figures = {"replica": self.replica_rank, "event": event, **values}
        logger.info("omni_rollout replica %d %s: %s", self.replica_rank, event, line, extra={"figures": figures})


class _AsJson(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(vars(record)["figures"])


def show_stats(copy_to: str | None = None) -> None:
    """Print the lines whatever the program's log level is, as a trainer's is WARNING. The copy is in JSON Lines."""
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        if copy_to:
            (handler := logging.FileHandler(copy_to)).setFormatter(_AsJson())
            logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
