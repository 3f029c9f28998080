"""One server of the pool, from its launch until it is lost."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from omni_rollout.api.failure import ReplicaLost
from omni_rollout.base.errors import RolloutError
from omni_rollout.pool.request import Call


class Actor(Protocol):
    handle: Any

    def call(self, method: str, *args: Any, **kwargs: Any) -> asyncio.Future:
        """It fails only with a `RolloutError`: `ReplicaLost` if the process has gone."""

    def kill(self) -> None: ...


class Cluster(Protocol):
    """Where replicas run."""

    launch_timeout: float

    def connect(self) -> None: ...

    def disconnect(self) -> None: ...

    async def place(self, rank: int, beside_the_caller: bool) -> Actor:
        """A server that has its resources and has not been launched."""

    async def store(self, tensors: Mapping[str, Any]) -> Any:
        """A copy of the tensors, as an argument that any actor receives as a state dict."""


class Replica:
    def __init__(self, rank: int, actor: Actor, on_loss: Callable[["Replica"], None]) -> None:
        self.rank, self.actor = rank, actor
        self.calls: dict[str, Call] = {}
        self.load = 0
        """The samples that its calls ask for."""
        self.crowd_limits: dict[str, int] = {}
        self.fault: str | None = None
        self.calls_when_lost = 0
        self.gone = asyncio.Event()
        self.stats: dict[str, float] = {}
        self._on_loss = on_loss
        self._answers: set[asyncio.Future] = set()
        self._reading_stats = False

    def send(self, method: str, *args: Any, **kwargs: Any) -> asyncio.Future:
        """The answer fails as soon as the replica is retired, which a frozen process would never tell."""
        if self.fault is not None:
            raise ReplicaLost(self.fault)
        reply = self.actor.call(method, *args, **kwargs)
        answer = asyncio.get_running_loop().create_future()
        self._answers.add(answer)
        reply.add_done_callback(lambda _: self._settle(answer, reply))
        return answer

    async def ask(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return await self.send(method, *args, **kwargs)

    def retire(self, cause: str) -> None:
        if self.fault is not None:
            return
        self.fault, self.calls_when_lost = f"replica {self.rank} was lost: {cause}", len(self.calls)
        for answer in self._answers:
            if not answer.done():
                answer.set_exception(ReplicaLost(self.fault))
        self._answers.clear()
        self.gone.set()
        self._on_loss(self)
        self.actor.kill()

    async def watch(self, interval: float, timeout: float) -> None:
        """Retire the replica once its process is silent, or says that its engine has died or stalled."""
        try:
            while True:
                status = self.send("get_status")
                status.add_done_callback(asyncio.Future.exception)  # Seen, even if the pool stops first.
                # In two halves, so that a pause of this process is not taken for the replica's silence.
                for _ in range(2):
                    await asyncio.wait([status], timeout=timeout / 2)
                if not status.done():
                    self.retire(f"it did not answer for {timeout} s (health_timeout)")
                if status.result()["dead"]:
                    self.retire(status.result()["fault"])
                await asyncio.sleep(interval)
        except RolloutError as error:
            self.retire(str(error))

    async def probe(self) -> None:
        """After a failed call: retire the replica if its engine has died."""
        try:
            await self.ask("check_health")
        except RolloutError as error:
            self.retire(str(error))

    async def read_stats(self) -> None:
        if self._reading_stats:
            return
        self._reading_stats = True
        try:
            # The health check reports a lost replica, whose last figures stand.
            with contextlib.suppress(ReplicaLost):
                self.stats = await self.ask("get_stats")
        except RolloutError:
            await self.probe()
            if self.fault is None:
                raise
        finally:
            self._reading_stats = False

    def _settle(self, answer: asyncio.Future, reply: asyncio.Future) -> None:
        error = ReplicaLost("the call was cancelled") if reply.cancelled() else reply.exception()
        if isinstance(error, ReplicaLost):
            self.retire(str(error))
        self._answers.discard(answer)
        if answer.done():
            return
        if error is None:
            answer.set_result(reply.result())
        else:
            answer.set_exception(error)
