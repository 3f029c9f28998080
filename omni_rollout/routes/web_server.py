"""The one way in which an HTTP port is opened. Every app is behind a `Guard`."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn

from omni_rollout.base.errors import EngineError
from omni_rollout.routes.guard import MAX_BODY_BYTES, Guard

KEEP_ALIVE_SECONDS = 75
"""Longer than a client keeps an idle connection, so that it never writes to one that is closing."""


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
    def __init__(
        self, host: str, api_key: str | None = None, max_body_bytes: int = MAX_BODY_BYTES, drain_seconds: int = 2
    ) -> None:
        self.host, self.api_key = host, api_key
        self.port: int | None = None
        self._max_body_bytes, self._drain_seconds = max_body_bytes, drain_seconds
        self._listener: socket.socket | None = None
        self._running: tuple[uvicorn.Server, asyncio.Task] | None = None

    def listen(self, port: int = 0) -> None:
        """Claim the address before there is an app. 0 takes a free port."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        self._listener = socket.create_server((self.host, port), family=family)
        self.port = self._listener.getsockname()[1]

    async def start(self, app: Any) -> None:
        if self._listener is None:
            self.listen()
        assert self._listener is not None
        self._app = app
        config = uvicorn.Config(
            Guard(app, self.api_key, self._max_body_bytes, self.host),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=self._drain_seconds,
        )
        server = _EmbeddedServer(config)
        task = asyncio.create_task(server.serve([self._listener]))
        self._running = server, task
        while not server.started:
            if task.done():
                raise EngineError(f"the HTTP app did not start: {task.exception()!r}")
            await asyncio.sleep(0.01)

    async def move_to(self, host: str) -> None:
        await self.stop()
        self.host = host
        await self.start(self._app)

    async def stop(self) -> None:
        """Open requests get `drain_seconds` to finish."""
        if self._running is not None:
            server, task = self._running
            server.should_exit = True
            await task
            self._running = None
        self.close()

    def stop_waiting(self) -> None:
        """Cut a drain short."""
        if self._running is not None:
            self._running[0].force_exit = True

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None
