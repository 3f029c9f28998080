"""One request's time in `AsyncLLM`."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from omni_rollout.api.engine import Admission
from omni_rollout.tokens.faults import engine_call

T = TypeVar("T")


async def submit(
    llm: Any,
    engine_input: dict[str, Any],
    parameters: Any,
    admission: Admission,
    priority: int,
    is_enough: Callable[[], bool] = lambda: False,
) -> AsyncGenerator[Any, None]:
    """The engine's outputs, of which the last is finished. It comes early once `is_enough`, or the key is aborted."""
    with engine_call("the request"):
        outputs = await llm.add_request(admission.key, engine_input, parameters, priority=priority)
        finished = False
        try:
            # The engine forgets an abort that comes before the request.
            if admission.interrupted.is_set():
                await llm.abort(admission.key)
            while not finished:
                output = await outputs.get()
                finished = output.finished
                yield output
                if not finished and is_enough():
                    await llm.abort(outputs.request_id, internal=True)
        finally:
            if not finished and not llm.errored:
                await llm.abort(outputs.request_id, internal=True)


async def all_or_none(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """If one fails, the others are ended before this raises, so that none outlasts its admission."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except Exception:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        raise
