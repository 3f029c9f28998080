"""A YAML recipe and `key=value` overrides, as the model and rollout configs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException

from omni_rollout.api.config import with_lora
from omni_rollout.base.errors import InputError, did_you_mean
from omni_rollout.files.overrides import LORA, MODEL_KEYS, ROLLOUT_KEYS, SECTIONS, VERL_ROOT, apply_override, first_line
from omni_rollout.files.text import open_bytes, read_lines

SHIPPED = Path(__file__).parent.parent / "configs"
MAX_RECIPE_BYTES = 4_000_000
_TOP_KEYS = (*SECTIONS, "defaults", "actor")
_READ_KEYS = {"model": MODEL_KEYS, "rollout": ROLLOUT_KEYS}


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_recipe(
    source: str | Path | None, overrides: Sequence[str] = (), model: str | None = None, lora: str | Path | None = None
) -> dict[str, Any]:
    """`{"model": ..., "rollout": ...}` from a YAML file or a shipped recipe's name. The last two replace its own."""
    config = compose(source, overrides)
    recipe = recipe_of(config, model)
    lora = lora or OmegaConf.select(config, f"{_root(config)}{LORA}") or _checkpoint_to_resume(config)
    return recipe if lora is None else recipe | {"rollout": with_lora(recipe["rollout"], lora)}


def compose(source: str | Path | None, overrides: Sequence[str] = ()) -> DictConfig:
    """The whole file with the overrides applied, a trainer's other sections included."""
    path = None if source is None else _locate(source)
    try:
        config = OmegaConf.create({}) if path is None else _read(path)
    except InputError as error:
        raise InputError(str(error), str(path)) from None
    # Interpolations name keys from the top of the file, so a verl-omni config is changed and resolved in place.
    for override in overrides:
        apply_override(config, _root(config), override)
    return config


def recipe_of(config: DictConfig, model: str | None = None) -> dict[str, Any]:
    recipe = {section: _resolve_section(config, _root(config), section) for section in SECTIONS}
    local_path = recipe["model"].pop("local_path", None)
    if model or local_path:
        recipe["model"]["path"] = model or local_path
    engine_kwargs = recipe["rollout"].get("engine_kwargs")
    options = engine_kwargs.get("omni_rollout") if isinstance(engine_kwargs, dict) else None
    if isinstance(options, dict) and options.get("exact_batch") == "auto":
        micro_batch = f"{_root(config)}actor.ppo_micro_batch_size_per_gpu"
        options["exact_batch"] = OmegaConf.select(config, micro_batch, throw_on_resolution_failure=False) or "auto"
    return recipe


def _checkpoint_to_resume(config: DictConfig) -> str | None:
    """The weights that the trainer would start from, if its config names some."""
    if OmegaConf.select(config, "trainer.resume_mode") != "resume_path":
        return None
    return OmegaConf.select(config, "trainer.resume_from_path")


def _root(config: DictConfig) -> str:
    return f"{VERL_ROOT}." if VERL_ROOT in config else ""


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
    with open_bytes(path) as stream:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise InputError(f"passes the limit of {MAX_RECIPE_BYTES:,} bytes for a recipe")
        text = "".join(read_lines(stream, "utf-8", "save it as UTF-8"))
    config = _parse(text)
    keys = [str(key) for key in config]
    if "defaults" in keys and config.defaults != ["_self_"]:
        raise InputError(
            "has a Hydra `defaults` list; give the composed config, which the trainer's `--cfg job` prints"
        )
    if VERL_ROOT in keys:
        if stray := [key for key in keys if key in SECTIONS]:
            raise InputError(f"has both `{VERL_ROOT}:` and `{stray[0]}:` at the top; keep one form")
        return config
    for key in keys:
        if key not in _TOP_KEYS and not re.search(rf"\$\{{{re.escape(key)}\b|{re.escape(key)}: *&", text):
            hint = did_you_mean(key.lower(), (*SECTIONS, VERL_ROOT))
            raise InputError(f"has the unknown top-level key {key!r}, where a recipe has `model:` and `rollout:`{hint}")
    return config


def _parse(text: str) -> DictConfig:
    try:
        events = list(yaml.parse(text, yaml.SafeLoader))
        if len(events) <= 2:
            raise InputError("is empty, where a recipe has `model:` and `rollout:`")
        if not isinstance(events[2], yaml.MappingStartEvent):
            raise InputError("must be a YAML mapping with `model:` and `rollout:`")
        # OmegaConf gives the values their types, as it does for the trainer.
        return DictConfig(OmegaConf.create(text))
    except (yaml.scanner.ScannerError, yaml.parser.ParserError) as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        hint = "; use spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise InputError(f"{line} is not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError) as error:
        raise InputError(f"is not a valid config: {first_line(error)}") from None


def _resolve_section(config: DictConfig, root: str, section: str) -> dict[str, Any]:
    try:
        if root and not isinstance(config[VERL_ROOT], DictConfig):
            raise InputError("must be a mapping with `model:` and `rollout:`", VERL_ROOT)
        node = OmegaConf.select(config, root + section)
    except OmegaConfBaseException as error:
        raise InputError(f"cannot be resolved: {first_line(error)}", section) from None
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
                raise InputError(f"cannot be resolved: {first_line(error)}", f"{name}.{key!s}") from None
    return values
