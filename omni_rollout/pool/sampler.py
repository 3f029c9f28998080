"""The methods that the pool and the HTTP client have in common."""

import abc
import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import generate_latest

from omni_rollout.api.failure import SamplingError
from omni_rollout.base.errors import InputError, RolloutError
from omni_rollout.base.loop import LoopOwner, LoopThread, twins
from omni_rollout.base.validation import as_dict, read_integer
from omni_rollout.pool.metrics import Metrics
from omni_rollout.pool.options import RetryPolicy, SamplerOptions
from omni_rollout.pool.request import PoolRequest, RequestDefaults
from omni_rollout.pool.retries import Transport
from omni_rollout.pool.selection import FEW_STEPS, Choose, Score, Selection, best_and_worst
from omni_rollout.pool.tracker import Outcome, RequestTracker
from omni_rollout.weights.report import SyncReport

logger = logging.getLogger(__name__)

Requests = Iterable[Mapping[str, Any]]
Streamed = tuple[int, list[Any] | RolloutError]


class Sampler(LoopOwner, abc.ABC):
    model: str | None
    _defaults: RequestDefaults

    def __init__(self, transport: Transport, options: SamplerOptions, metrics: Metrics) -> None:
        self._thread = LoopThread()
        self._options, self._metrics = options, metrics
        self._tracker = RequestTracker(transport, options, metrics)

    @property
    @abc.abstractmethod
    def policy_version(self) -> int | None:
        """The version of the weights that new samples get."""

    @property
    @abc.abstractmethod
    def global_steps(self) -> int | None:
        """What `set_global_steps` last set."""

    @abc.abstractmethod
    async def _admit(self) -> None:
        """Raise if new work cannot be taken now."""

    @abc.abstractmethod
    async def _read_gauges(self) -> dict[str, float]: ...

    @abc.abstractmethod
    async def _control(self, method: str, **arguments: Any) -> Any:
        """Carry out one of the methods below that act on every replica."""

    async def _generate(self, requests: Requests, return_exceptions: bool = False) -> list[Any]:
        """One sample for each request, in order. A request is a dict of `RolloutServer.generate`'s arguments."""
        return await self._gather(requests, False, return_exceptions)

    async def _generate_groups(self, requests: Requests, return_exceptions: bool = False) -> list[Any]:
        """A list of `n` samples for each request, in order. A group's seeds count up from its seed."""
        return await self._gather(requests, True, return_exceptions)

    async def _generate_selected(
        self,
        requests: Requests,
        score: Score,
        choose: Choose = best_and_worst,
        preview: Mapping[str, Any] = FEW_STEPS,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """For each request, preview `n` seeds, and sample in full those that `choose(score(index, previews))` lists."""
        selection = Selection(score, choose, as_dict(preview, "preview"), self._run)

        async def run(index: int, request: PoolRequest | InputError) -> Outcome:
            return await (
                self._run(index, request) if isinstance(request, InputError) else selection.finish(index, request)
            )

        return await self._gather(requests, True, return_exceptions, run)

    async def _update_weights(
        self, weights: Any, peft_config: Any = None, version: int | None = None, component: str | None = None
    ) -> SyncReport:
        """Load a state dict, a module, a PEFT adapter or a safetensors path into every replica, or into none."""
        return await self._control(
            "update_weights", weights=weights, peft_config=peft_config, version=version, component=component
        )

    async def _remove_lora(self, version: int | None = None) -> SyncReport:
        """Go back to the base weights. This counts as an update."""
        return await self._control("remove_lora", version=version)

    async def _cancel(self) -> None:
        """Stop all work at its next step. Its callers keep waiting, and it continues after a resume."""
        await self._control("cancel")

    async def _resume(self) -> None:
        """Go on with the work that `cancel` stopped."""
        await self._control("resume")

    async def _reset_prefix_cache(self) -> None:
        """Drop every replica's cached encodings and steps."""
        await self._control("reset_prefix_cache")

    async def _sleep(self) -> None:
        """Finish what the replicas hold, then give their devices' memory back."""
        await self._control("sleep")

    async def _wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Undo `sleep`. The tags are `weights` and `kv_cache`, and both by default."""
        await self._control("wake_up", tags=[tags] if isinstance(tags, str) else list(tags or ()))

    async def _set_global_steps(self, global_steps: int) -> None:
        """Name the training step of the requests that name none."""
        await self._control("set_global_steps", global_steps=global_steps)

    async def _abort(self, request_id: str) -> bool:
        """End the requests of this id for good: they fail with the samples that they have. False if there are none."""
        return self._tracker.abort(request_id)

    async def _read_metrics(self) -> dict[str, float]:
        """Counters since the start, and the latencies of recent requests in seconds."""
        self._metrics.gauges = await self._read_gauges()
        return self._metrics.as_dict()

    async def _prometheus(self) -> str:
        """The metrics in Prometheus's text format."""
        await self._read_metrics()
        return generate_latest(self._metrics.registry).decode()

    generate, generate_async = twins(_generate)
    generate_groups, generate_groups_async = twins(_generate_groups)
    generate_selected, generate_selected_async = twins(_generate_selected)
    update_weights, update_weights_async = twins(_update_weights)
    remove_lora, remove_lora_async = twins(_remove_lora)
    cancel, cancel_async = twins(_cancel)
    resume, resume_async = twins(_resume)
    reset_prefix_cache, reset_prefix_cache_async = twins(_reset_prefix_cache)
    sleep, sleep_async = twins(_sleep)
    wake_up, wake_up_async = twins(_wake_up)
    set_global_steps, set_global_steps_async = twins(_set_global_steps)
    abort, abort_async = twins(_abort)
    metrics, metrics_async = twins(_read_metrics)
    prometheus, prometheus_async = twins(_prometheus)

    def stream_groups(self, requests: Requests, max_in_flight: int = 64) -> Iterator[Streamed]:
        """(index, samples or error) as each group ends. At most `max_in_flight` are read and not yet yielded."""
        self._thread.submit(self._admit()).result()
        with contextlib.closing(_Window(requests, max_in_flight, self._submit)) as window:
            while pending := window.fill():
                done, _ = concurrent.futures.wait(pending, return_when=concurrent.futures.FIRST_COMPLETED)
                yield self._streamed(*window.take(done))
        self._thread.submit(self._report()).result()

    async def stream_groups_async(self, requests: Requests, max_in_flight: int = 64) -> AsyncIterator[Streamed]:
        """As `stream_groups`, for `async for`."""
        await asyncio.wrap_future(self._thread.submit(self._admit()))
        window = _Window(requests, max_in_flight, lambda *request: asyncio.wrap_future(self._submit(*request)))
        with contextlib.closing(window):
            while pending := window.fill():
                done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                yield self._streamed(*window.take(done))
        await asyncio.wrap_future(self._thread.submit(self._report()))

    async def _gather(
        self,
        requests: Requests,
        grouped: bool,
        return_exceptions: bool,
        run: Callable[..., Awaitable[Outcome]] | None = None,
    ) -> list[Any]:
        if isinstance(requests, Mapping | str) or not isinstance(requests, Iterable):
            raise InputError(f"must be a list of requests, not a {type(requests).__name__}", "requests")
        await self._admit()
        if not isinstance(requests, list):
            # Off this loop, since a generator may itself call `tokenize`.
            requests = await asyncio.to_thread(list, requests)
        read = [self._read(request, grouped) for request in requests]
        outcomes = await asyncio.gather(*((run or self._run)(index, request) for index, request in enumerate(read)))
        await self._report()
        results = [outcome.samples if grouped else outcome.samples[0] for outcome in outcomes]
        if return_exceptions:
            return [self._error([o], o.samples) if o.failure else r for o, r in zip(outcomes, results, strict=True)]
        if any(outcome.failure for outcome in outcomes):
            raise self._error(outcomes, results)
        return results

    def _read(self, request: Any, grouped: bool) -> PoolRequest | InputError:
        try:
            return PoolRequest.read(request, grouped, self._defaults)
        except InputError as error:
            return error

    def _submit(self, index: int, request: Any) -> concurrent.futures.Future[Outcome]:
        return self._thread.submit(self._run(index, self._read(request, grouped=True)))

    async def _run(self, index: int, request: PoolRequest | InputError) -> Outcome:
        if isinstance(request, InputError):
            return self._tracker.refuse(index, request)
        return await self._tracker.run(index, request, (self.policy_version, self.global_steps))

    def _streamed(self, index: int, outcome: Outcome) -> Streamed:
        return index, self._error([outcome], outcome.samples) if outcome.failure else outcome.samples

    def _error(self, outcomes: list[Outcome], samples: list[Any]) -> SamplingError:
        failed = [outcome for outcome in outcomes if outcome.failure]
        context = {
            "model": self.model,
            "dataset": self._options.dataset,
            "step": failed[0].step if self.global_steps is None else self.global_steps,
            "client_rank": self._options.client_rank,
            "policy_version": self.policy_version,
            "retry_policy": self._options.model_dump(include=set(RetryPolicy.model_fields)),
        }
        return SamplingError.of([outcome.failure for outcome in failed if outcome.failure], samples, context)

    async def _report(self) -> None:
        if self._options.on_metrics is None:
            return
        values = {f"rollout/{name}": value for name, value in (await self._read_metrics()).items()}
        try:
            await asyncio.to_thread(self._options.on_metrics, values)
        except Exception:
            # A broken logger must not cost the caller a step's samples.
            logger.exception("on_metrics failed")


class _Window:
    """The requests of a stream that have been read and not yet handed back."""

    def __init__(self, requests: Requests, limit: int, submit: Callable[[int, Any], Any]) -> None:
        self._requests, self._submit = enumerate(requests), submit
        self._limit = read_integer(limit, "max_in_flight", least=1)
        self._pending: dict[Any, int] = {}
        self._fault: Exception | None = None

    def fill(self) -> list[Any]:
        """The futures to wait for. If reading the requests raises, those already read are finished first."""
        try:
            while self._fault is None and len(self._pending) < self._limit and (item := next(self._requests, None)):
                self._pending[self._submit(*item)] = item[0]
        except Exception as error:
            self._fault = error
        if self._fault is not None and not self._pending:
            raise self._fault
        return list(self._pending)

    def take(self, done: Iterable[Any]) -> tuple[int, Outcome]:
        first = min(done, key=self._pending.__getitem__)
        return self._pending.pop(first), first.result()

    def close(self) -> None:
        for future in self._pending:
            future.cancel()
