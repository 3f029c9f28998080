"""The overrides that fit a trainer's config to a tiny model on a CPU."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.storage.model_index import BAGEL_WEIGHTS, is_checkpoint
from omni_rollout.verl import rehearsal_data
from omni_rollout.verl.whole_config import setting

Sections = dict[str, dict[str, Any]]
SIDE, FRAMES = 64, 9
RESPONSE_TOKENS = 16
COMMON: Sections = {
    "actor_rollout_ref.model": {"lora_adapter_path": None},
    # At a recipe's own rate, stale weights would hide under rounding for a few steps.
    "actor_rollout_ref.actor": {"optim.lr": 1e-2, "ppo_epochs": 1},
    "actor_rollout_ref.rollout": {"name": "omni_rollout"},
    "data": {"dataloader_num_workers": 0},
    "reward": {
        "num_workers": 1,
        "reward_model.rollout.tensor_model_parallel_size": 1,
    },
    "transfer_queue": {"backend.SimpleStorage.num_data_storage_units": 1},
    "trainer": {"device": "cpu", "nnodes": 1, "logger": ["console", "file"], "resume_mode": "disable", "save_freq": -1},
}
DIFFUSION: Sections = {
    "actor_rollout_ref.model": {"attn_backend": "native", "config_path": None},
    "actor_rollout_ref.rollout": {
        "rollout_attn_backend": "TORCH_SDPA",
        **{f"{section}pipeline.{side}": SIDE for section in ("", "val_kwargs.") for side in ("height", "width")},
        "engine_kwargs.omni_rollout.sampling.condition_pixels": SIDE * SIDE,
    },
}
TOKENS: Sections = {
    "actor_rollout_ref.model": {"override_config.attn_implementation": "sdpa", "use_remove_padding": False},
    "actor_rollout_ref.actor": {"use_torch_compile": False, "fsdp_config.use_torch_compile": False},
    "actor_rollout_ref.ref": {"use_torch_compile": False, "fsdp_config.use_torch_compile": False},
    # A CPU's share of memory is not the trainer's to give.
    "actor_rollout_ref.rollout": {"gpu_memory_utilization": 0.1},
    "data": {"max_response_length": RESPONSE_TOKENS, "filter_overlong_prompts_workers": 1},
}
READS_CLIPS = {"path": "pkg://verl_omni.utils.dataset.omni_rl_datasets", "name": "QwenOmniRLHFDataset"}


@dataclass(frozen=True)
class ScaledDown:
    settings: dict[str, Any]
    write_prompts: Callable[[Path, int], Path]
    for_made_up_data: dict[str, Any]
    for_made_up_reward: dict[str, Any]


def scaled_down(folder: Path) -> ScaledDown:
    if not _language_config(folder):
        family = open_family(folder)
        folder = family.checkpoint.folder
        is_bagel = (folder / BAGEL_WEIGHTS).exists()
        tokenizer = next(folder / name for name in ("tokenizer", "processor", ".") if (folder / name).is_dir())
        paths = {"actor_rollout_ref.model": {"path": folder, "tokenizer_path": tokenizer}}
        write = functools.partial(rehearsal_data.write_prompts, with_images=0 not in family.image_counts)
        if is_bagel:
            write = functools.partial(rehearsal_data.write_tokenized_prompts, tokenize=family.tokenize)
        reward = _reward("VisualRewardManager", "importlib", rehearsal_data.brightness)
        return ScaledDown(_dotted(COMMON, DIFFUSION, paths), write, {}, reward)
    settings = _dotted(COMMON, TOKENS, {"actor_rollout_ref.model": {"path": folder}})
    write = functools.partial(rehearsal_data.write_questions, with_media=listens(folder))
    reader = _dotted({"data.custom_cls": READS_CLIPS}) if listens(folder) else {}
    return ScaledDown(settings, write, reader, _reward("naive", "register", rehearsal_data.text_hash))


def fewer_frames(unscaled: DictConfig) -> dict[str, int]:
    keys = (f"actor_rollout_ref.rollout.{section}pipeline.num_frames" for section in ("", "val_kwargs."))
    return {key: FRAMES for key in keys if (setting(unscaled, key) or 0) > FRAMES}


def listens(folder: Path) -> bool:
    """Only verl-omni trains such a model."""
    return "thinker_config" in _language_config(folder)


def _language_config(folder: Path) -> dict[str, Any]:
    """Empty for a diffusion model."""
    path = folder / "config.json"
    return json.loads(path.read_bytes()) if path.is_file() and not is_checkpoint(folder) else {}


def _reward(manager: str, source: str, function: Callable[..., float]) -> dict[str, Any]:
    own = {"path": f"pkg://{function.__module__}", "name": function.__name__}
    rest = {"reward_model.enable": False, "reward_manager.name": manager, "reward_manager.source": source}
    rest["reward_model.enable_resource_pool"] = False
    return _dotted({"reward": rest, "reward.custom_reward_function": own})


def _dotted(*layers: Sections) -> dict[str, Any]:
    return {f"{name}.{key}": value for layer in layers for name, keys in layer.items() for key, value in keys.items()}
