"""Listening on an address, and draining on SIGTERM."""

import contextlib
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp

from omni_rollout.base.errors import InputError
from omni_rollout.routes.guard import Guard, is_loopback

# Longer than a client keeps an idle connection, so that it never writes to one that is closing.
KEEP_ALIVE_SECONDS = 75


class Service:
    """Making one claims the address, so that a mistake in it shows before any engine is launched."""

    def __init__(self, host: str, port: int, api_key: str | None, max_body_bytes: int, drain_seconds: int) -> None:
        if not api_key and not is_loopback(host):
            message = f"{host!r} is not loopback, so it needs an API key: set OMNI_ROLLOUT_API_KEY or --api-key"
            raise InputError(message, "--host")
        self._api_key, self._max_body_bytes, self._drain_seconds = api_key, max_body_bytes, drain_seconds
        self._server: uvicorn.Server | None = None
        try:
            self._listener = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}", "--host, --port") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._listener.getsockname()[1]}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close()

    def run(
        self,
        app: ASGIApp,
        on_ready: Callable[[], Any] = lambda: None,
        before_drain: Callable[[], Awaitable[Any]] | None = None,
    ) -> None:
        """Until SIGTERM, SIGINT or `stop`. Open requests then get `drain_seconds` to finish."""
        config = uvicorn.Config(
            Guard(app, self._api_key, self._max_body_bytes),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=self._drain_seconds,
        )
        self._server = _Server(config, on_ready, before_drain)
        self._server.run([self._listener])

    def stop(self) -> None:
        if self._server is not None:
            self._server.should_exit = True


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, on_ready: Callable[[], Any], before_drain: Callable[[], Awaitable[Any]] | None
    ) -> None:
        super().__init__(config)
        self._on_ready, self._before_drain = on_ready, before_drain

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._before_drain is not None:
            await self._before_drain()
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own would raise the signal again after the drain, before the replicas are shut down."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self.handle_exit) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
