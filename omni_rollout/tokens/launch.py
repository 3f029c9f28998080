"""A rollout config as the arguments of vLLM's engine."""

from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from omni_rollout.api.command_line import parse_command_line, refuse_changes, to_command_line
from omni_rollout.api.config import ServerConfig
from omni_rollout.base.errors import InputError
from omni_rollout.base.unserved import refuse_unserved_checkpoint
from omni_rollout.tokens.faults import refusing
from omni_rollout.tokens.model.dummy_loader import LOAD_FORMAT

# The values that rollouts can work with, and why.
FIXED = {
    "logprobs_mode": ("processed_logprobs", "log-probs are those of the distribution that was sampled"),
    "data_parallel_size": (1, "use more replicas"),
    "pipeline_parallel_size": (1, "use tensor_parallel_size"),
    "enable_lora": (False, "send the adapter with update_weights"),
    "skip_tokenizer_init": (False, "outputs carry their text"),
    "worker_extension_cls": ("omni_rollout.tokens.extension.TokenExtension", "weight sync needs it"),
}
TRAINER_KEYS = (
    *("max_model_len", "max_num_batched_tokens", "enable_chunked_prefill", "enable_prefix_caching"),
    "quantization",
)
MAX_BEAM_WIDTH = 64
MODEL_CLASSES = {
    # vllm-omni registers its own class under this name, which runs only as a stage of its own engine.
    "Qwen3OmniMoeForConditionalGeneration": "omni_rollout.tokens.model.qwen3_omni:Thinker",
    "Qwen2_5_VLForConditionalGeneration": "omni_rollout.tokens.model.qwen_vl:Qwen25VL",
    "Qwen2VLForConditionalGeneration": "omni_rollout.tokens.model.qwen_vl:Qwen2VL",
}


def engine_arguments(config: ServerConfig) -> AsyncEngineArgs:
    rollout = config.rollout
    overrides = {key: value for key, value in config.engine_overrides.items() if value is not None}
    # An option of vLLM's HTTP server, not of its engine. The renderer reads it.
    overrides.pop("chat_template", None)
    # verl-omni's way of choosing the thinker. The checkpoint says which model it is.
    overrides.pop("pipeline_name", None)
    refuse_changes({"pipeline_mode": ("thinker_only", "a talker is not served")}, overrides)
    overrides.pop("pipeline_mode", None)
    if config.weights_arrive_by_sync:
        overrides["load_format"] = LOAD_FORMAT
    refuse_changes(FIXED, overrides)
    overrides |= {key: allowed for key, (allowed, _) in FIXED.items()}
    options: dict[str, Any] = {
        "model": config.model.path,
        "trust_remote_code": config.model.trust_remote_code,
        "dtype": rollout.dtype,
        "load_format": rollout.load_format,
        "enforce_eager": rollout.enforce_eager,
        "max_num_seqs": rollout.max_num_seqs,
        "tensor_parallel_size": rollout.tensor_model_parallel_size,
        "enable_sleep_mode": rollout.enable_sleep_mode and current_platform.is_sleep_mode_available(),
        "gpu_memory_utilization": rollout.gpu_memory_utilization,
        "seed": rollout.seed,
        "scheduling_policy": "priority",
        "max_logprobs": max(2 * MAX_BEAM_WIDTH, config.given.get("topk_log_probs") or 0),
        # The engine holds one backend. With `auto`, a schema that xgrammar cannot read would be checked by another.
        "structured_outputs_config": {"backend": "xgrammar"},
        "enable_return_routed_experts": config.given.get("enable_rollout_routing_replay") or None,
        "additional_config": {"threads": config.options.threads},
        **{key: config.given.get(key) for key in TRAINER_KEYS},
    }
    if batched := overrides.get("max_num_batched_tokens", options["max_num_batched_tokens"]):
        options["max_num_seqs"] = min(rollout.max_num_seqs, batched) if isinstance(batched, int) else None
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = AsyncEngineArgs.from_cli_args(parse_command_line(parser, to_command_line(options | overrides, parser)))
    arguments.model_class_overrides = MODEL_CLASSES | arguments.model_class_overrides
    return arguments


def engine_config(config: ServerConfig) -> Any:
    """vLLM's whole config, with what depends on the model."""
    arguments = engine_arguments(config)
    refuse_unserved_checkpoint(config.model.path)
    with refusing("model_config"):
        made = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    model, kernels = made.model_config, made.kernel_config
    if arguments.enable_return_routed_experts and not model.is_moe:
        raise InputError("needs a model with a mixture of experts", "enable_rollout_routing_replay")
    if model.is_moe and not model.quantization and kernels.moe_backend == "auto" and current_platform.is_cuda_alike():
        # The other kernels repack the experts' weights, which then cannot be replaced.
        kernels.moe_backend = "triton"
    return made
