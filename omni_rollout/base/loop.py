"""An event loop on a thread of its own, so that health checks run while the caller trains."""

import asyncio
import concurrent.futures
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from omni_rollout.base.errors import UnavailableError

P = ParamSpec("P")
T = TypeVar("T")
Owner = TypeVar("Owner", bound="LoopOwner")


class LoopThread:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()
        self._stop = asyncio.Event()
        self.closed = False

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        with self._lock:
            if self.closed:
                work.close()
                raise UnavailableError("it has been shut down")
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._run, args=(self._loop,), name="omni-rollout", daemon=True).start()
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        with self._lock:
            if self._loop is not None and not self.closed:
                self._loop.call_soon_threadsafe(self._stop.set)
            self.closed = True

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        async def until_stopped() -> None:
            await self._stop.wait()
            # Callers that were failed by the shutdown are still putting their errors together.
            if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(tasks, timeout=5)

        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(until_stopped())


class LoopOwner:
    _thread: LoopThread


def twins(
    method: Callable[Concatenate[Owner, P], Coroutine[Any, Any, T]],
) -> tuple[Callable[Concatenate[Owner, P], T], Callable[Concatenate[Owner, P], Coroutine[Any, Any, T]]]:
    """A blocking form of `method`, and one for any event loop. Both run it on its owner's loop."""

    @functools.wraps(method)
    def blocking(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        future = self._thread.submit(method(self, *args, **kwargs))
        try:
            return future.result()
        finally:
            # Ctrl-C ends the work too.
            future.cancel()

    @functools.wraps(method)
    async def awaitable(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self._thread.submit(method(self, *args, **kwargs)))

    return blocking, awaitable


class Background:
    """Tasks that outlive their caller. The loop logs what they raise."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def cancel(self) -> None:
        if tasks := set(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
