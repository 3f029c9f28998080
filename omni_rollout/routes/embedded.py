"""Serving an engine's OpenAI-style app on loopback."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn

from omni_rollout.base.errors import EngineError
from omni_rollout.routes.guard import Guard

MAX_BODY_BYTES = 2**28


def replica_host(replica_rank: int) -> str:
    """A loopback address for each replica. verl keys replicas on host and port, and two nodes can pick one port."""
    return str(ipaddress.ip_address("127.0.0.1") + replica_rank)


def free_ports(host: str, count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((host, 0))).getsockname()[1] for _ in range(count)]


class _EmbeddedServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the program that holds the rollout server."""
        yield


class WebServer:
    def __init__(self, host: str, api_key: str | None = None) -> None:
        self.host, self.api_key = host, api_key
        self.port: int | None = None
        self._running: tuple[uvicorn.Server, asyncio.Task] | None = None

    async def start(self, app: Any) -> None:
        self._app, listener = app, socket.create_server((self.host, 0))
        app = Guard(app, self.api_key, MAX_BODY_BYTES) if self.api_key else app
        config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=2)
        server = _EmbeddedServer(config)
        task = asyncio.create_task(server.serve([listener]))
        self._running = server, task
        while not server.started:
            if task.done():
                raise EngineError(f"the HTTP app did not start: {task.exception()!r}")
            await asyncio.sleep(0.01)
        self.port = listener.getsockname()[1]

    async def move_to(self, host: str) -> None:
        await self.stop()
        self.host = host
        await self.start(self._app)

    async def stop(self) -> None:
        if self._running is not None:
            (server, task), self._running = self._running, None
            server.should_exit = True
            await task
