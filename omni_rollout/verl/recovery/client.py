"""verl's client, changed to send a sample again when its replica is lost."""

import asyncio
import itertools
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from ray.exceptions import RayActorError

from omni_rollout.api.failure import ReplicaLost
from omni_rollout.base.errors import EngineError

READMISSION_SECONDS = 0.05
_acquired: ContextVar[tuple[str, Any] | None] = ContextVar("acquired", default=None)
"""The id and the handle of the replica that this task's request has gone to."""


class SurvivesReplicas:
    """Before any of verl's client classes."""

    max_losses: int
    sets_replicas_aside: bool
    """A balancer of the user's own cannot. Then a sample waits for its replica."""
    _load_balancer: Any

    async def generate(self, request_id: str, **arguments: Any) -> Any:
        deaths = itertools.count(1)
        while True:
            _acquired.set(None)
            try:
                return await super().generate(request_id, **arguments)  # type: ignore[misc]
            except (RayActorError, ReplicaLost) as error:
                if (acquired := _acquired.get()) is None:
                    raise
                server_id, server = acquired
                if isinstance(error, RayActorError) and (count := next(deaths)) > self.max_losses:
                    cause = f"a request was on {count} replica(s) when they died, and may be what kills them"
                    raise EngineError(await server.give_up.remote(f"{cause} (max_restarts)")) from error
            if self.sets_replicas_aside:
                await self._load_balancer.set_aside.remote(server_id, request_id)
            else:
                await _wait_for_any([server])

    async def _acquire_server(self, *args: Any, **kwargs: Any) -> tuple[str, Any]:
        while True:
            try:
                acquired = await super()._acquire_server(*args, **kwargs)  # type: ignore[misc]
            except RuntimeError:
                # verl's error for a balancer that has no replica.
                if not self.sets_replicas_aside or not (servers := await self._load_balancer.get_known.remote()):
                    raise
                await _wait_for_any(servers)
                await asyncio.sleep(READMISSION_SECONDS)
            else:
                _acquired.set(acquired)
                return acquired


async def _wait_for_any(servers: Iterable[Any]) -> None:
    async def why_not(server: Any) -> tuple[Any, str | None]:
        return server, await server.until_back.remote()

    answers = [asyncio.create_task(why_not(server)) for server in servers]
    try:
        for answer in asyncio.as_completed(answers):
            server, cause = await answer
            if cause is None:
                return
    finally:
        for task in answers:
            task.cancel()
    raise EngineError(await server.give_up.remote(f"no replica can serve: {cause}"))
