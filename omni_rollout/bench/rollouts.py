"""Timing a GRPO group's rollout against the alternatives, interleaved in one run."""

import statistics
from collections import defaultdict
from typing import Any

import ray

from omni_rollout.bench.baselines import DiffusersLoop, StockPipeline
from omni_rollout.bench.contenders import Contender, Ours, alone, awake, baseline
from omni_rollout.bench.work import Work


def measure(work: Work, repeats: int, stock: bool, limit: bool) -> dict[str, Any]:
    ours = Ours(work)
    contenders = [
        baseline("diffusers loop", DiffusersLoop, work),
        ours.contender("omni-rollout, separate calls", ours.separately),
    ]
    if limit:
        contenders += [ours.contender("omni-rollout, generate_group", ours.in_groups), ours.forward_passes_alone()]
    modes, notes = _better_stock_mode(work) if stock else ([], [])
    contenders[1:1] = modes
    return {**work.description, "rows": race(contenders, repeats), "notes": notes}


def measure_exact(work: Work, repeats: int) -> dict[str, Any]:
    """A micro-batch is a group, as in the Qwen-Image recipe."""
    modes = {"the default": Ours(work), f"exact_batch={work.n}": Ours(work, exact_batch=work.n)}
    return {**work.description, "rows": race([x.contender(name, x.separately) for name, x in modes.items()], repeats)}


def race(contenders: list[Contender], repeats: int) -> list[dict[str, Any]]:
    """Each speed is against the first contender's."""
    # One turn warms an actor up for all of its contenders.
    for contender in {each.process: each for each in reversed(contenders)}.values():
        with alone(contender, contenders):
            _turn(contender)
    turns = defaultdict(list)
    for round_number in range(repeats):
        # Rotated, so that nobody always follows the same neighbour.
        start = round_number % len(contenders)
        for contender in contenders[start:] + contenders[:start]:
            with alone(contender, contenders):
                turns[contender.name].append(_turn(contender))
    ray.get([actor.shutdown.remote() for actor in {each.actor for each in contenders if each.in_worker}])

    reference = statistics.median(seconds for seconds, _, _ in turns[contenders[0].name])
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
                "speedup": reference / statistics.median(seconds),
                "peak_mib": max(peaks) // 2**20,
                "returned_kib": returned[0] // 2**10,
            }
        )
    return rows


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
