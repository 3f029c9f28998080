"""What a server must be set to for verl's trainers, beyond what its config says."""

import os
from collections.abc import Mapping
from typing import Any

from omni_rollout.api.config import HAS_TRAINER, RolloutMode, with_checkpoint_loaded, with_options, writes_tokens
from omni_rollout.base.errors import InputError
from omni_rollout.base.unserved import refuse_unserved_checkpoint
from omni_rollout.base.upstream import installed
from omni_rollout.base.validation import as_dict, plain
from omni_rollout.sampling.settings import TRAINER_DEFAULTS
from omni_rollout.verl.trainer_defaults import sampling_defaults
from omni_rollout.verl.versions import TRIED, reports_length

BATCH_INVARIANT = ("VLLM_BATCH_INVARIANT", "VLLM_OMNI_DIFFUSION_BATCH_INVARIANT")


def server_config(config: Any, rollout_mode: Any, model: Mapping[str, Any]) -> dict[str, Any]:
    given = with_conventions(with_output_mode(with_options(config, pixel_dtype="uint8"), model))
    mode = RolloutMode(plain(rollout_mode))
    if writes_tokens(given):
        given = _with_sampling(given, ignore_eos=given.get("ignore_eos"), blocked_token_ids=_placeholder_ids(model))
        given = _with_sampling(given, reports_length=reports_length())
        # A compiled model would pass over an adapter.
        given["enforce_eager"] = given.get("enforce_eager") or _sends_an_adapter(model)
    if mode is not RolloutMode.HYBRID:
        # Only a trainer in the same process is sure to send weights before the first request.
        given = with_checkpoint_loaded(given)
    if mode is RolloutMode.STANDALONE:
        # verl may put a server with GPUs of its own to sleep, and never wakes it.
        given["free_cache_engine"] = False
    return given


def batch_invariance(rollout: Mapping[str, Any]) -> dict[str, str]:
    """Upstream's switches for batch-invariant kernels, for a replica's environment."""
    asked = {"VLLM_BATCH_INVARIANT": "1"} if rollout.get("full_determinism") else {}
    return {name: os.environ[name] for name in BATCH_INVARIANT if name in os.environ} | asked


def with_conventions(rollout: dict[str, Any]) -> dict[str, Any]:
    """What the installed trainer means by its config. Only verl-omni's diffusion config has `val_kwargs.pipeline`."""
    rollout = rollout | {HAS_TRAINER: True}
    if not writes_tokens(rollout):
        # Its Wan trainer gives the model each timestep as an integer.
        rollout = _with_sampling(rollout, whole_timesteps=True)
    if "pipeline" not in (rollout.get("val_kwargs") or {}):
        return rollout
    if (degree := rollout.get("ulysses_degree")) not in (None, 1):
        # There it multiplies a replica's GPUs, and the trainer allows that for its own engine alone.
        devices = (rollout.get("tensor_model_parallel_size") or 1) * degree
        cure = f"tensor_model_parallel_size={devices} and engine_kwargs.vllm_omni.ulysses_degree={degree}"
        raise InputError(f"is for rollout.name=vllm_omni; leave it at 1, and set {cure}", "rollout.ulysses_degree")
    if defaults := sampling_defaults():
        rollout = _with_sampling(rollout, **{TRAINER_DEFAULTS: defaults})
    return rollout if installed("verl-omni") in (None, TRIED) else _with_sampling(rollout, for_verl_omni=True)


def with_output_mode(rollout: dict[str, Any], model: Mapping[str, Any]) -> dict[str, Any]:
    """A language model means tokens, and verl's options for vLLM then hold here too."""
    # No diffusion model's config has this key.
    if "hf_config_path" not in set(model):
        return rollout
    kwargs = as_dict(rollout.get("engine_kwargs"), "engine_kwargs")
    verls, ours = (as_dict(kwargs.get(name), f"engine_kwargs.{name}") for name in ("vllm", "vllm_omni"))
    return rollout | {"engine_kwargs": kwargs | {"vllm_omni": verls | {"output_mode": "ar"} | ours}}


def _with_sampling(rollout: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    rollout = with_options(rollout)
    options = rollout["engine_kwargs"]["omni_rollout"]
    options["sampling"] = defaults | as_dict(options.get("sampling"), "engine_kwargs.omni_rollout.sampling")
    return rollout


def _placeholder_ids(model: Mapping[str, Any]) -> list[int]:
    """The trainer looks for an image or a clip behind each, and fails on a response that holds one."""
    import transformers

    path = model.get("local_path") or model.get("path")
    refuse_unserved_checkpoint(str(path))
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=bool(model.get("trust_remote_code")))
    except (OSError, ValueError) as error:
        raise InputError(f"has no config of a language model: {error}", "model_config.path") from error
    config = getattr(config, "thinker_config", config)
    found = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return [token_id for token_id in found if token_id is not None]


def _sends_an_adapter(model: Mapping[str, Any]) -> bool:
    lora = model.get("lora") or {}
    is_adapted = model.get("lora_rank") or lora.get("rank") or model.get("lora_adapter_path")
    return bool(is_adapted and not lora.get("merge"))
