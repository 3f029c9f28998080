"""What becomes of each option of `vllm serve --omni` on a diffusion replica."""

from collections.abc import Iterator, Mapping
from typing import Any

from omni_rollout.diffusion.launching.refusals import FIXED, INEXACT

EFFECTIVE = {
    *("omni", "dtype", "enforce_eager", "load_format", "trust_remote_code", "max_num_seqs", "enable_sleep_mode"),
    *("tensor_parallel_size", "ulysses_degree", "distributed_executor_backend", "worker_extension_cls", "master_port"),
    *("diffusion_attention_backend", "diffusion_attention_config", "fastvideo_vsa_topk", "fa_deterministic"),
    *("diffusion_compile_granularity", "diffusion_compile_dynamic", "init_timeout", "stage_init_timeout"),
    *("enable_cpu_offload", "vae_use_slicing", "vae_use_tiling", "log_stats", "enable_orch_monitor"),
    # Files that can set the others. The worker refuses what they may not.
    *("config", "deploy_config", "strategy_config", "stage_overrides"),
    # Of the replica's own HTTP routes.
    *("api_key", "served_model_name", "middleware", "root_path", "enable_request_id_headers"),
    *("allow_credentials", "allowed_origins", "allowed_methods", "allowed_headers"),
}

_OFFLOADS = "an update would not reach offloaded blocks; use omni_rollout.encoders or tensor_model_parallel_size"
_CHOOSES_FILES = None, "the checkpoint is read from model_config.path alone; download the one you want, and name it"
_ONE_NODE = "a replica is on one node; use more replicas"
MISLEADING: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("enable_layerwise_offload", "enable_distributed_layerwise_offload"), (False, _OFFLOADS)),
    "diffusion_offload_config": (None, _OFFLOADS),
    "cpu_offload_gb": (0, _OFFLOADS),
    "host_weight_runtime_mode": ("disabled", _OFFLOADS),
    "use_hsdp": (False, "an update would not reach its shards; use tensor_model_parallel_size"),
    "text_encoder_tp_size": (1, "a sharded encoder gives other embeddings; it is on rank 0, see omni_rollout.encoders"),
    "vae_patch_parallel_size": (1, "a group's decoding is spread over the ranks already; for memory, vae_use_tiling"),
    "enable_expert_parallel": (False, "no family has experts"),
    "diffusion_kv_cache_dtype": ("auto", "a trainer could not replay quantized attention"),
    "diffusion_load_format": ("default", "the model family loads the checkpoint"),
    "flow_shift": (None, "it is a sampling setting; set omni_rollout.sampling.flow_shift"),
    "boundary_ratio": (None, "the trainer takes it from the checkpoint, and so must the rollout"),
    "default_sampling_params": (None, "set rollout.pipeline, or omni_rollout.sampling"),
    "lora_modules": (None, "send the adapter with update_weights"),
    "nnodes": (1, _ONE_NODE),
    "omni_dp_size_local": (1, _ONE_NODE),
    "device_ids": (None, "a replica takes the devices that it can see; set CUDA_VISIBLE_DEVICES"),
    **dict.fromkeys(("revision", "tokenizer", "tokenizer_revision", "auxiliary_text_encoder"), _CHOOSES_FILES),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile"), (None, "a replica's routes have no TLS; put a proxy before it")),
}
"""Each asks for memory, devices or results that it would not give, unless it has this value."""
SET_BY_THE_LAUNCH = {"enable_cpu_offload": (False, "set it in engine_kwargs.vllm_omni, and not in a deploy config")}
JUDGED = {*EFFECTIVE, *MISLEADING, *FIXED, *INEXACT, "usp", "ring", "num_gpus"}


def idle_options(overrides: Mapping[str, Any]) -> Iterator[str]:
    """These harm nothing, and configs that have them launch."""
    for key in sorted(key for key, value in overrides.items() if value is not None and key not in JUDGED):
        yield f"engine_kwargs.vllm_omni.{key} has no effect on a diffusion replica; unset it"
