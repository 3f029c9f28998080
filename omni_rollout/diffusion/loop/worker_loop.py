"""The jobs on a worker, from their arrival until their results are on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from omni_rollout.diffusion.job import DiffusionJob
from omni_rollout.diffusion.job_channel import JobBatch, Results, carriers_leaving
from omni_rollout.diffusion.loop.denoiser import Denoiser
from omni_rollout.diffusion.loop.running_job import RunningJob
from omni_rollout.diffusion.outcomes import Failed, Stopped
from omni_rollout.diffusion.results import checked, collect

NOT_SENT = "only the first rank's results leave the engine"


class WorkerLoop:
    def __init__(self, denoiser: Denoiser, fingerprint: Callable[[], str]) -> None:
        self._denoiser, self._fingerprint, self._ranks = denoiser, fingerprint, denoiser.ranks
        self.runs: dict[str, RunningJob] = {}
        """In the order of their arrival."""
        self.interrupted: set[str] = set()
        self._crossing: tuple[Any, Results] | None = None
        self._ready: Results = {}

    def take(self, batch: JobBatch) -> None:
        for key in batch.abandoned:
            self.runs.pop(key, None)
        for job in batch.jobs:
            if job.key in self.interrupted:
                self._ready[job.key] = Stopped()
            elif errors := self._ranks.attempt(partial(self._begin, job)):
                self.runs.pop(job.key, None)
                self._ready[job.key] = Failed(errors[0])

    def step(self) -> None:
        """Results cross to the host beside the next step, if there is one, and are waited for after it has begun."""
        stopped = self.interrupted & self.runs.keys()
        runs = [run for key, run in self.runs.items() if key not in stopped or run.awaits_pixels]
        self._denoiser.step(runs, may_wait=not stopped)
        earlier, self._crossing = self._crossing, None
        if earlier is not None:
            self._hand_over(*earlier)
        ended: Results = {}
        for key in [key for key, run in self.runs.items() if key in stopped or not (run.is_going or run.awaits_pixels)]:
            if errors := self._ranks.attempt(partial(self._collect, key, ended)):
                ended[key] = Failed(errors[0])
        if ended:
            (arrival := torch.get_device_module(self._denoiser.family.device).Event()).record()
            # Ranks must agree on when a carrier leaves.
            if not self.runs or (self._ranks.count == 1 and arrival.query()):
                self._hand_over(arrival, ended)
            else:
                self._crossing = arrival, ended

    def send_off(self, carriers: int) -> list[Results]:
        """What each carrier that leaves now takes along, of so many that are here."""
        leaving = carriers_leaving(carriers, bool(self.runs or self._crossing), bool(self._ready))
        if not leaving:
            return []
        ready, self._ready = self._ready, {}
        return [ready, *({} for _ in range(leaving - 1))]

    def _begin(self, job: DiffusionJob) -> None:
        self.runs[job.key] = self._denoiser.begin(job)

    def _collect(self, key: str, ended: Results) -> None:
        run = self.runs.pop(key)
        ended[key] = collect(run, self._denoiser.family) if self._ranks.own == 0 else Failed(NOT_SENT)

    def _hand_over(self, arrival: Any, results: Results) -> None:
        arrival.synchronize()
        self._ready |= {key: checked(result, self._fingerprint()) for key, result in results.items()}
