"""Settings that a diffusion replica refuses by name, where passing over them would mislead."""

_SPLITS_SEQUENCES = 1, "sequence parallelism does not replay; use tensor_model_parallel_size, or more replicas"
_QUANTIZES = None, "a trainer could not replay quantized layers, and an update cannot load into them; unset it"
INEXACT = {
    **dict.fromkeys(("ulysses_degree", "ring_degree", "allgather_degree", "sequence_parallel_size"), _SPLITS_SEQUENCES),
    **dict.fromkeys(("quantization", "quantization_config", "diffusion_quantization_config"), _QUANTIZES),
}
# verl's rollout keys that ask for what a diffusion replica cannot do, each with the value that asks for nothing.
UNSERVED = {
    "expert_parallel_size": (1, "no family has experts; set it to 1"),
    "enable_rollout_routing_replay": (False, "no family has experts; set it to false"),
    "llm_calculate_log_probs": (False, "no family writes tokens; set it to false"),
    "full_determinism": (False, "batches form as requests arrive, and rounding follows them; set it to false"),
    "external_lib": (None, "verl-omni's pipelines are not run; add a model family instead"),
    "mtp.enable": (False, "it is for policies that write tokens; set it to false"),
    "disaggregation.enabled": (False, "it is for policies that write tokens; set it to false"),
}

# The engine's options that the pipeline can work with at one value only.
FIXED = {
    "step_execution": (True, "rollouts are always batched by step"),
    "cfg_parallel_size": (1, "both guidance branches run in one batch"),
    "data_parallel_size": (1, "use more replicas"),
    "pipeline_parallel_size": (1, "use tensor_parallel_size"),
    "cache_backend": ("none", "a trainer could not replay steps that were approximated"),
    "lora_path": (None, "send the adapter with update_weights"),
    "custom_pipeline_args": (None, "add a model family instead"),
    "model_class_name": (None, "set model_config.architecture"),
}
