"""A YAML recipe and `key=value` overrides, as the model and rollout configs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException

from omni_rollout.errors import InputError, did_you_mean
from omni_rollout.files.text import open_bytes, read_pieces
from omni_rollout.sampling.settings import SamplingSettings

SHIPPED = Path(__file__).parent.parent / "configs"
MAX_RECIPE_CHARS = 1_000_000
_VERL_ROOT = "actor_rollout_ref"
_SECTIONS = ("model", "rollout")
_SAMPLING_KEYS = tuple(SamplingSettings.model_fields)
_SAMPLING_PLACES = ("rollout.pipeline", "rollout.algo", "rollout.engine_kwargs.omni_rollout.sampling")
# The other sampling keys live in `rollout.pipeline`.
_ALGO_KEYS = (
    *("noise_level", "sde_type", "sde_window_size", "sde_window_range", "sde_window_seed"),
    *("sde_contiguous", "sample_strategy", "iters_per_group", "logprobs", "trajectory", "share_start"),
    *("seed", "group_seed", "global_steps", "tail_steps"),
)
_ROLLOUT_KEYS = (
    *("n", "name", "seed", "dtype", "load_format", "enforce_eager", "max_num_seqs", "step_execution"),
    *("tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size", "rollout_attn_backend"),
    *("enable_sleep_mode", "free_cache_engine", "gpu_memory_utilization", "pipeline", "algo", "engine_kwargs"),
    *("temperature", "top_p", "top_k", "repetition_penalty", "ignore_eos", "prompt_length", "response_length"),
    *("max_model_len", "max_num_batched_tokens", "enable_prefix_caching", "enable_chunked_prefill"),
    *("calculate_log_probs", "logprobs_mode"),
)
_MODEL_KEYS = (
    *("path", "local_path", "architecture", "algorithm", "trust_remote_code"),
    *("lora_rank", "lora_alpha", "target_modules"),
)
_READ_KEYS = {"model": _MODEL_KEYS, "rollout": _ROLLOUT_KEYS}


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_recipe(source: str | Path | None, overrides: Sequence[str] = (), model: str | None = None) -> dict[str, Any]:
    """`{"model": ..., "rollout": ...}` from a YAML file or a shipped recipe's name. `model` replaces its path."""
    path = None if source is None else _locate(source)
    try:
        config = OmegaConf.create({}) if path is None else _read(path)
    except InputError as error:
        raise InputError(str(error), str(path)) from None
    # Interpolations name keys from the top of the file, so a verl-omni config is changed and resolved in place.
    root = f"{_VERL_ROOT}." if _VERL_ROOT in config else ""
    for override in overrides:
        _apply(config, root, override)
    recipe = {section: _resolve_section(config, root, section) for section in _SECTIONS}
    if model is not None:
        recipe["model"] |= {"path": model, "local_path": None}
    return recipe


def _locate(source: str | Path) -> Path:
    path = Path(source)
    if path.exists() and not path.is_dir():
        return path
    known = shipped_recipes()
    if (name := str(source).removesuffix(".yaml")) in known:
        return SHIPPED / f"{name}.yaml"
    message = f"is neither a file nor one of the shipped recipes ({', '.join(known)}){did_you_mean(name, known)}"
    raise InputError(message, str(source))


def _read(path: Path) -> DictConfig:
    text = ""
    with open_bytes(path) as stream:
        for piece in read_pieces(stream, None, "save it as UTF-8"):
            text += piece
            if len(text) > MAX_RECIPE_CHARS:
                raise InputError(f"passes the limit of {MAX_RECIPE_CHARS:,} characters for a recipe")
    config = _parse(text)
    keys = [str(key) for key in config]
    if "defaults" in keys and config.defaults != ["_self_"]:
        raise InputError(
            "has a Hydra `defaults` list; give the composed config, which the trainer's `--cfg job` prints"
        )
    if _VERL_ROOT in keys:
        if stray := [key for key in keys if key in _SECTIONS]:
            raise InputError(f"has both `{_VERL_ROOT}:` and `{stray[0]}:` at the top; keep one form")
        return config
    for key in keys:
        if key not in (*_SECTIONS, "defaults") and not re.search(
            rf"\$\{{{re.escape(key)}\b|{re.escape(key)}: *&", text
        ):
            hint = did_you_mean(key.lower(), (*_SECTIONS, _VERL_ROOT))
            raise InputError(f"has the unknown top-level key {key!r}, where a recipe has `model:` and `rollout:`{hint}")
    return config


