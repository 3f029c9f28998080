"""The installed verl-omni's defaults. A key that stands at one of them asks for nothing, even if it is new to us."""

import dataclasses
import functools
import importlib.util
import pkgutil
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from omni_rollout.base.validation import plain
from omni_rollout.files.recipes import recipe_of

PACKAGE = "verl_omni"
COMPOSED = "trainer/config/_generated_diffusion_trainer.yaml"


@functools.cache
def default_rollouts() -> tuple[dict[str, Any], ...]:
    """Its dataclass's and its YAML's, since a key may be in one alone. Empty where it is not installed."""
    if (package := importlib.util.find_spec(PACKAGE)) is None or package.origin is None:
        return ()
    found = []
    if (file := Path(package.origin).parent / COMPOSED).exists():
        found.append(recipe_of(DictConfig(OmegaConf.load(file)))["rollout"])
    if config_class := getattr(pkgutil.resolve_name(f"{PACKAGE}.workers.config"), "DiffusionRolloutConfig", None):
        found.append(_defaults_of(config_class))
    return tuple(found)


def stands_at_default(key: str, value: Any) -> bool:
    """For a key of the rollout's config."""
    return _is_among(value, [rollout[key] for rollout in default_rollouts() if key in rollout])


def sampling_defaults() -> dict[str, list[Any]]:
    """The values that each key of a request can have without the user's setting it."""
    values: dict[str, list[Any]] = {}
    for rollout in default_rollouts():
        for owner in (rollout, rollout.get("val_kwargs") or {}):
            for key, value in ((owner.get("pipeline") or {}) | (owner.get("algo") or {})).items():
                if value not in values.setdefault(key, []):
                    values[key].append(value)
    return values


def _is_among(value: Any, defaults: list[Any]) -> bool:
    if not isinstance(value, dict):
        return value in defaults
    sections = [default for default in defaults if isinstance(default, dict)]
    given = {key: each for key, each in value.items() if not key.startswith("_")}
    return all(_is_among(each, [x[key] for x in sections if key in x]) for key, each in given.items())


def _defaults_of(config_class: Any) -> dict[str, Any]:
    """An instance would need the keys that have no default."""
    defaults = {}
    for field in dataclasses.fields(config_class):
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = plain(field.default_factory())
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = plain(field.default)
    return defaults
