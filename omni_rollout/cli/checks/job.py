"""Checks of a checkpoint and a config."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
from omegaconf import DictConfig

from omni_rollout.api.config import ServerConfig
from omni_rollout.base.errors import InputError
from omni_rollout.cli.checks import Finding
from omni_rollout.diffusion.launching.engine_options import idle_options
from omni_rollout.diffusion.launching.refusals import check_family
from omni_rollout.diffusion.launching.trainer_requests import check_trainer_requests
from omni_rollout.pipelines.checkpoint import locate
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.registry import family_class, open_family, read_settings
from omni_rollout.pipelines.storage.hub import cached
from omni_rollout.pipelines.storage.model_index import is_checkpoint
from omni_rollout.pipelines.storage.weight_files import weight_files
from omni_rollout.sampling.settings import SamplingSettings
from omni_rollout.verl.agreement import disagreements
from omni_rollout.verl.batches import Batches
from omni_rollout.verl.exactness import inexact_settings
from omni_rollout.verl.keys import unknown_keys
from omni_rollout.verl.settings import with_output_mode
from omni_rollout.verl.trainer_faults import Trainer
from omni_rollout.verl.whole_config import has_log_probs

UNWATCHED = "the trainer will not log how far its log-probs are from ours; set rollout.calculate_log_probs=true"


def check_checkpoint(recipe: dict[str, Any]) -> Iterator[Finding]:
    path = recipe["model"].get("path")
    if not path:
        return
    if (folder := _on_disk(path)) is None:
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


def check_config(recipe: dict[str, Any], whole: DictConfig, architecture: str | None = None) -> Iterator[Finding]:
    """`architecture` holds where neither the config nor a checkpoint on this machine names one."""
    rollout, model, trainer = recipe["rollout"], recipe["model"], Trainer.read(whole)
    if not rollout:
        return
    if trainer.sample_source == "offline":
        yield Finding("ok", "config", "it trains on stored samples, and launches no engine")
        return
    config = ServerConfig.read(with_output_mode(rollout, model), {**model, "path": model.get("path") or "unset"})
    if rollout.get("name") not in (None, "omni_rollout"):
        yield Finding("warn", "config", f"rollout.name is {rollout['name']}; set omni_rollout to use this engine")
    recomputes = not trainer.bypass_mode and has_log_probs(whole)
    yield from (Finding("FAIL", "config", fault) for fault in Batches.read(whole).faults(recomputes))
    if config.output_mode == "diffusion":
        yield from _check_diffusion(config, model, trainer, architecture)
    else:
        yield from _check_tokens(config)


def _check_tokens(config: ServerConfig) -> Iterator[Finding]:
    from omni_rollout.tokens.launch import engine_arguments

    engine_arguments(config)
    if config.given.get("calculate_log_probs") is False:
        yield Finding("warn", "config", UNWATCHED)
    yield Finding("ok", "config", f"token rollouts in {config.rollout.dtype}")


def _check_diffusion(
    config: ServerConfig, model: dict[str, Any], trainer: Trainer, architecture: str | None
) -> Iterator[Finding]:
    from omni_rollout.diffusion.launching.launch import engine_arguments

    rollout = config.given
    engine_arguments(config, config.model.path, {})
    family = family_at_hand(config) if model.get("path") else None
    if family is not None:
        check_family(family, config)
    architecture = family.checkpoint.architecture if family else config.model.architecture or architecture
    check_trainer_requests(config, family)
    settings = read_settings(config.sampling_defaults | {"logprobs": rollout.get("calculate_log_probs")}, family)
    faults = [
        *disagreements(rollout, model, architecture),
        *trainer.faults(rollout, model, family.checkpoint.empty("transformer") if family else None),
        *(trainer.unreplayed_steps(family, settings) if family else ()),
        *trainer.mixed_prompts(rollout, architecture),
        *trainer.lost_timesteps(architecture),
        *trainer.unsent_ids(model, architecture),
        *_trainer_faults(rollout, settings, architecture),
        *inexact_settings(config, model.get("attn_backend"), architecture, trainer.actor or {}, trainer.bypass_mode),
    ]
    yield from (Finding("FAIL", "config", fault) for fault in faults)
    yield from (
        Finding("warn", "config", message)
        for message in (*unknown_keys(rollout), *idle_options(config.engine_overrides))
    )
    if trainer.bypass_mode and config.rollout.dtype != "float32" and not config.options.exact_batch:
        advice = "set engine_kwargs.omni_rollout.exact_batch"
        yield Finding("warn", "config", f"under bypass_mode, {config.rollout.dtype}'s rounding clips ratios; {advice}")
    if config.trainer_requests and settings.has_window and not rollout.get("calculate_log_probs"):
        yield Finding("warn", "config", UNWATCHED)
    if not faults:
        size = f"{settings.height}x{settings.width} in {settings.num_inference_steps} steps"
        yield Finding("ok", "config", f"{settings.algorithm}, {size}, {config.rollout.dtype}")


def family_at_hand(config: ServerConfig) -> Family | None:
    if config.model.architecture:
        family_class(config.model.architecture)
    try:
        folder = _on_disk(config.model.path)
    except InputError:
        # The checkpoint's own check says why. Most of a config can be judged without it.
        return None
    return open_family(folder, config.model.architecture) if folder else None


def _trainer_faults(rollout: dict[str, Any], settings: SamplingSettings, architecture: str | None) -> Iterator[str]:
    # Only a trainer's config has this key.
    if "max_prompt_embed_length" in rollout:
        room = rollout["max_prompt_embed_length"] or settings.max_sequence_length
        needed = max(
            settings.max_sequence_length, family_class(architecture).padded_length(settings) if architecture else 0
        )
        if room < needed:
            yield f"embeddings have up to {needed} tokens; set rollout.max_prompt_embed_length={needed}"
    if settings.has_window and settings.noise_level == 0:
        yield f"{settings.algorithm} has no log-probs to train on with noise_level=0; raise it"


def _on_disk(path: str) -> Path | None:
    """A checkpoint is never downloaded just to be checked."""
    parts = Path(path).parts
    if len(parts) != 2 or path.startswith((".", "/", "~")) or Path(parts[0]).is_dir():
        return locate(path)
    return cached(path)


def _weight_faults(part: str, files: list[Path]) -> Iterator[str]:
    if not files:
        yield f"{part} holds no weights"
    for file in (file for file in files if file.suffix == ".safetensors"):
        try:
            with safetensors.safe_open(file, "np"):
                pass
        except (OSError, safetensors.SafetensorError) as error:
            yield f"{file} is missing, cut short or a Git LFS pointer ({error})"
