"""The changes to vllm-omni for which it has no hook. tests/unit/diffusion/test_patches.py shows the fault of each."""

import asyncio
import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import zmq
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.distributed.device_communicators import shm_broadcast
from vllm_omni.engine import orchestrator

from omni_rollout.base.upstream import module_of, patch, patched

POLL_SECONDS = 0.02


def keep_caches_in_instances(transformer: nn.Module) -> None:
    """A method under `lru_cache` keeps its module for ever, and with it memory that the next launch needs freed."""
    for module in transformer.modules():
        for name, method in vars(type(module)).items():
            if hasattr(method, "cache_parameters"):
                cache = functools.lru_cache(**method.cache_parameters())
                patch(module, name, cache(types.MethodType(method.__wrapped__, module)))


def keep_sums_across_ranks(transformer: nn.Module) -> None:
    """LTX-2's sharded norm takes an all-reduce to be in place. On a GPU it is not, and the sum would be dropped."""
    module: Any
    for module in transformer.modules():
        if type(module).__name__ == "TensorParallelRMSNorm":
            patch(module, "_all_reduce", _reduce_in_place)


def _reduce_in_place(values: Tensor) -> None:
    values.copy_(tensor_model_parallel_all_reduce(values))


@contextlib.contextmanager
def polling_less_often() -> Iterator[None]:
    """Two loops look for outputs every millisecond, and each look takes the interpreter's lock from a lone worker."""

    async def sleep(delay: float) -> None:
        await asyncio.sleep(delay and max(delay, POLL_SECONDS))

    with contextlib.ExitStack() as patches:
        # The orchestrator's interval is a literal, so its view of `asyncio` is all that can be changed.
        patches.enter_context(
            patched(orchestrator, "asyncio", types.SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
        )
        if (outputs := module_of("output_loop")) is not None:
            patches.enter_context(patched(outputs, "_FINAL_OUTPUT_IDLE_SLEEP_S", POLL_SECONDS))
        yield


@contextlib.contextmanager
def plain_streams() -> Iterator[None]:
    """A worker in this process would put its name before every line that the program prints from then on."""
    plain = [stream for stream in (sys.stdout, sys.stderr) if "write" not in getattr(stream, "__dict__", ())]
    try:
        yield
    finally:
        for stream in plain:
            getattr(stream, "__dict__", {}).pop("write", None)


def queues_in_one_context() -> contextlib.AbstractContextManager[None]:
    """Each queue to the workers makes a ZeroMQ context, and nothing closes it after a shutdown or a failed launch.

    If the garbage collector comes to that context before its sockets, it waits for them for ever, in whichever thread
    it has interrupted. The process's own context is never collected.
    """
    return patched(shm_broadcast, "Context", zmq.Context.instance)
