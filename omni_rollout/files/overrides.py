"""Which keys of a recipe a `key=value` argument sets."""

import re
from collections.abc import Iterator
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from omni_rollout.base.errors import InputError, did_you_mean
from omni_rollout.pipelines.registry import family_keys
from omni_rollout.sampling.settings import SamplingSettings

VERL_ROOT = "actor_rollout_ref"
SECTIONS = ("model", "rollout")
LORA = "rollout.engine_kwargs.omni_rollout.lora"
_SAMPLING_KEYS = tuple(SamplingSettings.model_fields)
_SAMPLING_PLACES = ("rollout.pipeline", "rollout.algo", "rollout.engine_kwargs.omni_rollout.sampling")
# The other sampling keys live in `rollout.pipeline`.
_ALGO_KEYS = (
    *("noise_level", "sde_type", "sde_window_size", "sde_window_range", "sde_window_seed"),
    *("sde_contiguous", "sample_strategy", "iters_per_group", "logprobs", "trajectory", "share_start"),
    *("seed", "group_seed", "global_steps", "tail_steps"),
)
ROLLOUT_KEYS = (
    *("n", "name", "seed", "dtype", "load_format", "enforce_eager", "max_num_seqs", "step_execution"),
    *("tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size", "rollout_attn_backend"),
    *("enable_sleep_mode", "free_cache_engine", "gpu_memory_utilization", "pipeline", "algo", "engine_kwargs"),
    *("temperature", "top_p", "top_k", "repetition_penalty", "ignore_eos", "prompt_length", "response_length"),
    *("max_model_len", "max_num_batched_tokens", "enable_prefix_caching", "enable_chunked_prefill"),
    *("calculate_log_probs", "logprobs_mode", "ulysses_degree"),
)
MODEL_KEYS = (
    *("path", "local_path", "architecture", "algorithm", "trust_remote_code"),
    *("lora_rank", "lora_alpha", "target_modules", "lora_adapter_path", "config_path", "transformer_subfolder"),
)


def apply_override(config: DictConfig, root: str, override: str) -> None:
    key, equals, text = override.partition("=")
    key = key.strip().lstrip("+")
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
        raise InputError(f"{override!r} is not an override of the form key=value")
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        for target in _targets(config, root, key):
            OmegaConf.update(config, target, parsed["value"], force_add=True)
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError, LookupError) as error:
        raise InputError(f"cannot be set to {text!r}: {first_line(error)}", key) from None


def _targets(config: DictConfig, root: str, key: str) -> list[str]:
    """The full keys that an override sets."""
    written = set(_dotted_keys(OmegaConf.to_container(config)))
    short = key.removeprefix(f"{VERL_ROOT}.")
    head, _, tail = short.partition(".")
    name = tail or head
    # verl-omni keeps the algorithm with the model, and the server reads it from there.
    home = "model" if name == "algorithm" else "rollout.algo" if name in _ALGO_KEYS else "rollout.pipeline"
    if head == "rollout" and tail in _SAMPLING_KEYS and tail not in ROLLOUT_KEYS and root + short not in written:
        raise InputError(f"would have no effect; write {tail}=... or {home}.{tail}=...", key)
    if short == "lora":
        return [root + LORA]
    if head in SECTIONS:
        return [root + short]
    if short in _SAMPLING_KEYS or (short in family_keys() and short not in ROLLOUT_KEYS):
        proper = [place for place in _SAMPLING_PLACES if f"{root}{place}.{short}" in written]
        others = [place for place in SECTIONS if f"{root}{place}.{short}" in written]
        places = [*proper, home] if home == "model" else (proper or [home]) + others
        return [f"{root}{place}.{short}" for place in places]
    if head in ROLLOUT_KEYS or f"{root}rollout.{head}" in written:
        return [f"{root}rollout.{short}"]
    if root and (short != key or head in written):
        return [key]  # A trainer's key, which the rollout's may refer to.
    known = (*_SAMPLING_KEYS, *ROLLOUT_KEYS, *SECTIONS, *(f"model.{name}" for name in MODEL_KEYS))
    hint = f"; did you mean 'model.{head}'?" if head in MODEL_KEYS else did_you_mean(head, known)
    raise InputError(f"unknown key{hint or '; write rollout.KEY or model.KEY to set it anyway'}", key)


def _dotted_keys(node: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(node, dict):
        for key, value in node.items():
            yield from (f"{prefix}{key}", *_dotted_keys(value, f"{prefix}{key}."))


def first_line(error: Exception) -> str:
    return str(getattr(error, "problem", None) or error).partition("\n")[0]
