"""The entry point that makes our pipeline known to each of vllm-omni's processes."""

PIPELINE = "OmniRolloutPipeline"
OURS = "omni_rollout"
"""The key of `additional_config` under which the pipeline gets its arguments."""


def register() -> None:
    from vllm_omni.diffusion.registry import register_diffusion_model

    # With no post-process function, tensors reach the caller as they are.
    register_diffusion_model(PIPELINE, "omni_rollout.diffusion.pipeline", "LogProbPipeline")
