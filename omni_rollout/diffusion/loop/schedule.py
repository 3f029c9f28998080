"""Which runs take a step now. The oldest go first, so that results come as a stream and rewards can start early."""

from collections.abc import Hashable, Sequence

from omni_rollout.diffusion.loop.running_job import RunningJob
from omni_rollout.diffusion.micro_batcher import held_at_the_window


def choose_steps(runs: Sequence[RunningJob], tokens: int, exact_rows: int | None) -> dict[Hashable, list[RunningJob]]:
    """Runs by their `step_key`, for about that many tokens. `runs` are in the order of their arrival."""
    waiting = held_at_the_window(runs, exact_rows) if exact_rows else set()
    chosen: dict[Hashable, list[RunningJob]] = {}
    for run in (run for run in runs if run not in waiting):
        if chosen and run.step_tokens > tokens:
            tokens = 0
        # A shared step is free, and an exact one must go with the rest of its micro-batch.
        if tokens or run.is_exact or not chosen or (run.shares_step and run.step_key in chosen):
            if run.step_key not in chosen:
                tokens = max(0, tokens - run.step_tokens)
            chosen.setdefault(run.step_key, []).append(run)
    return chosen
