"""vLLM's CPU worker, without its native library."""

from typing import Any

import torch
from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler
from vllm.v1.worker.block_table import BlockTable
from vllm.v1.worker.cpu_worker import CPUWorker

from omni_rollout.base.upstream import patch
from omni_rollout.cpu import experts  # noqa: F401 - it registers itself
from omni_rollout.cpu.cores import use_cores
from omni_rollout.cpu.native_ops import register_ops
from omni_rollout.cpu.offload import offload
from omni_rollout.cpu.token_attention import compute_slot_mapping
from omni_rollout.sampling.noise import key_of
from omni_rollout.weights.host_copy import HostCopy

CACHE_BYTES, CACHE_TOKENS = 2**30, 2**17
"""The default cache is the smaller of these, but holds one whole context. Upstream's takes most of the memory."""


class CpuTokenWorker(CPUWorker):
    _offload: HostCopy | None = None

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        register_ops()
        # These two are alike in every release, and the native kernels behind them are not.
        patch(BlockTable, "compute_slot_mapping", compute_slot_mapping)
        patch(TopKTopPSampler, "forward_cpu", TopKTopPSampler.forward_native)
        use_cores(vllm_config.additional_config.get("threads"), vllm_config.parallel_config.world_size)
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = _cache_bytes(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        # Upstream replaces it with a warning, to protect a binding of threads that is not made here.
        set_num_threads = torch.set_num_threads
        super().init_device()
        torch.set_num_threads = set_num_threads

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Key each token's noise by its position, as the GPU's runner does.

        Upstream rewinds the generator of a request that is still in prefill, which a CPU generator cannot do.
        """
        runner = self.model_runner
        generators, prefilling = runner.input_batch.generators, {}
        for row in list(generators):
            request = runner.requests[runner.input_batch.req_ids[row]]
            generators[row].manual_seed(key_of(request.sampling_params.seed, request.num_tokens))
            if runner.discard_request_mask.np[row]:
                prefilling[row] = generators.pop(row)
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(prefilling)

    def sleep(self, level: int = 1) -> None:
        if self._offload is None:
            self._offload = offload(self.get_model().parameters())

    def wake_up(self, tags: list[str] | None = None) -> None:
        if self._offload is not None and (tags is None or "weights" in tags):
            self._offload.return_to_device()
            self._offload = None


def _cache_bytes(config: Any) -> int:
    model, parallel = config.model_config, config.parallel_config
    width = 2 * model.get_num_kv_heads(parallel) * model.get_head_size()
    token_bytes = max(1, model.get_num_layers(parallel) * width * model.dtype.itemsize)
    one_context = model.max_model_len + 2 * config.cache_config.block_size
    return token_bytes * max(one_context, min(CACHE_TOKENS, CACHE_BYTES // token_bytes))
