"""The open requests: sharing work between identical ones, aborting them, and keeping count."""

import asyncio
import logging
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from cachetools import FIFOCache

from omni_rollout.api.failure import Aborted, Failure, status_of
from omni_rollout.base.errors import InputError, RolloutError
from omni_rollout.pool.metrics import Metrics
from omni_rollout.pool.options import SamplerOptions
from omni_rollout.pool.request import PoolRequest
from omni_rollout.pool.retries import Retrier, Transport

logger = logging.getLogger(__name__)

SEEDS_REMEMBERED = 2**17


@dataclass(frozen=True)
class Outcome:
    samples: list[Any]
    failure: Failure | None = None
    step: int | None = None
    """The training step that a failed request named."""


@dataclass
class _Shared:
    retrier: Retrier
    task: asyncio.Task
    waiting: int = 0


class RequestTracker:
    def __init__(self, transport: Transport, options: SamplerOptions, metrics: Metrics) -> None:
        self._transport, self._options, self._metrics = transport, options, metrics
        self._shared: dict[Hashable, _Shared] = {}
        self._abortable: dict[asyncio.Future, str] = {}
        self._seeds: FIFOCache = FIFOCache(SEEDS_REMEMBERED)
        self._warned_at: Hashable = None

    def refuse(self, index: int, error: InputError) -> Outcome:
        """The outcome of a request that could not be read."""
        self._metrics.count("requests")
        self._metrics.count("failures")
        return Outcome([None], Failure(index, "", "", 1, 0, "invalid", str(error), error.field))

    def abort(self, request_id: str | None) -> bool:
        """None ends every request."""
        found = [aborted for aborted, name in self._abortable.items() if request_id in (name, None)]
        for aborted in found:
            aborted.cancel()
        return bool(found)

    async def run(self, index: int, request: PoolRequest, step: Hashable) -> Outcome:
        """`step` changes whenever the same request could rightly give other samples."""
        self._note_seeds(request, (step, repr(request.settings.get("global_steps"))))
        shareable = self._options.deduplicate and request.seeded and request.resume_from is None
        key = (step, request.identity()) if shareable else object()
        if key in self._shared:
            self._metrics.count("deduplicated", request.n)
        else:
            retrier = Retrier(request, self._transport, self._options, self._metrics)
            self._shared[key] = _Shared(retrier, asyncio.create_task(retrier.collect()))
        shared, aborted = self._shared[key], asyncio.get_running_loop().create_future()
        self._abortable[aborted] = request.request_id
        shared.waiting += 1
        error = None
        began = self._metrics.begin_request()
        try:
            await asyncio.wait([shared.task, aborted], return_when=asyncio.FIRST_COMPLETED)
            if not shared.task.done():
                raise Aborted("it was aborted")
            shared.task.result()
        except RolloutError as raised:
            error = raised
        finally:
            self._metrics.end_request(began)
            del self._abortable[aborted]
            shared.waiting -= 1
            if not shared.waiting:
                del self._shared[key]
                shared.task.cancel()
        return self._deliver(index, request, shared.retrier, error)

    def _deliver(self, index: int, request: PoolRequest, retrier: Retrier, error: RolloutError | None) -> Outcome:
        samples = [
            sample and replace(sample, request_id=request.request_id, extra_fields=dict(sample.extra_fields))
            for sample in retrier.samples
        ]
        finished = [sample for sample in samples if sample is not None]
        self._metrics.count("samples", len(finished))
        for mark in ("backfilled", "truncated"):
            self._metrics.count(mark, sum(bool(sample.extra_fields.get(mark)) for sample in finished))
        if error is None:
            return Outcome(samples)
        self._metrics.count("failures")
        tally = request.n - len(finished), max(1, retrier.attempts), status_of(error)
        failure = Failure(index, request.request_id, request.prompt_hash(), *tally, str(error), error.field)
        return Outcome(samples, failure, request.settings.get("global_steps"))

    def _note_seeds(self, request: PoolRequest, step: Hashable) -> None:
        if not request.seeded or request.resume_from is not None:
            return
        seeds = {(step, request.seed_of(index)) for index in range(request.n)}
        repeated = [key[1] for key in seeds if key in self._seeds]
        self._seeds.update(dict.fromkeys(seeds))
        self._metrics.count("repeated_seeds", len(repeated))
        if repeated and self._warned_at != step:
            self._warned_at = step
            logger.warning("Seed %d is used twice in one step, so those samples share their noise", min(repeated))
