"""A `RolloutServer` in this process, for code that has no event loop."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from omni_rollout.base.loop import LoopThread
from omni_rollout.server.actor import RolloutServer


class BlockingServer:
    """Has each of the server's methods as a plain call. A `with` block launches it and shuts it down."""

    def __init__(self, config: Any, model_config: Any) -> None:
        self._server, self._thread = RolloutServer(config, model_config), LoopThread()

    def __enter__(self) -> Self:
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
            self._thread.close()

    def submit(self, method: str, *args: Any, **kwargs: Any) -> Future:
        """Start a call without waiting for it."""
        return self._thread.submit(getattr(self._server, method)(*args, **kwargs))

    def __getattr__(self, method: str) -> Callable[..., Any]:
        getattr(self._server, method)
        return lambda *args, **kwargs: self.submit(method, *args, **kwargs).result()
