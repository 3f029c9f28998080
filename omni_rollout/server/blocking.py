"""A `RolloutServer` in this process, for code that has no event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from omni_rollout.server.actor import RolloutServer


class BlockingServer:
    """Has each of the server's methods as a plain call. A `with` block launches it and shuts it down."""

    def __init__(self, config: Any, model_config: Any) -> None:
        self._server = RolloutServer(config, model_config)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            self.launch_server()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.shutdown()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def submit(self, method: str, *args: Any, **kwargs: Any) -> Future:
        """Start a call without waiting for it."""
        return asyncio.run_coroutine_threadsafe(getattr(self._server, method)(*args, **kwargs), self._loop)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        getattr(self._server, method)
        return lambda *args, **kwargs: self.submit(method, *args, **kwargs).result()
