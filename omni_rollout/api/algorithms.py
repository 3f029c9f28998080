"""Telling a misspelt algorithm from one that a user has added to verl-omni."""

import importlib
import importlib.util
import pkgutil
from typing import get_args

from omni_rollout.base.errors import InputError, did_you_mean
from omni_rollout.sampling.settings import Algorithm

TRAINERS_MODELS = "verl_omni.pipelines.model_base:DiffusionModelBase"
ALGORITHMS_BY_MODEL_TYPE = {"diffusion_nft_model": "diffusion_nft", "diffusion_dpo_model": "dpo"}


def sampled_as(name: str | None, model_type: str | None) -> str | None:
    """A name that has no sampling of its own changes only the trainer's loss."""
    if name is None or name in get_args(Algorithm):
        return name
    return ALGORITHMS_BY_MODEL_TYPE.get(model_type or "", "flow_grpo")


def check_algorithm(name: str | None, external_lib: str | list[str] | None) -> None:
    if name is None or name in get_args(Algorithm):
        return
    known = sorted({*get_args(Algorithm), *_registered_by_the_trainer(external_lib)})
    if name not in known:
        message = f"{name!r} is not among {', '.join(known)}, and no trainer has registered it"
        raise InputError(message + did_you_mean(name, known), "model_config.algorithm")


def _registered_by_the_trainer(external_lib: str | list[str] | None) -> set[str]:
    if importlib.util.find_spec("verl_omni") is None:
        return set()
    for module in [external_lib] if isinstance(external_lib, str) else external_lib or ():
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise InputError(f"cannot be imported: {error}", "model_config.external_lib") from error
    return {algorithm for _, algorithm in pkgutil.resolve_name(TRAINERS_MODELS)._registry}
