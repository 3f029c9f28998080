"""Which of exact mode's samples wait, so that its passes are full and need no filler rows.

On the server, `MicroBatcher` lets samples of one shape in together. On the workers, `held_at_the_window` lets those
that are ahead wait for the rest. Neither waits for longer than filler rows would take.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from omni_rollout.diffusion.job import DiffusionJob
from omni_rollout.diffusion.loop.running_job import RunningJob
from omni_rollout.pipelines.family import Family

SHORTEST_WAIT = 0.05
"""Seconds. Calls that were made together still arrive apart."""
LONGEST_WAIT = 2.0
"""It also holds until a step has been timed. An abort may wait this long for a sample that is still gathering."""


@dataclass(eq=False)
class _Gathering:
    size: int = 0
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    timer: asyncio.TimerHandle | None = None


class MicroBatcher:
    def __init__(self, family: Family, rows: int, expects_groups: bool) -> None:
        """`expects_groups` says that a trainer sends several samples of each prompt, so that more are on their way."""
        self._family, self._rows, self._expects_groups = family, rows, expects_groups
        self._open: dict[Hashable, _Gathering] = {}
        self._step_seconds: float | None = None
        self._running, self._busy_since, self._steps = 0, 0.0, 0

    async def gather(self, job: DiffusionJob, priority: int, capacity: int) -> tuple[DiffusionJob, int]:
        """The job once its micro-batch is complete, and the room that the gate must have before it starts."""
        size, is_first = await self._join(job, priority)
        # However large its samples are, a micro-batch fits. Its first waits until there is room for all.
        job = replace(job, cost=min(job.cost, capacity // size))
        return job, job.cost * size if is_first else job.cost

    async def _join(self, job: DiffusionJob, priority: int) -> tuple[int, bool]:
        """Wait until there are enough like it, or until none has come for `_max_wait`.

        Gives the micro-batch's size, and whether this job is its first. They all go on in one turn of the event loop.
        """
        kind = priority, pass_shape(self._family, job)
        gathering = self._open.setdefault(kind, _Gathering())
        gathering.size += 1
        is_first = gathering.size == 1

        def close() -> None:
            self._open.pop(kind).closed.set()

        if gathering.timer is not None:
            gathering.timer.cancel()
        if gathering.size == self._rows:
            close()
            # The others were here first, and go first.
            await asyncio.sleep(0)
        else:
            gathering.timer = asyncio.get_running_loop().call_later(self._max_wait(job), close)
            await gathering.closed.wait()
        return gathering.size, is_first

    @contextlib.contextmanager
    def timing(self, job: DiffusionJob) -> Iterator[None]:
        """Around a job's run. Each busy spell says what one step of one sample takes."""
        if not self._running:
            self._busy_since, self._steps = time.monotonic(), 0
        self._running, self._steps = self._running + 1, self._steps + len(job.schedule.timesteps)
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._step_seconds = (time.monotonic() - self._busy_since) / self._steps

    def _max_wait(self, job: DiffusionJob) -> float:
        if not self._expects_groups:
            return SHORTEST_WAIT
        if self._step_seconds is None:
            return LONGEST_WAIT
        window = job.settings.sde_window_size or len(job.schedule.timesteps)
        return min(max(SHORTEST_WAIT, self._rows * window * self._step_seconds), LONGEST_WAIT)


def pass_shape(family: Family, job: DiffusionJob) -> Hashable:
    """Equal for jobs whose rows can share a pass, as far as can be told before they are encoded."""
    padded = family.padded_length(job.settings)
    lengths = tuple(padded or sum(map(len, prompt.ids.values())) for prompt in job.prompts)
    return family.model_settings(job.prompt, job.settings), lengths


def held_at_the_window(runs: Sequence[RunningJob], rows: int) -> set[RunningJob]:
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
    """The rows by which waiting for the nearest of the others would put off this run's end.

    Going on without it costs a whole pass for each step of the window. Either way, it steps while this run does.
    """
    steps_left = len(run.job.plan.steps) - run.sample.position
    return len(distances) * max(0, min(distances) - steps_left)
