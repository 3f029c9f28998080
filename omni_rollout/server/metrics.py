"""A replica's `/metrics`, in Prometheus's format. It never waits for the engine."""

from collections.abc import Iterator

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from omni_rollout.server.lifecycle import State
from omni_rollout.server.supervisor import Supervisor

PREFIX = "omni_rollout_replica_"
COUNTERS = {
    "completed": "Samples that were finished",
    "aborted": "Samples that were interrupted",
    "failed": "Samples that raised",
    "truncated": "Samples whose prompt was truncated",
    "weight_updates": "Weight updates applied",
}


class ReplicaMetrics(Collector):
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def collect(self) -> Iterator[Metric]:
        gate, life, stats = self._supervisor.gate, self._supervisor.life, self._supervisor.stats
        for name, description in COUNTERS.items():
            yield CounterMetricFamily(PREFIX + name, description, stats.counts[name])
        gauges = {
            "running": gate.running,
            "waiting": gate.waiting,
            "policy_version": life.policy_version,
            "last_update_seconds": stats.update_seconds,
            **{f"engine_{name}": value for name, value in stats.engine_counters.items()},
        }
        for name, value in gauges.items():
            yield GaugeMetricFamily(PREFIX + name, name.replace("_", " "), value)
        states = GaugeMetricFamily(PREFIX + "state", "1 for the state that it is in", labels=["state"])
        for state in State:
            states.add_metric([state.value], state is life.state)
        yield states


def with_metrics(app: FastAPI, supervisor: Supervisor) -> FastAPI:
    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(ReplicaMetrics(supervisor)), media_type=CONTENT_TYPE_LATEST)

    return app
