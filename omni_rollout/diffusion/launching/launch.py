"""The arguments that start `AsyncOmni` with our pipeline."""

from typing import Any

from vllm_omni.entrypoints.cli import serve
from vllm_omni.platforms import current_omni_platform
from vllm_omni.utils.tracking_parser import TrackingArgumentParser

from omni_rollout.api.command_line import FIELD, parse_command_line, refuse_changes, to_command_line
from omni_rollout.api.config import ServerConfig
from omni_rollout.base.devices import platform_setting
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.launching.engine_options import MISLEADING
from omni_rollout.diffusion.launching.refusals import FIXED, INEXACT, UNSERVED
from omni_rollout.diffusion.plugin import OURS, PIPELINE

MAX_BATCH_TOKENS = 32_768
"""The default size of a forward pass on one rank, unless the platform names its own."""
READ_HERE = ("load_format", "enable_cpu_offload", "usp")


def pass_tokens(config: ServerConfig, on_a_gpu: bool = False) -> int:
    usual = (
        MAX_BATCH_TOKENS if on_a_gpu else platform_setting(current_omni_platform, "max_batch_tokens", MAX_BATCH_TOKENS)
    )
    return config.options.max_batch_tokens or usual * config.parallelism.ulysses_degree


def device_memory(config: ServerConfig) -> float | None:
    """In bytes. None where the device's memory is the host's."""
    if config.options.device_memory:
        return config.options.device_memory * 2**30
    has_own = platform_setting(current_omni_platform, "has_own_memory", True)
    return current_omni_platform.get_device_total_memory() if has_own else None


def engine_arguments(config: ServerConfig, folder: str, pipeline_arguments: dict[str, Any]) -> Any:
    rollout, split = config.rollout, config.parallelism
    refuse_changes(INEXACT | UNSERVED, config.given, prefix="")
    refuse_changes(
        FIXED | MISLEADING | {"num_gpus": (split.ranks, "set tensor_model_parallel_size")}, config.engine_overrides
    )
    overrides = {key: value for key, value in config.engine_overrides.items() if key not in (*FIXED, *READ_HERE)}
    backend = _attention_backend(config)
    attention = backend and "diffusion_attention_backend" not in overrides
    options = {
        "omni": True,
        "step_execution": True,
        "model_class_name": PIPELINE,
        "worker_extension_cls": "omni_rollout.diffusion.extension.DiffusionExtension",
        "dtype": rollout.dtype,
        "enforce_eager": rollout.enforce_eager,
        "max_num_seqs": rollout.max_num_seqs,
        "tensor_parallel_size": split.tensor_ranks,
        "ulysses_degree": split.ulysses_degree,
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
    options |= overrides | {"additional_config": {OURS: pipeline_arguments}}
    arguments = parse_command_line(parser, ["serve", folder, *to_command_line(options, command)], command)
    # `vllm serve` does the same with its positional argument.
    arguments.model = folder
    refuse_changes(INEXACT, vars(arguments))
    if config.options.exact_batch and split.tensor_ranks > 1:
        message = f"cannot be {split.tensor_ranks} with exact_batch, since sharded layers sum in another order"
        raise InputError(f"{message}; use ulysses_degree, or more replicas", "tensor_model_parallel_size")
    if split.ulysses_degree > 1 and arguments.diffusion_compile_granularity == "full":
        raise InputError("cannot be full with ulysses_degree; unset it", f"{FIELD}.diffusion_compile_granularity")
    return arguments


def _attention_backend(config: ServerConfig) -> str | None:
    """Of the engine's own blocks. None is the platform's fastest."""
    if config.rollout.dtype == "float32":
        # FlashAttention has no such kernel.
        return "TORCH_SDPA"
    # verl-omni demands this one beside a trainer's `native`, but exact steps are not taken by these blocks.
    is_demanded = config.options.exact_batch and config.rollout.rollout_attn_backend == "TORCH_SDPA"
    return None if is_demanded else config.rollout.rollout_attn_backend
