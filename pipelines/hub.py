"""Downloading what is loaded of a checkpoint, and no more."""

import glob
import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

import httpx
import huggingface_hub

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.weight_files import choose_weights, holds_weights

INDEX = "model_index.json"


def download(name: str, field: str) -> Path:
    try:
        try:
            files = huggingface_hub.list_repo_files(name)
        except (OSError, httpx.HTTPError):
            # Offline, an earlier download will do.
            if (folder := cached(name)) is None:
                raise
            return folder
        parts = [""]
        if INDEX in files:
            index = json.loads(Path(huggingface_hub.hf_hub_download(name, INDEX)).read_bytes())
            parts = [part for part, kind in index.items() if isinstance(kind, list) and kind[0]]
        patterns = [INDEX, *map(glob.escape, files_to_load(files, parts))]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError, httpx.HTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{name!r} is no folder, and the hub did not supply it: {reason}", field) from None


def cached(name: str) -> Path | None:
    """The folder of an earlier download. This asks the hub nothing."""
    found = (huggingface_hub.try_to_load_from_cache(name, file) for file in (INDEX, "config.json"))
    return next((Path(file).parent for file in found if isinstance(file, str)), None)


def files_to_load(files: Iterable[str], parts: Collection[str]) -> list[str]:
    """Those in the folders `parts`, with each part's weights once. The part "" is the top of the repository."""
    folders: dict[str, list[str]] = defaultdict(list)
    for file in files:
        if (folder := file.rpartition("/")[0]) in parts:
            folders[folder].append(file)
    weights = {file for names in folders.values() for file in choose_weights(names)}
    return [file for names in folders.values() for file in names if file in weights or not holds_weights(file)]
