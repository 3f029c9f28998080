"""For a family whose encoder is a policy too: each finished sample gets a response in text, from the first rank."""

from collections.abc import Hashable, Sequence
from typing import Any

from omni_rollout.diffusion.loop.batch_limit import BatchLimit
from omni_rollout.diffusion.loop.ranks import Ranks
from omni_rollout.diffusion.loop.running_job import RunningJob, grouped
from omni_rollout.pipelines.family import Family


class Responder:
    """The image does not depend on the response. Written last, it is of the weights that the output names."""

    def __init__(self, family: Family, tokens: int, ranks: Ranks) -> None:
        self._family, self._limit, self._ranks = family, BatchLimit(tokens), ranks

    def respond(self, runs: Sequence[RunningJob]) -> None:
        finished = (run for run in runs if run.error is None and run.sample.finished)
        due = [run for run in finished if run.job.settings.wants_response and run.response is None]
        if not due:
            return
        errors = self._write(due) if self._ranks.own == 0 else None
        for run, error in zip(due, self._ranks.share(errors, 0), strict=True):
            run.response, run.error = run.response or {}, error

    def _write(self, runs: Sequence[RunningJob]) -> list[str | None]:
        def write(batch: Sequence[RunningJob]) -> None:
            written = self._family.respond([run.job.prompt for run in batch], [run.job.settings for run in batch])
            for run, response in zip(batch, written, strict=True):
                run.response = response

        def kind(run: RunningJob) -> Hashable:
            return repr(run.job.settings.family_values)

        errors: dict[RunningJob, Any] = {}
        for alike in grouped(runs, kind):
            longest = max(len(ids) for run in alike for ids in run.job.prompt.ids.values())
            errors |= dict(self._limit.run(write, alike, longest, self._family.device))
        return [errors.get(run) for run in runs]
