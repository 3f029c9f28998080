"""When results arrive, and what that gains beside a scorer that takes time."""

import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

from omni_rollout.bench.contenders import Ours, awake
from omni_rollout.bench.work import Work

SCORING_SHARE = 0.8
"""The scorer's time for a sample, over the engine's. It sleeps, as one on another device would seem to."""


def measure(work: Work, repeats: int) -> dict[str, Any]:
    ours, turns = Ours(work), defaultdict(list)
    scoring = SCORING_SHARE * _turn(ours, False, 0)[1] / (work.n * len(work.prompts))
    for _ in range(repeats):
        for name, together in (("oldest first", False), ("all together", True)):
            turns[name].append(_turn(ours, together, scoring))
    ray.get(ours.actor.shutdown.remote())
    columns = "first_s", "last_s", "scored_s"
    rows = [
        {"order": name, **dict(zip(columns, map(statistics.median, zip(*own, strict=True)), strict=True))}
        for name, own in turns.items()
    ]
    return {**work.description, "rows": rows, "notes": [f"The scorer takes {1000 * scoring:.0f} ms for a sample."]}


def _turn(ours: Ours, together: bool, scoring: float) -> tuple[float, float, float]:
    """When the first sample and the last arrive, and when the last has been scored."""
    with awake(ours.actor):
        ray.get(ours.actor.__ray_call__.remote(_admit_everything, together))
        ray.get(ours.actor.collective_rpc.remote("step_all_together", args=(together,)))
        began, arrivals = time.perf_counter(), []
        with ThreadPoolExecutor(1) as scorer:
            pending = ours.submit_separately()
            while pending:
                done, pending = ray.wait(pending)
                ray.get(done)
                arrivals.append(time.perf_counter() - began)
                scorer.submit(time.sleep, scoring)
        return arrivals[0], arrivals[-1], time.perf_counter() - began


def _admit_everything(server: Any, everything: bool) -> None:
    server._supervisor.gate.capacity = server._supervisor.engine.capacity * (1000 if everything else 1)
