"""Checks of a checkpoint and a config."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
from omegaconf import DictConfig

from omni_rollout.base.findings import Finding
from omni_rollout.files.recipes import recipe_of
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.storage.model_index import is_checkpoint
from omni_rollout.pipelines.storage.weight_files import weight_files
from omni_rollout.verl.launch import judge_launch
from omni_rollout.verl.trainer_config import checkpoint_at_hand
from omni_rollout.verl.whole_config import NAME


def check_checkpoint(recipe: dict[str, Any]) -> Iterator[Finding]:
    path = recipe["model"].get("path")
    if not path:
        return
    if (folder := checkpoint_at_hand(path)) is None:
        yield Finding("warn", "checkpoint", f"{path} is not on this machine, so it was not checked; run hf download")
        return
    parts = {folder.name: weight_files(folder)}
    if is_checkpoint(folder) or not (folder / "config.json").exists():
        family = open_family(folder, recipe["model"].get("architecture"))
        names = (*family.frozen_parts, *family.transformer_parts)
        parts = {name: family.checkpoint.files(name) for name in names if family.checkpoint.has(name)}
    faults = [fault for part, files in parts.items() for fault in _weight_faults(part, files)]
    yield from (Finding("FAIL", "checkpoint", f"{fault}; download it again") for fault in faults)
    if not faults:
        yield Finding("ok", "checkpoint", f"{folder} is whole")


def check_config(whole: DictConfig, path: str | None = None, architecture: str | None = None) -> Iterator[Finding]:
    """As a trainer's launch judges it, and changes it."""
    if not (rollout := recipe_of(whole)["rollout"]):
        return
    if rollout.get("name") not in (None, NAME):
        yield Finding("warn", "config", f"rollout.name is {rollout['name']}; set {NAME} to use this engine")
    yield from judge_launch(whole, path, architecture)


def _weight_faults(part: str, files: list[Path]) -> Iterator[str]:
    if not files:
        yield f"{part} holds no weights"
    for file in (file for file in files if file.suffix == ".safetensors"):
        try:
            with safetensors.safe_open(file, "np"):
                pass
        except (OSError, safetensors.SafetensorError) as error:
            yield f"{file} is missing, cut short or a Git LFS pointer ({error})"
