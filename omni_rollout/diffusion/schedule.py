"""Which runs take a step now. The oldest go first, so that results come as a stream and rewards can start early."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from omni_rollout.diffusion.run import Run

MOST_IN_A_STEP = 48
"""Of samples so small that hundreds fit in a pass, which would then all finish at once."""


def choose_steps(
    runs: Sequence[Run], tokens: int, exact_rows: int | None, most: int = MOST_IN_A_STEP
) -> dict[Hashable, list[Run]]:
    """Runs by their `step_key`, for about that many tokens. `runs` are in the order of their arrival."""
    waiting = _waiting_for_company(runs, exact_rows) if exact_rows else set()
    chosen: dict[Hashable, list[Run]] = {}
    for run in (run for run in runs if run not in waiting):
        cost = sum(run.lengths[: run.branches])
        tokens = 0 if chosen and (cost > tokens or len(chosen) >= most) else tokens
        # A shared step is free, and an exact one has the company that it waited for.
        if tokens or run.is_exact or not chosen or (run.shares_step and run.step_key in chosen):
            alike = chosen.setdefault(run.step_key, [])
            tokens = max(0, tokens - cost * (not alike))
            alike.append(run)
    return chosen


def _waiting_for_company(runs: Sequence[Run], rows: int) -> set[Run]:
    """Those in their window that would leave an exact pass part empty, while others like them are on their way."""
    inside: dict[Hashable, list[Run]] = defaultdict(list)
    coming = set()
    for run in (run for run in runs if run.wants_exact):
        if run.is_exact:
            inside[run.model_settings, run.lengths[0]].append(run)
        elif run.sample.position < run.job.plan.window.stop:
            coming.add((run.model_settings, run.lengths[0]))
    return {run for kind in coming for run in inside[kind][len(inside[kind]) // rows * rows :]}