def _parse(text: str) -> DictConfig:
    text = re.sub(r"(?m)[ \t]+$", "", text)
    text = re.sub(r"(?m)^([ \t]*[\w.-]+:)[ \t\xa0]+", r"\1 ", text)
    text = re.sub(r"\t+#", " #", text)
    # YAML forbids tabs as indentation. Their meaning is clear unless spaces indent other lines.
    if not re.search(r"(?m)^ +[^\s#]", text):
        text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
    try:
        top = yaml.compose(text, yaml.SafeLoader)
        if top is None:
            raise InputError("is empty, where a recipe has `model:` and `rollout:`")
        if not isinstance(top, yaml.MappingNode):
            raise InputError("must be a YAML mapping with `model:` and `rollout:`")
        config = OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise InputError(f"{line} is not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError) as error:
        raise InputError(f"is not a valid config: {_brief(error)}") from None
    assert isinstance(config, DictConfig)
    return config


def _apply(config: DictConfig, root: str, override: str) -> None:
    key, equals, text = override.partition("=")
    key = key.strip().lstrip("+")
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
        raise InputError(f"{override!r} is not an override of the form key=value")
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        for target in _targets(config, root, key):
            OmegaConf.update(config, target, parsed["value"], force_add=True)
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError, LookupError) as error:
        raise InputError(f"cannot be set to {text!r}: {_brief(error)}", key) from None


def _targets(config: DictConfig, root: str, key: str) -> list[str]:
    """The full keys that an override sets."""
    written = OmegaConf.to_container(config)

    def has(full_key: str) -> bool:
        node: Any = written
        for part in full_key.split("."):
            if not isinstance(node, dict) or part not in node:
                return False
            node = node[part]
        return True

    short = key.removeprefix(f"{_VERL_ROOT}.")
    head, _, tail = short.partition(".")
    name = tail or head
    # verl-omni keeps the algorithm with the model, and the server reads it from there.
    home = "model" if name == "algorithm" else "rollout.algo" if name in _ALGO_KEYS else "rollout.pipeline"
    if head == "rollout" and tail in _SAMPLING_KEYS and tail not in _ROLLOUT_KEYS and not has(root + short):
        raise InputError(f"would have no effect; write {tail}=... or {home}.{tail}=...", key)
    if head in _SECTIONS:
        return [root + short]
    if short in _SAMPLING_KEYS:
        proper = [place for place in _SAMPLING_PLACES if has(f"{root}{place}.{short}")]
        others = [place for place in _SECTIONS if has(f"{root}{place}.{short}")]
        places = [*proper, home] if home == "model" else (proper or [home]) + others
        return [f"{root}{place}.{short}" for place in places]
    if head in _ROLLOUT_KEYS or has(f"{root}rollout.{head}"):
        return [f"{root}rollout.{short}"]
    if root and (short != key or has(head)):
        return [key]  # A trainer's key, which the rollout's may refer to.
    known = (*_SAMPLING_KEYS, *_ROLLOUT_KEYS, *_SECTIONS, *(f"model.{name}" for name in _MODEL_KEYS))
    hint = f"; did you mean 'model.{head}'?" if head in _MODEL_KEYS else did_you_mean(head, known)
    raise InputError(f"unknown key{hint or '; write rollout.KEY or model.KEY to set it anyway'}", key)


def _resolve_section(config: DictConfig, root: str, section: str) -> dict[str, Any]:
    try:
        if root and not isinstance(config[_VERL_ROOT], DictConfig):
            raise InputError("must be a mapping with `model:` and `rollout:`", _VERL_ROOT)
        node = OmegaConf.select(config, root + section)
    except OmegaConfBaseException as error:
        raise InputError(f"cannot be resolved: {_brief(error)}", section) from None
    if node is None:
        return {}
    if not isinstance(node, DictConfig):
        raise InputError(f"must be a mapping of keys, not {node!r:.60}", section)
    return _resolve(node, section, _READ_KEYS[section])


def _resolve(node: DictConfig, name: str, needed: Sequence[str] | None) -> dict[str, Any]:
    """Leaves out what is unset (`???`), and what cannot be resolved unless it is among the `needed` (None: all)."""
    values: dict[Any, Any] = {}
    for key in node:
        if key == "_target_" or OmegaConf.is_missing(node, key):
            continue
        is_needed = needed is None or key in needed
        try:
            value = node[key]
            if isinstance(value, DictConfig):
                value = _resolve(value, f"{name}.{key!s}", None if is_needed else ())
            values[key] = OmegaConf.to_container(value, resolve=True) if isinstance(value, ListConfig) else value
        except (OmegaConfBaseException, RecursionError) as error:
            if is_needed and not isinstance(error, InterpolationToMissingValueError):
                raise InputError(f"cannot be resolved: {_brief(error)}", f"{name}.{key!s}") from None
    return values


def _brief(error: Exception) -> str:
    return str(getattr(error, "problem", None) or error).partition("\n")[0]
