"""A web server as a program's main work: it runs until SIGTERM, and then drains."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self

from starlette.types import ASGIApp

from omni_rollout.base.errors import InputError
from omni_rollout.routes.guard import is_loopback
from omni_rollout.routes.web_server import WebServer

POLL_SECONDS = 0.1


class Service:
    """Making one claims the address, so that a mistake in it shows before any engine is launched."""

    def __init__(self, host: str, port: int, api_key: str | None, max_body_bytes: int, drain_seconds: int) -> None:
        if not api_key and not is_loopback(host):
            message = f"{host!r} is not loopback, so it needs an API key: set OMNI_ROLLOUT_API_KEY or --api-key"
            raise InputError(message, "--host")
        self._web, self._is_stopping = WebServer(host, api_key, max_body_bytes, drain_seconds), False
        try:
            self._web.listen(port)
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}", "--host, --port") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._web.port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._web.close()

    def run(
        self,
        app: ASGIApp,
        on_ready: Callable[[], Any] = lambda: None,
        before_drain: Callable[[], Awaitable[Any]] | None = None,
    ) -> None:
        """Until SIGTERM, SIGINT or `stop`. Open requests then get `drain_seconds` to finish."""

        async def serve() -> None:
            await self._web.start(app)
            on_ready()
            while not self._is_stopping:
                await asyncio.sleep(POLL_SECONDS)
            if before_drain is not None:
                await before_drain()
            await self._web.stop()

        with self._stopping_on_signals():
            asyncio.run(serve())

    def stop(self) -> None:
        self._is_stopping = True

    @contextlib.contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        def handle(number: int, _: object) -> None:
            if self._is_stopping and number == signal.SIGINT:
                self._web.stop_waiting()
            self.stop()

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
