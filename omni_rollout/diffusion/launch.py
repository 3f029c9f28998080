"""The arguments that start `AsyncOmni` with our pipeline."""

from typing import Any

from vllm_omni.entrypoints.cli import serve
from vllm_omni.utils.tracking_parser import TrackingArgumentParser

from omni_rollout.api.command_line import parse_command_line, refuse_changes, to_command_line
from omni_rollout.api.config import ServerConfig
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.plugin import PIPELINE
from omni_rollout.diffusion.refusals import FIXED, INEXACT, UNSERVED


def engine_arguments(config: ServerConfig, folder: str, pipeline_arguments: dict[str, Any]) -> Any:
    rollout = config.rollout
    refuse_changes(INEXACT | UNSERVED, config.given, prefix="")
    refuse_changes(FIXED, config.engine_overrides)
    overrides = {key: value for key, value in config.engine_overrides.items() if key not in (*FIXED, "load_format")}
    backend = _attention_backend(config)
    attention = backend and "diffusion_attention_backend" not in overrides
    options = {
        "omni": True,
        "step_execution": True,
        "model_class_name": PIPELINE,
        "custom_pipeline_args": pipeline_arguments,
        "worker_extension_cls": "omni_rollout.diffusion.extension.DiffusionExtension",
        "dtype": rollout.dtype,
        "enforce_eager": rollout.enforce_eager,
        "max_num_seqs": rollout.max_num_seqs,
        "tensor_parallel_size": rollout.tensor_model_parallel_size,
        "enable_sleep_mode": rollout.enable_sleep_mode,
        "gpu_memory_utilization": rollout.gpu_memory_utilization,
        "seed": rollout.seed,
        "vae_use_tiling": rollout.vae_use_tiling,
        "trust_remote_code": config.model.trust_remote_code,
        "diffusion_attention_config": {"default": {"backend": backend}} if attention else None,
        "init_timeout": int(config.options.launch_timeout),
        "stage_init_timeout": int(config.options.launch_timeout),
    }
    parser = TrackingArgumentParser()
    command = serve.cmd_init()[0].subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parse_command_line(parser, ["serve", folder, *to_command_line(options | overrides, command)], command)
    # `vllm serve` does the same with its positional argument.
    arguments.model = folder
    refuse_changes(INEXACT, vars(arguments))
    if config.options.exact_batch and (ranks := arguments.tensor_parallel_size or 1) > 1:
        message = f"cannot be {ranks} with exact_batch, since sharded layers sum in another order; use more replicas"
        raise InputError(message, "tensor_model_parallel_size")
    return arguments


def _attention_backend(config: ServerConfig) -> str | None:
    """Of the engine's own blocks. None is the platform's fastest."""
    if config.rollout.dtype == "float32":
        # FlashAttention has no such kernel.
        return "TORCH_SDPA"
    # verl-omni demands this one beside exact mode's trainer, but exact steps are not taken by these blocks.
    is_demanded = config.options.exact_batch and config.rollout.rollout_attn_backend == "TORCH_SDPA"
    return None if is_demanded else config.rollout.rollout_attn_backend
