"""Why samples are missing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omni_rollout.base.errors import EngineError, InputError, RolloutError, UnavailableError


class ReplicaLost(UnavailableError):
    """A replica died, or stopped answering."""


class AttemptTimeout(UnavailableError):
    """No reply came within `timeout`."""


class Aborted(RolloutError):
    """Someone ended the request on purpose."""


class BadReply(EngineError):
    """A reply is not what was asked for. Something is miswired, so it is not asked for again."""


STATUSES = {
    InputError: "invalid",
    BadReply: "bad_reply",
    Aborted: "aborted",
    AttemptTimeout: "timeout",
    ReplicaLost: "replica_lost",
    UnavailableError: "unavailable",
    RolloutError: "engine_error",
}
FINAL = (InputError, BadReply, Aborted)
"""Errors that no further attempt can mend."""


def status_of(error: RolloutError) -> str:
    return next(status for kind, status in STATUSES.items() if isinstance(error, kind))


@dataclass(frozen=True)
class Failure:
    """One request that did not get all of its samples."""

    index: int
    request_id: str
    prompt_hash: str
    missing: int
    attempts: int
    status: str
    cause: str
    field: str | None


class SamplingError(RolloutError):
    """Some requests failed. `samples` has the shape of the result, with None for each sample that is missing."""

    failures: Sequence[Failure] = ()
    samples: Sequence[Any] = ()
    context: dict[str, Any]
    """model, dataset, step, client_rank, policy_version and retry_policy."""

    @staticmethod
    def of(failures: Sequence[Failure], samples: Sequence[Any], context: dict[str, Any]) -> "SamplingError":
        """The error for these failures. It is an `InputError` too if each is a caller's mistake."""
        first = failures[0]
        mistakes = all(failure.status == "invalid" for failure in failures)
        how = "was refused" if first.status == "invalid" else f"failed after {first.attempts} attempt(s)"
        others = f"; {len(failures) - 1} more request(s) failed" if len(failures) > 1 else ""
        message = f"request {first.index} {how}: {first.cause}{others}"
        error = (_RefusedRequests if mistakes else SamplingError)(message, first.field)
        error.failures, error.samples, error.context = failures, samples, context
        return error

    def __str__(self) -> str:
        # The cause already names the field.
        return str(self.args[0])


class _RefusedRequests(SamplingError, InputError):
    """Every failure is the caller's mistake."""
