"""Settings that a diffusion replica refuses by name, where passing over them would mislead."""

from pathlib import Path

from omni_rollout.api.config import ServerConfig
from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.sequence_split import SequenceSplit

_SPLITS_SEQUENCES = 1, "it does not replay with padded prompts or any count of tokens; use ulysses_degree"
_QUANTIZES = None, "a trainer could not replay quantized layers, and an update cannot load into them; unset it"
INEXACT = {
    **dict.fromkeys(("ring_degree", "allgather_degree"), _SPLITS_SEQUENCES),
    **dict.fromkeys(("quantization", "quantization_config", "diffusion_quantization_config"), _QUANTIZES),
}
# verl's rollout keys that ask for what a diffusion replica cannot do, each with the value that asks for nothing.
UNSERVED = {
    "sequence_parallel_size": (1, "use ulysses_degree"),
    "expert_parallel_size": (1, "no family has experts; set it to 1"),
    "enable_rollout_routing_replay": (False, "no family has experts; set it to false"),
    "full_determinism": (False, "batches form as requests arrive, and rounding follows them; set it to false"),
    "external_lib": (None, "verl-omni's pipelines are not run; add a model family instead"),
    "mtp.enable": (False, "it is for autoregressive policies; set it to false"),
    "disaggregation.enabled": (False, "it is for autoregressive policies; set it to false"),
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


def sequence_split_of(family: Family) -> SequenceSplit:
    if (plan := family.sequence_split()) is None:
        message = f"{family.checkpoint.architecture} has no sequence parallelism; use more replicas"
        raise InputError(message, "ulysses_degree")
    return plan


def other_transformer(family: Family, config: ServerConfig) -> str | None:
    """The key with which a trainer's config names a transformer that the engine does not load."""
    model, checkpoint = config.model, family.checkpoint
    if model.config_path:
        is_ours = Path(model.config_path).expanduser().resolve() == checkpoint.folder_of("transformer").resolve()
        return None if is_ours else "model.config_path"
    is_ours = model.transformer_subfolder in ("transformer", checkpoint.folder_of("transformer").name)
    return None if is_ours else "model.transformer_subfolder"


def check_family(family: Family, config: ServerConfig) -> None:
    for part in filter(family.checkpoint.has, family.transformer_parts):
        if family.checkpoint.config(part).get("quantization_config"):
            raise InputError("is quantized, so no update could load into it; use the full-precision one", "model")
    if not config.has_trainer and (key := other_transformer(family, config)):
        raise InputError("names another transformer than the checkpoint's; put that one in the checkpoint", key)
    if config.given.get("llm_calculate_log_probs") and not family.trained_encoders:
        raise InputError("cannot be True: only dual_grpo writes tokens; set it to false", "llm_calculate_log_probs")
    if config.parallelism.tensor_ranks > 1 and not family.shards:
        message = f"must be 1, since {family.checkpoint.architecture} has no tensor parallelism; use more replicas"
        raise InputError(message, "tensor_model_parallel_size")
    if config.parallelism.ulysses_degree > 1:
        sequence_split_of(family)
