"""Slowing vllm-omni's two loops that look for outputs every millisecond.

A lone worker shares their process, so each look takes the interpreter's lock from it, and on a CPU a core too.
"""

import asyncio
from typing import Any

from vllm_omni.engine import orchestrator
from vllm_omni.entrypoints import async_omni_base

POLL_SECONDS = 0.02


class _PatientAsyncio:
    """The orchestrator's interval is a literal, so its view of `asyncio` is all that can be changed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(asyncio, name)

    @staticmethod
    async def sleep(delay: float) -> None:
        await asyncio.sleep(delay and max(delay, POLL_SECONDS))


def poll_less_often() -> None:
    orchestrator.asyncio = _PatientAsyncio()
    async_omni_base._FINAL_OUTPUT_IDLE_SLEEP_S = POLL_SECONDS
