"""What a server must be set to for verl's trainers, beyond what its config says."""

from typing import Any

from omni_rollout.api.config import RolloutMode, with_checkpoint_loaded, with_options
from omni_rollout.base.validation import as_dict, plain


def server_config(config: Any, rollout_mode: Any, model: Any = None) -> dict[str, Any]:
    given = with_options(config, pixel_dtype="uint8")
    kwargs, mode = given["engine_kwargs"], RolloutMode(plain(rollout_mode))
    engine = as_dict(kwargs.get("vllm_omni"), "engine_kwargs.vllm_omni")
    if "response_length" in given and "pipeline" not in given:
        # verl's own config, for a language model. Its options for vLLM hold here too.
        engine = kwargs["vllm_omni"] = (
            as_dict(kwargs.get("vllm"), "engine_kwargs.vllm") | {"output_mode": "ar"} | engine
        )
    if engine.get("output_mode") == "ar":
        defaults = {"ignore_eos": given.get("ignore_eos"), "blocked_token_ids": _placeholder_ids(model)}
        # A compiled model would pass over an adapter.
        given["enforce_eager"] = given.get("enforce_eager") or _sends_an_adapter(model)
    else:
        # Its Wan trainer gives the model each timestep as an integer.
        defaults = {"whole_timesteps": True}
    kwargs["omni_rollout"]["sampling"] = defaults | (kwargs["omni_rollout"].get("sampling") or {})
    if mode is not RolloutMode.HYBRID:
        # Only a trainer in the same process is sure to send weights before the first request.
        given = with_checkpoint_loaded(given)
    if mode is RolloutMode.STANDALONE:
        # verl may put a server with GPUs of its own to sleep, and never wakes it.
        given["free_cache_engine"] = False
    return given


def _placeholder_ids(model: Any) -> list[int] | None:
    """The trainer looks for an image or a clip behind each, and fails on a response that holds one."""
    processor = getattr(model, "processor", None)
    tokens = filter(None, (getattr(processor, f"{kind}_token", None) for kind in ("image", "video", "audio")))
    return processor and [processor.tokenizer.convert_tokens_to_ids(str(token)) for token in tokens]


def _sends_an_adapter(model: Any) -> bool:
    lora = getattr(model, "lora", None) or {}
    is_adapted = getattr(model, "lora_rank", 0) or lora.get("rank") or getattr(model, "lora_adapter_path", None)
    return bool(is_adapted and not lora.get("merge"))
