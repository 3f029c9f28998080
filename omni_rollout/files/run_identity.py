"""Whether a folder's run is the one that a command would make."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from omni_rollout.api.algorithms import sampled_as

_UNSET = object()
WITHOUT_EFFECT = {
    "config": (
        *("name", "calculate_log_probs", "log_prob_micro_batch_size_per_gpu", "max_prompt_embed_length"),
        *("load_format", "rollout_attn_backend", "enforce_eager", "max_num_seqs", "gpu_memory_utilization"),
    ),
    "model_config": (
        *("custom_chat_template", "extra_tokenizers", "attn_backend"),
        *("lora_rank", "lora_alpha", "target_modules"),
    ),
}
"""A run's keys that change no sample beyond rounding. A recipe may gain them, and its old folders still continue."""
LORA_PATHS = ("lora.path", "config.engine_kwargs.omni_rollout.lora", "model_config.lora_adapter_path")
REPLACED_BY_CONTENT = {
    "checkpoint": ("model", "model_config.path", "model_config.config_path"),
    "prompts": ("prompts.sha256",),
}
"""The keys that hold paths, by the digest that stands for them. Stored folders without it are compared by path."""


def run_differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    there, here = _flattened(stored), _flattened(given)
    ignored = {f"{section}.{key}" for section, keys in WITHOUT_EFFECT.items() for key in keys} | {*LORA_PATHS}
    for name, paths in REPLACED_BY_CONTENT.items():
        digest = f"content.{name}"
        ignored |= {*paths} if digest in there and digest in here else {digest}
    if "lora.sha256" in there and "lora.sha256" in here:
        there["lora.components"], here["lora.components"] = lora_components(stored), lora_components(given)
    differences = []
    for key in sorted(there.keys() | here.keys()):
        is_ignored = any(key == name or key.startswith(f"{name}.") for name in ignored)
        if not is_ignored and there.get(key, _UNSET) != here.get(key, _UNSET):
            differences.append(f"{key} is {_shown(there, key)} there and {_shown(here, key)} here")
    return differences


def lora_components(run: Mapping[str, Any]) -> list[str]:
    """A stored run that does not list them gave its adapter to the first transformer, unless its folder said not."""
    if "components" in run["lora"]:
        return run["lora"]["components"]
    return ["transformer_2" if "transformer_2" in Path(run["lora"]["path"]).parts[-2:] else "transformer"]


def with_sampled_algorithm(run: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run may name an algorithm that no trainer on this machine has registered."""
    model = run.get("model_config")
    if not isinstance(model, Mapping) or not isinstance(model.get("algorithm"), str):
        return dict(run)
    return {**run, "model_config": {**model, "algorithm": sampled_as(model["algorithm"], model.get("model_type"))}}


def _flattened(run: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_leaves(with_sampled_algorithm(run), ""))


def _leaves(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _shown(values: Mapping[str, Any], key: str) -> str:
    return f"{values[key]!r:.80}" if key in values else "unset"
