"""vLLM's CPU platform, for a wheel that was built without CPU kernels."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform

# Ray empties it for an actor with no GPU. vLLM takes that for a GPU still to come, and leaves Triton switched on.
if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    del os.environ["CUDA_VISIBLE_DEVICES"]

BLOCK_SIZE = 32


class PlainCpuPlatform(CpuPlatform):
    # inductor needs a C++ compiler at run time.
    simple_compile_backend = "eager"
    keys_noise_by_position = True
    """The worker draws a seeded token's noise from the seed and the token's position."""

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """There are none."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise NotImplementedError("latent and sparse attention need a GPU, or vLLM's native CPU build")
        return "omni_rollout.cpu.token_attention.PagedSdpaBackend"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        # The diffusion engine builds a config with no model, and keeps its own defaults.
        if vllm_config.model_config is not None:
            vllm_config.compilation_config.mode = CompilationMode.NONE
            vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
        executor, worker = parallel.distributed_executor_backend, parallel.worker_cls
        super().check_and_update_config(vllm_config)
        if vllm_config.model_config is None:
            return
        # Upstream adds a process to bind threads in, which costs another round of imports.
        parallel.distributed_executor_backend = executor
        # Binding wants a NUMA node for each rank. The worker shares out the cores itself.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        if worker == "auto":
            parallel.worker_cls = "omni_rollout.cpu.token_worker.CpuTokenWorker"
        if not cache.user_specified_block_size:
            cache.block_size = BLOCK_SIZE
