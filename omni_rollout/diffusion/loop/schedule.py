"""Which runs take a step now. The oldest go first, so that results come as a stream and rewards can start early."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from omni_rollout.diffusion.loop.running_job import RunningJob


def choose_steps(runs: Sequence[RunningJob], tokens: int, exact_rows: int | None) -> dict[Hashable, list[RunningJob]]:
    """Runs by their `step_key`, for about that many tokens. `runs` are in the order of their arrival."""
    waiting = _waiting_for_company(runs, exact_rows) if exact_rows else set()
    chosen: dict[Hashable, list[RunningJob]] = {}
    for run in (run for run in runs if run not in waiting):
        cost = run.step_tokens
        tokens = 0 if chosen and cost > tokens else tokens
        # A shared step is free, and an exact one has the company that it waited for.
        if tokens or run.is_exact or not chosen or (run.shares_step and run.step_key in chosen):
            alike = chosen.setdefault(run.step_key, [])
            tokens = max(0, tokens - cost * (not alike))
            alike.append(run)
    return chosen


def _waiting_for_company(runs: Sequence[RunningJob], rows: int) -> set[RunningJob]:
    """Those in their window that would leave an exact pass part empty, while others like them are on their way."""
    inside: dict[Hashable, list[RunningJob]] = defaultdict(list)
    coming: dict[Hashable, list[int]] = defaultdict(list)
    for run in (run for run in runs if run.wants_exact):
        kind: Hashable = run.model_settings, run.lengths[0]
        if run.is_exact:
            inside[kind].append(run)
        elif ahead := _window_left(run):
            coming[kind].append(ahead[0] - run.sample.position)
    waiting = set()
    for kind, distances in coming.items():
        # Those that began their window together end it together.
        alike = sorted(inside[kind], key=lambda run: len(_window_left(run)))
        left_over = alike[len(alike) // rows * rows :]
        if all(_delay(run, distances) <= rows * len(_window_left(run)) for run in left_over):
            waiting.update(left_over)
    return waiting


def _window_left(run: RunningJob) -> list[int]:
    return [step for step in run.job.plan.window if step >= run.sample.position]


def _delay(run: RunningJob, distances: Sequence[int]) -> int:
    """The rows by which waiting for the nearest company would put off this run's end.

    Going on without it costs a whole pass for each step of the window. Either way, it steps while this run does.
    """
    steps_left = len(run.job.plan.steps) - run.sample.position
    return len(distances) * max(0, min(distances) - steps_left)
