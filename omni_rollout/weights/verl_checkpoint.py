"""The LoRA in a checkpoint of verl's FSDP trainer, in which each rank's file has a part of every tensor."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from omni_rollout.base.errors import InputError
from omni_rollout.weights.lora_config import LORA_NAME

FIRST_RANK = "model_world_size_*_rank_0.pt"
LATEST, LORA_CONFIG = "latest_checkpointed_iteration.txt", "lora_train_meta.json"
SCALE_KEYS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")


def actor_folder(path: Path) -> Path | None:
    """From the run's folder, a step's, or the actor's own."""
    if (path / LATEST).is_file():
        if not (step := (path / LATEST).read_bytes().strip()).isdigit():
            raise InputError(f"{path / LATEST} holds no step number: name a step's folder", "weights")
        path = path / f"global_step_{int(step)}"
    return next((folder for folder in (path, path / "actor") if any(folder.glob(FIRST_RANK))), None)


def read_lora(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, Tensor]]:
    """The adapter that was trained, its config, and one frozen tensor by which to know its base."""
    ranks = int(next(folder.glob(FIRST_RANK)).name.split("_")[3])
    try:
        files = [folder / f"model_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)]
        shards = [torch.load(file, map_location="cpu", mmap=True, weights_only=True) for file in files]
        matches = [match for match in map(LORA_NAME.fullmatch, shards[0]) if match]
        # DiffusionNFT also keeps an older copy of the adapter.
        if not (trained := [match for match in matches if match["adapter"] in (None, "default")]):
            raise InputError(f"{folder} holds no LoRA: export its full weights, and give those", "weights")
        config = json.loads((folder / LORA_CONFIG).read_bytes())
    except (OSError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(f"cannot read verl's checkpoint in {folder}: {error!s:.300}", "weights") from None
    base = {f"{trained[0]['layer']}.base_layer.weight"} & shards[0].keys()
    tensors, frozen = (
        {name: _whole(name, [shard[name] for shard in shards]) for name in names}
        for names in ([match[0] for match in trained], base)
    )
    return tensors, {key: config[key] for key in SCALE_KEYS if key in config}, frozen


def _whole(name: str, shards: list[Tensor]) -> Tensor:
    if not isinstance(first := shards[0], DTensor):
        return first
    # Ranks count along the mesh's last axis first, and only that one is sharded. The mesh itself is not asked for its
    # size, since one release of PyTorch cannot read another's.
    placement: Any = first.placements[-1]
    whole = first._local_tensor
    for shard in shards[1:]:
        if placement.is_shard() and whole.shape[placement.dim] < first.shape[placement.dim]:
            whole = torch.cat([whole, shard._local_tensor], placement.dim)  # type: ignore[attr-defined]
    if whole.shape != first.shape:
        raise InputError(f"{name} is sharded as {first.placements}, which is not read; export the adapter", "weights")
    return whole
