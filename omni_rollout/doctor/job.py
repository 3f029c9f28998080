"""Checks of a checkpoint and a config."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from omni_rollout.doctor.finding import Finding
from omni_rollout.errors import InputError
from omni_rollout.pipelines.checkpoint import locate
from omni_rollout.sampling.settings import SamplingSettings, resolve_settings
from omni_rollout.server.config import ServerConfig
from omni_rollout.verl.agreement import disagreements

CLIP_TOKENS_IN_EMBEDS = {"StableDiffusion3Pipeline": 77}


def check_checkpoint(recipe: dict[str, Any]) -> Iterator[Finding]:
    path = recipe["model"].get("path")
    if not path:
        return
    if (folder := _on_disk(path)) is None:
        yield Finding("warn", "checkpoint", f"{path} is not on this machine, so it was not checked; run hf download")
        return
    parts = [folder]
    if (folder / "model_index.json").exists() or not (folder / "config.json").exists():
        from omni_rollout.pipelines.registry import open_family

        family = open_family(folder, recipe["model"].get("architecture"))
        names = (*family.frozen_parts, *family.transformer_parts)
        parts = [folder / name for name in names if family.checkpoint.has(name)]
    faults = [fault for part in parts for fault in _weight_faults(part)]
    yield from (Finding("FAIL", "checkpoint", f"{fault}; download it again") for fault in faults)
    if not faults:
        yield Finding("ok", "checkpoint", f"{folder} is whole")


def check_config(recipe: dict[str, Any]) -> Iterator[Finding]:
    rollout, model = recipe["rollout"], recipe["model"]
    if not rollout:
        return
    config = ServerConfig.read(rollout, {**model, "path": model.get("path") or "unset"})
    if config.output_mode != "diffusion":
        yield Finding("ok", "config", f"token rollouts in {config.rollout.dtype}")
        return

    from omni_rollout.engine.launch import engine_arguments
    from omni_rollout.pipelines.registry import open_family

    engine_arguments(config, config.model.path, {})
    given = config.sampling_defaults | {"logprobs": rollout.get("calculate_log_probs")}
    try:
        folder = _on_disk(config.model.path) if model.get("path") else None
    except InputError:
        # The checkpoint's own check says why. Most of a config can be judged without it.
        folder = None
    if folder is None:
        architecture, settings = config.model.architecture, resolve_settings(given, {})
    else:
        family = open_family(folder, config.model.architecture)
        architecture = family.checkpoint.architecture
        settings = family.check_settings(resolve_settings(given, family.defaults))
    faults = [*disagreements(rollout, model, architecture), *_trainer_faults(rollout, settings, architecture)]
    yield from (Finding("FAIL", "config", fault) for fault in faults)
    if rollout.get("name") not in (None, "omni_rollout"):
        yield Finding("warn", "config", f"rollout.name is {rollout['name']}; set omni_rollout to use this engine")
    if not faults:
        size = f"{settings.height}x{settings.width} in {settings.num_inference_steps} steps"
        yield Finding("ok", "config", f"{settings.algorithm}, {size}, {config.rollout.dtype}")


def _trainer_faults(rollout: dict[str, Any], settings: SamplingSettings, architecture: str | None) -> Iterator[str]:
    # Only a trainer's config has this key.
    if "max_prompt_embed_length" in rollout:
        room = rollout["max_prompt_embed_length"] or settings.max_sequence_length
        needed = settings.max_sequence_length + CLIP_TOKENS_IN_EMBEDS.get(architecture or "", 0)
        if room < needed:
            yield f"embeddings have up to {needed} tokens; set rollout.max_prompt_embed_length={needed}"
    if settings.has_window and settings.noise_level == 0:
        yield f"{settings.algorithm} has no log-probs to train on with noise_level=0; raise it"


def _on_disk(path: str) -> Path | None:
    """A checkpoint is never downloaded just to be checked."""
    import huggingface_hub

    parts = Path(path).parts
    if len(parts) != 2 or path.startswith((".", "/", "~")) or Path(parts[0]).is_dir():
        return locate(path)
    try:
        return Path(huggingface_hub.snapshot_download(path, local_files_only=True))
    except (OSError, ValueError):
        return None


def _weight_faults(part: Path) -> Iterator[str]:
    files = set(part.glob("*.safetensors"))
    for index in part.glob("*.safetensors.index.json"):
        files |= {part / name for name in json.loads(index.read_bytes())["weight_map"].values()}
    if not files and not any(part.glob("*.bin")):
        yield f"{part} holds no weights"
    for file in sorted(files):
        try:
            with safetensors.safe_open(file, "np"):
                pass
        except (OSError, safetensors.SafetensorError) as error:
            yield f"{file} is missing, cut short or a Git LFS pointer ({error})"
