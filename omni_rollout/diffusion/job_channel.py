"""How jobs reach the workers, and results come back.

vllm-omni spends host time on each of its requests at every step, and steps only while it has one. So a job is not a
request. A request is a carrier: it brings all the jobs that wait, keeps the workers stepping, and returns with all the
results that are ready. The server follows `carriers_wanted`, and the workers `carriers_leaving`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from omni_rollout.base.errors import EngineError
from omni_rollout.diffusion.job import DiffusionJob
from omni_rollout.diffusion.outcomes import JobResult

KEPT_CARRIERS, MOST_CARRIERS = 2, 4
"""Of those that the workers keep, one can leave with results while the other keeps them stepping."""
Results = dict[str, JobResult]
"""By the jobs' keys."""


@dataclass(frozen=True)
class JobBatch:
    jobs: Sequence[DiffusionJob] = ()
    abandoned: Sequence[str] = ()
    """The keys of earlier jobs whose callers have gone."""


def carriers_wanted(has_unsent: bool, awaits_results: bool) -> int:
    """How many the server keeps under way. New jobs do not wait for one to come back."""
    if has_unsent:
        return MOST_CARRIERS
    return KEPT_CARRIERS if awaits_results else 0


def carriers_leaving(here: int, is_busy: bool, has_results: bool) -> int:
    """How many of those on the workers go back after a step. The last one stays as long as there is work."""
    if not is_busy:
        return here
    surplus = max(0, here - KEPT_CARRIERS)
    return max(surplus, 1) if has_results and here > 1 else surplus


class JobChannel:
    def __init__(self, send: Callable[[JobBatch], Awaitable[Results]]) -> None:
        self._send = send
        self._unsent: dict[str, DiffusionJob] = {}
        self._abandoned: list[str] = []
        self._awaited: dict[str, asyncio.Future[JobResult]] = {}
        self._trips: set[asyncio.Task] = set()

    async def result_of(self, job: DiffusionJob) -> JobResult:
        loop = asyncio.get_running_loop()
        self._unsent[job.key], answer = job, loop.create_future()
        self._awaited[job.key] = answer
        # Jobs that the gate let in together then travel together.
        loop.call_soon(self._dispatch)
        try:
            return await answer
        finally:
            if self._awaited.pop(job.key, None) is not None and self._unsent.pop(job.key, None) is None:
                self._abandoned.append(job.key)
                self._dispatch()

    async def settle(self) -> None:
        """With no caller waiting, until the workers have stopped stepping. They may then sleep, or take weights."""
        while self._trips and not self._awaited:
            await asyncio.wait(self._trips, return_when=asyncio.FIRST_COMPLETED)

    def _dispatch(self) -> None:
        while len(self._trips) < carriers_wanted(bool(self._unsent or self._abandoned), bool(self._awaited)):
            batch = JobBatch(list(self._unsent.values()), self._abandoned)
            self._unsent, self._abandoned = {}, []
            self._trips.add(asyncio.create_task(self._trip(batch)))

    async def _trip(self, batch: JobBatch) -> None:
        try:
            for key, result in (await self._send(batch)).items():
                if (answer := self._awaited.pop(key, None)) is not None and not answer.done():
                    answer.set_result(result)
        except EngineError as error:
            # Nobody knows which results it had taken, so every job on the workers is given up.
            for key in self._awaited.keys() - self._unsent.keys():
                self._abandoned.append(key)
                if not (answer := self._awaited.pop(key)).done():
                    answer.set_exception(EngineError(str(error)))
        finally:
            self._trips.discard(asyncio.current_task())
        self._dispatch()
