"""Asking until a request has all of its samples: the retry logic of the pool and of the HTTP client."""

import asyncio
import itertools
import logging
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import tenacity

from omni_rollout.api.failure import FINAL, BadReply
from omni_rollout.api.token_output import SEEDS
from omni_rollout.base.errors import EngineError, RolloutError
from omni_rollout.pool.metrics import Metrics
from omni_rollout.pool.options import RetryPolicy
from omni_rollout.pool.request import Attempt, Placement, PoolRequest

logger = logging.getLogger(__name__)

WITHOUT_LOG_PROBS = ("diffusion_nft", "dpo")
PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Reply:
    samples: Sequence[Any]
    """In the order asked for. None where a sample failed, or must be asked for again."""
    error: RolloutError | None = None


class Transport(Protocol):
    has_spare: bool

    async def ask(self, attempt: Attempt) -> Reply:
        """Wait for a place, then for at most the policy's timeout."""

    def is_stale(self, policy_version: int) -> bool: ...


class Retrier:
    def __init__(self, request: PoolRequest, transport: Transport, policy: RetryPolicy, metrics: Metrics) -> None:
        self.samples: list[Any] = [None] * request.n
        self._failures: Counter[int] = Counter()
        self._request, self._transport, self._policy, self._metrics = request, transport, policy, metrics
        self._partials: dict[int, Any] = {} if request.resume_from is None else {0: request.resume_from}
        self._oldest: dict[int, int] = {}
        """The version of the weights that each sample began with."""
        self._placement = Placement()
        self._on_spare = False

    @property
    def attempts(self) -> int:
        """How often the most tried of the missing samples was run and failed, alone or in company."""
        return max((self._failures[index] for index, sample in enumerate(self.samples) if sample is None), default=0)

    async def collect(self) -> None:
        """Fill `samples`, or raise the error that stood in the way."""
        try:
            await retrying(self._policy, before_sleep=self._note_retry)(self._round)
        except RolloutError as error:
            if not self._transport.has_spare or not _is_worth_retrying(error):
                raise
            logger.warning("Backfilling request %s: %s", self._request.request_id, error)
            self._on_spare, self._placement = True, Placement()
            await self._round()

    def _note_retry(self, state: tenacity.RetryCallState) -> None:
        self._metrics.count("retries")
        logger.info("Retrying request %s: %s", self._request.request_id, state.outcome and state.outcome.exception())

    async def _round(self) -> None:
        """Ask for what is missing. Work that was only interrupted is continued within the round."""
        for turn in itertools.count():
            self._drop_stale()
            if not (pieces := list(self._missing())):
                return
            if turn:
                # A replica that was paused behind the pool's back turns calls away at once.
                await asyncio.sleep(PAUSE_SECONDS)
            await self._ask_each(pieces)

    def _missing(self) -> Iterator[range]:
        """Each partial sample alone, and the others in runs, since one call's seeds count up."""
        yield from (range(index, index + 1) for index in self._partials)
        unstarted = [sample is None and index not in self._partials for index, sample in enumerate(self.samples)]
        if self._request.branch_points:
            # A tree's leaves cannot be asked for one by one.
            yield from [range(self._request.n)] if any(unstarted) else []
            return
        for wanted, run in itertools.groupby(range(self._request.n), unstarted.__getitem__):
            if wanted:
                indices = list(run)
                yield range(indices[0], indices[-1] + 1)

    async def _ask_each(self, pieces: Iterable[range]) -> None:
        """Every piece ends before any error is raised, so that none loses its samples to another."""
        results = await asyncio.gather(*map(self._ask, pieces), return_exceptions=True)
        if errors := [result for result in results if result is not None]:
            raise min(errors, key=_is_worth_retrying)

    async def _ask(self, piece: range) -> None:
        partial = self._partials.get(piece.start) if len(piece) == 1 else None
        # An id of its own, so that no other attempt's or client's reply can pass for this one.
        attempt = Attempt(
            self._request.arguments_for(piece, uuid.uuid4().hex, partial), self._placement, self._on_spare
        )
        self._metrics.count("calls")
        self._metrics.count("samples_asked", len(piece))
        try:
            reply = await self._transport.ask(attempt)
        except RolloutError as error:
            self._failures.update(dict.fromkeys(piece, error.attempts or 1))
            if not isinstance(error, EngineError) or not attempt.can_be_halved or not _is_worth_retrying(error):
                raise
            self._metrics.count("splits")
            return await self._ask_each([piece[: len(piece) // 2], piece[len(piece) // 2 :]])
        answered = [(index, sample) for index, sample in zip(piece, reply.samples, strict=False) if sample is not None]
        lacking = set(piece) - {index for index, _ in answered}
        self._failures.update(dict.fromkeys(lacking, (reply.error and reply.error.attempts) or 1))
        for index, sample in answered:
            self._check(attempt, index, sample)
        for index, sample in answered:
            self._keep(index, sample, resumed=partial is not None)
        self._metrics.count("surplus", len(reply.samples[len(piece) :]))
        if reply.error is not None:
            raise reply.error
        if len(reply.samples) < len(piece):
            raise EngineError(f"{len(reply.samples)} sample(s) came, of {len(piece)} asked for")
        return None

    def _check(self, attempt: Attempt, index: int, sample: Any) -> None:
        if sample.request_id != attempt.request_id:
            raise BadReply(f"the reply to {attempt.request_id} belongs to another request, {sample.request_id!r}")
        seed = self._request.seed_of(index)
        if "resume_from" not in attempt.arguments and (sample.settings.get("seed", seed) - seed) % SEEDS:
            raise BadReply(f"seed {seed} was asked for, and the sample has {sample.settings['seed']}")
        asked = self._request.settings.get("logprobs") or sample.settings.get("logprobs")
        possible = sample.stop_reason != "aborted" and sample.settings.get("algorithm") not in WITHOUT_LOG_PROBS
        if asked and possible and sample.log_probs is None:
            raise BadReply("log-probs were asked for, and the sample has none")

    def _keep(self, index: int, sample: Any, resumed: bool) -> None:
        completed = sample.stop_reason != "aborted"
        if self.samples[index] is not None:
            self._metrics.count("surplus", completed)
            return
        if not completed and sample.partial is None:
            return
        began = sample.extra_fields.get("first_policy_version", sample.policy_version)
        self._oldest[index] = min(began, self._oldest.get(index, began)) if resumed else began
        if not completed:
            self._partials[index] = sample.partial
            self._metrics.count("interrupted")
            return
        self._partials.pop(index, None)
        marks = {"backfilled": self._on_spare} if self._transport.has_spare else {}
        self.samples[index] = replace(sample, extra_fields=sample.extra_fields | marks)

    def _drop_stale(self) -> None:
        for index in [index for index, version in self._oldest.items() if self._transport.is_stale(version)]:
            del self._oldest[index]
            self._partials.pop(index, None)
            self.samples[index] = None
            self._metrics.count("stale")


def retrying(policy: RetryPolicy, **hooks: Any) -> tenacity.AsyncRetrying:
    return tenacity.AsyncRetrying(
        stop=tenacity.stop_after_attempt(policy.max_attempts),
        wait=tenacity.wait_exponential(policy.backoff, policy.max_backoff) + tenacity.wait_random(0, policy.backoff),
        retry=tenacity.retry_if_exception(_is_worth_retrying),
        reraise=True,
        **hooks,
    )


def _is_worth_retrying(error: BaseException) -> bool:
    return isinstance(error, RolloutError) and not isinstance(error, FINAL) and error.attempts is None
