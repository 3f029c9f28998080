"""vllm-omni's diffusion worker, without what it asks of CUDA."""

import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from vllm_omni.diffusion.worker import diffusion_worker
from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker

from omni_rollout.base.upstream import patch
from omni_rollout.cpu.cores import use_cores
from omni_rollout.cpu.heap import keep_freed_memory
from omni_rollout.cpu.native_ops import register_ops
from omni_rollout.cpu.offload import offload
from omni_rollout.diffusion.plugin import OURS
from omni_rollout.weights.host_copy import HostCopy


class _TorchWithoutStreams:
    def __getattr__(self, name: str) -> Any:
        if name == "Stream":
            # Without a copy's delay, an output can overtake the message that announces it, and is then lost.
            return lambda **_: SimpleNamespace(synchronize=lambda: time.sleep(0.02))
        return getattr(torch, name)


@functools.cache
def _send_outputs_without_a_stream() -> None:
    """For pipelines that take whole requests, as verl-omni's do, a worker's process copies outputs on a CUDA stream."""
    patch(diffusion_worker, "torch", _TorchWithoutStreams())
    pack: Any = patch(diffusion_worker, "pack_diffusion_output_shm", lambda output, **_: pack(output))


@functools.cache
def _copy_received_weights() -> None:
    """verl counts on the move to a GPU to copy each tensor out of shared memory, before it closes that."""
    from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightReceiver

    def receive_copies(receiver: Any, on_bucket_received: Callable[..., Any]) -> Any:
        return receive(receiver, lambda bucket: on_bucket_received([(name, x.clone()) for name, x in bucket]))

    receive = patch(BucketedWeightReceiver, "receive_weights", receive_copies)


class CpuDiffusionWorker(DiffusionWorker):
    _offload: HostCopy | None = None

    def init_device(self) -> None:
        ranks = self.od_config.num_gpus
        options = self.od_config.additional_config.get(OURS, {}).get("options", {})
        use_cores(options.get("threads"), ranks)
        keep_freed_memory()
        register_ops()
        if not self.od_config.step_execution:
            _send_outputs_without_a_stream()
        if str(self.od_config.worker_extension_cls).startswith("verl_omni."):
            _copy_received_weights()
        if not torch.distributed.is_initialized():
            # Upstream's TCP store would listen on every interface.
            name = f"omni-rollout-group-{os.getppid()}-{self.od_config.master_port}"
            path = str(Path(tempfile.gettempdir()) / name)
            store = torch.distributed.FileStore(path, ranks) if ranks > 1 else torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=store, world_size=ranks, rank=self.rank)
        super().init_device()

    def sleep(self, level: int = 1) -> int:
        if self._offload is None:
            self._offload = offload(self.model_runner.pipeline.parameters())
        return self._offload.nbytes

    def wake_up(self, tags: list[str] | None = None) -> bool:
        if self._offload is not None:
            self._offload.return_to_device()
            self._offload = None
        return True

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()
