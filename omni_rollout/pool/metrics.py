"""Counters and latencies, as a flat dict and in Prometheus's format."""

import statistics
import time
from collections import deque
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

COUNTERS = {
    "requests": "Requests that have ended",
    "samples": "Samples delivered",
    "failures": "Requests that did not get all of their samples",
    "calls": "Calls sent",
    "samples_asked": "Samples asked for, over all calls",
    "retries": "Rounds after a request's first",
    "splits": "Failed calls that were halved",
    "timeouts": "Calls that passed the timeout",
    "rerouted": "Calls whose replica was lost",
    "interrupted": "Samples that were interrupted with work to continue from",
    "stale": "Samples begun again for max_staleness",
    "surplus": "Samples that came unasked, twice or late, and were dropped",
    "backfilled": "Samples delivered from the spare engine",
    "deduplicated": "Samples shared with an identical request",
    "repeated_seeds": "Samples whose seed had been used in the same step",
    "truncated": "Samples whose prompt was truncated",
    "weight_updates": "Weight updates applied",
    "replicas_lost": "Replicas that died, froze or held the wrong weights",
    "launch_failures": "Launches of a replica that failed",
}
LATENCY_BUCKETS = tuple(0.01 * 2**power for power in range(20))
RECENT_REQUESTS = 1024


class Metrics(Collector):
    def __init__(self) -> None:
        self._counts = dict.fromkeys(COUNTERS, 0)
        self.gauges: Mapping[str, float] = {}
        """What the owner last read from its replicas."""
        self._latencies: deque[float] = deque(maxlen=RECENT_REQUESTS)
        self._open = 0
        self._busy_seconds = self._busy_since = 0.0
        self.registry = CollectorRegistry()
        self._histogram = Histogram(
            "omni_rollout_request_seconds", "From a request to its end", buckets=LATENCY_BUCKETS, registry=self.registry
        )
        self.registry.register(self)

    def count(self, name: str, amount: int = 1) -> None:
        self._counts[name] += amount

    def begin_request(self) -> float:
        now = time.monotonic()
        if not self._open:
            self._busy_since = now
        self._open += 1
        return now

    def end_request(self, began: float) -> None:
        now = time.monotonic()
        self._open -= 1
        self._busy_seconds += now - self._busy_since
        self._busy_since = now
        self._latencies.append(now - began)
        self._histogram.observe(now - began)
        self.count("requests")

    def as_dict(self) -> dict[str, float]:
        latencies = sorted(self._latencies) or [0.0]
        return {
            **self._counts,
            **self._derived(),
            "latency_mean": statistics.fmean(latencies),
            **{f"latency_p{share}": latencies[len(latencies) * share // 100] for share in (50, 95, 99)},
        }

    def collect(self) -> Iterator[Metric]:
        for name, description in COUNTERS.items():
            yield CounterMetricFamily(f"omni_rollout_{name}", description, self._counts[name])
        for name, value in self._derived().items():
            yield GaugeMetricFamily(f"omni_rollout_{name}", name.replace("_", " "), value)

    def _derived(self) -> dict[str, float]:
        counts = self._counts
        return {
            "open_requests": self._open,
            "samples_per_call": counts["samples_asked"] / max(counts["calls"], 1),
            # Time without a request is the trainer's, and does not count.
            "samples_per_second": counts["samples"] / self._busy_seconds if self._busy_seconds else 0.0,
            **self.gauges,
        }
