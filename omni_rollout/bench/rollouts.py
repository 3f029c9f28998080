"""Timing a GRPO group's rollout against the alternatives, interleaved in one run."""

import statistics
from collections import defaultdict
from typing import Any

import ray

from omni_rollout.bench.baselines import DiffusersLoop, StockPipeline
from omni_rollout.bench.contenders import Contender, Ours, alone, awake, baseline
from omni_rollout.bench.work import Work


def measure(work: Work, repeats: int, stock: bool = True) -> dict[str, Any]:
    ours = Ours(work)
    notes: list[str] = []
    contenders = [baseline("diffusers loop", DiffusersLoop, work), *ours.contenders()]
    # One turn warms an actor up for all of its contenders.
    for contender in contenders[:2]:
        _turn(contender)
    if stock:
        modes, notes = _better_stock_mode(work)
        contenders[1:1] = modes

    turns = defaultdict(list)
    for round_number in range(repeats):
        # Rotated, so that nobody always follows the same neighbour.
        first = round_number % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            with alone(contender, contenders):
                turns[contender.name].append(_turn(contender))
    ray.get(ours.actor.shutdown.remote())

    diffusers = statistics.median(seconds for seconds, _, _ in turns[contenders[0].name])
    rows = []
    for contender in contenders:
        seconds, returned, peaks = zip(*turns[contender.name], strict=True)
        rows.append(
            {
                "contender": contender.name,
                "same_samples": contender.same_samples,
                "median_s": statistics.median(seconds),
                "min_s": min(seconds),
                "max_s": max(seconds),
                "speedup": diffusers / statistics.median(seconds),
                "peak_mib": max(peaks) // 2**20,
                "returned_kib": returned[0] // 2**10,
            }
        )
    return {**work.description, "rows": rows, "notes": notes}


def _turn(contender: Contender) -> tuple[float, int, int]:
    with awake(contender.actor):
        contender.ask("reset_peak_memory")
        return *contender.run(), contender.ask("peak_memory")


def _better_stock_mode(work: Work) -> tuple[list[Contender], list[str]]:
    """Keep the mode that is faster in a warm-up turn. Upstream has a step mode for few models."""
    timed, notes = [], []
    for mode in ("request", "step"):
        try:
            contender = baseline(f"vllm-omni stock, {mode} mode", StockPipeline, work, mode == "step")
            timed.append((_turn(contender)[0], contender))
        except ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", error)).strip().splitlines()[-1]
            notes.append(f"vllm-omni's stock pipeline did not run in {mode} mode: {cause:.300}")
    timed.sort(key=lambda pair: pair[0])
    for seconds, slower in timed[1:]:
        notes.append(f"{slower.name} was the slower one, at {seconds:.2f} s")
        ray.kill(slower.actor)
    return [contender for _, contender in timed[:1]], notes
