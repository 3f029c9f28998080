"""vllm-omni's diffusion worker, without what it asks of CUDA."""

import contextlib
import os
import tempfile
from pathlib import Path

import torch
from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker

from omni_rollout.cpu.cores import use_cores
from omni_rollout.cpu.heap import keep_freed_memory
from omni_rollout.cpu.native_ops import register_ops
from omni_rollout.cpu.offload import Offload
from omni_rollout.diffusion.plugin import OURS


class CpuDiffusionWorker(DiffusionWorker):
    _offload: Offload | None = None

    def init_device(self) -> None:
        ranks = self.od_config.num_gpus
        options = self.od_config.additional_config.get(OURS, {}).get("options", {})
        use_cores(options.get("threads"), ranks)
        keep_freed_memory()
        register_ops()
        if not torch.distributed.is_initialized():
            # Upstream's TCP store would listen on every interface.
            name = f"omni-rollout-group-{os.getppid()}-{self.od_config.master_port}"
            path = str(Path(tempfile.gettempdir()) / name)
            store = torch.distributed.FileStore(path, ranks) if ranks > 1 else torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=store, world_size=ranks, rank=self.rank)
        super().init_device()

    def sleep(self, level: int = 1) -> int:
        if self._offload is None:
            self._offload = Offload(self.model_runner.pipeline.parameters())
        return self._offload.freed_bytes

    def wake_up(self, tags: list[str] | None = None) -> bool:
        if self._offload is not None:
            self._offload.restore()
            self._offload = None
        return True

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()
