"""Sending weights as a colocated verl trainer does, with verl's own sender."""

import asyncio
import contextlib
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any
from unittest import mock

import ray
import torch
from torch import Tensor

from omni_rollout.weights.report import SyncReport

BUCKET_MIB = 32
"""At a real width some tensors are larger, and travel by handles of their own. So both ways are tried."""
_NOTHING_TO_WAIT_FOR = SimpleNamespace(**dict.fromkeys(("synchronize", "ipc_collect", "empty_cache"), lambda: None))


def send_as_verl(server: Any, weights: Mapping[str, Tensor], peft_config: Any = None) -> SyncReport:
    from verl.workers.rollout.vllm_rollout import bucketed_weight_transfer as verls

    link, has_ipc = ray.get(server.get_sync_link.remote()), torch.cuda.is_available()

    def send(rank: int, sent: Future) -> None:
        try:
            if has_ipc:
                torch.cuda.set_device(rank)
            sender = verls.BucketedWeightSender(f"ipc://{link.path(rank)}", BUCKET_MIB, use_shm=not has_ipc)
            own = ((name, tensor.cuda() if has_ipc else tensor) for name, tensor in weights.items())
            sent.set_result(asyncio.run(sender.async_send_weights(own)))
        except Exception as error:
            sent.set_exception(error)

    arguments = {"peft_config": peft_config, "base_sync_done": peft_config is not None, "use_shm": not has_ipc}
    update = server.collective_rpc.remote("update_weights_from_ipc", kwargs=arguments)
    ranks: list[Future] = [Future() for _ in range(link.ranks)]
    with contextlib.ExitStack() as stack:
        if not torch.accelerator.is_available():
            # verl takes such a machine for one with CUDA.
            stack.enter_context(mock.patch.object(verls, "get_torch_device", lambda: _NOTHING_TO_WAIT_FOR))
        for rank, sent in enumerate(ranks):
            # verl's sender has no timeout, so it must not keep this process alive.
            threading.Thread(target=send, args=(rank, sent), daemon=True).start()
        # The sender's own error comes first, since the receiver sees only that it has gone.
        for sent in ranks:
            sent.result(link.timeout)
    return ray.get(update)
