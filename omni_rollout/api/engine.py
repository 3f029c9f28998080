"""What the server needs of an engine. The gate, the lifecycle and weight sync are the same for every kind."""

import abc
import asyncio
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.base.errors import EngineError

if TYPE_CHECKING:
    from fastapi import FastAPI


class Job(Protocol):
    """A request that has been checked."""

    @property
    def cost(self) -> int:
        """Its share of `Engine.capacity`."""

    @property
    def prompt_key(self) -> Hashable: ...


@dataclass(frozen=True)
class Admission:
    """One job's admission. The weights do not change until it is handed back."""

    request_id: str
    key: str
    """Unique for ever, unlike the caller's request id. Empty for a job that was turned away."""
    policy_version: int
    global_steps: int | None
    interrupted: asyncio.Event


@dataclass(frozen=True)
class Unread:
    """In the place of a job, for a request that was interrupted while it waited to be checked."""

    request: Request
    cost: int = 0
    prompt_key: int = 0

    def aborted(self, admission: Admission) -> dict[str, Any]:
        """Its output's fields. It keeps the partial state that it came with."""
        fields = {"policy_version": admission.policy_version, "global_steps": admission.global_steps}
        rest = {"request_id": admission.request_id, "partial": self.request.resume_from}
        return {"stop_reason": "aborted", "extra_fields": fields, **rest}


class Engine(abc.ABC):
    """Making one checks the config and may block. Any method raises a `RolloutError` that names its cause."""

    capacity: int
    """The total cost of the jobs that may run at once."""
    ranks: int
    """How many workers hold the weights."""

    def __init__(self, config: ServerConfig) -> None:
        self.config = config

    @abc.abstractmethod
    async def start(self) -> None: ...

    @abc.abstractmethod
    async def build_app(self, server: Any) -> "FastAPI":
        """The OpenAI-style app. Routes that generate do so through `server`, never around its gate."""

    @abc.abstractmethod
    def tokenize(
        self, prompt: Any, negative_prompt: Any = None, images: Any = None, audio: Any = None, video: Any = None
    ) -> dict[str, Any]:
        """The prompt arguments of `generate`, from text or chat messages."""

    @abc.abstractmethod
    async def prepare(self, request: Request) -> Job:
        """Refuse here whatever could fail in the engine."""

    @abc.abstractmethod
    async def prepare_group(self, request: Request, n: int, branch_points: Sequence[int]) -> Sequence[Job]: ...

    async def gather(self, job: Any, priority: int) -> tuple[Job, int]:
        """Wait for others that should start with it. Gives the job, and the room that must be free before it does."""
        return job, job.cost

    def shape_of(self, job: Any) -> Hashable:
        """Equal for jobs that are faster together. With None, a job keeps its own place in the queue."""
        return None

    @abc.abstractmethod
    async def run(self, job: Any, admission: Admission) -> Any:
        """The job's output: an aborted one, holding the work so far, soon after `admission.interrupted` is set."""

    @abc.abstractmethod
    def turned_away(self, job: Any, admission: Admission) -> Any:
        """The aborted output of a job that never ran, or of an `Unread`."""

    @abc.abstractmethod
    async def interrupt(self, keys: list[str]) -> None:
        """Called with the keys of all running jobs whose `interrupted` is set, whenever another one is."""

    @abc.abstractmethod
    async def rpc(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method on every worker, and return each one's value. A failure on any of them raises."""

    @abc.abstractmethod
    async def drop_caches(self) -> None: ...

    async def prepare_to_sleep(self) -> None:  # noqa: B027
        """Whatever can fail while the engine is still whole, such as finding room on the host."""

    @abc.abstractmethod
    async def sleep(self) -> None: ...

    @abc.abstractmethod
    async def wake(self, tags: frozenset[str]) -> None: ...

    @abc.abstractmethod
    async def stats(self) -> dict[str, float]: ...

    @abc.abstractmethod
    async def check_health(self) -> None:
        """Raise if a process has died. This does not wait for a worker."""

    @abc.abstractmethod
    def shutdown(self) -> None:
        """End every process and thread. It may block, and may follow a failed `start`."""


def values_of(method: str, outcomes: Sequence[tuple[bool, Any]]) -> list[Any]:
    """From each rank's (succeeded, value or error)."""
    for rank, (succeeded, value) in enumerate(outcomes):
        if not succeeded:
            raise EngineError(f"{method} failed on rank {rank}: {value}")
    return [value for _, value in outcomes]
