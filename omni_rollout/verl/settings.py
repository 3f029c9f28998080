"""What a server must be set to for verl-omni's trainer, beyond what its config says."""

from typing import Any

from omni_rollout.api.config import RolloutMode, with_checkpoint_loaded, with_options
from omni_rollout.base.validation import as_dict, plain


def server_config(config: Any, rollout_mode: Any) -> dict[str, Any]:
    given = with_options(config, pixel_dtype="uint8")
    kwargs, mode = given["engine_kwargs"], RolloutMode(plain(rollout_mode))
    if as_dict(kwargs.get("vllm_omni"), "engine_kwargs.vllm_omni").get("output_mode") != "ar":
        # Its Wan trainer gives the model each timestep as an integer.
        kwargs["omni_rollout"]["sampling"] = {"whole_timesteps": True, **(kwargs["omni_rollout"].get("sampling") or {})}
    if mode is not RolloutMode.HYBRID:
        # Only a trainer in the same process is sure to send weights before the first request.
        given = with_checkpoint_loaded(given)
    if mode is RolloutMode.STANDALONE:
        # verl may put a server with GPUs of its own to sleep, and never wakes it.
        given["free_cache_engine"] = False
    return given
