"""Downloading what is loaded of a checkpoint, and no more."""

import glob
import json
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.storage.model_index import INDEX, MODULAR_INDEX, parts_of, read_index
from omni_rollout.pipelines.storage.weight_files import choose_weights, holds_weights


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
        if INDEX in files or MODULAR_INDEX in files:
            parts = parts_of(_download_index(name, files))
        patterns = [INDEX, MODULAR_INDEX, *map(glob.escape, files_to_load(files, parts))]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError, httpx.HTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{name!r} is no folder, and the hub did not supply it: {reason}", field) from None


def architecture_on_the_hub(name: str) -> str | None:
    """From its index alone. None if the hub does not say, as when the machine is offline."""
    try:
        files = huggingface_hub.list_repo_files(name)
        if INDEX not in files and MODULAR_INDEX not in files:
            return None
        # In the usual cache, an index would pass for a whole checkpoint.
        with tempfile.TemporaryDirectory() as cache:
            return _download_index(name, files, cache).get("_class_name")
    except (OSError, ValueError, httpx.HTTPError):
        return None


def _download_index(name: str, files: Collection[str], cache: str | None = None) -> dict[str, Any]:
    def read(file: str) -> dict[str, Any]:
        return json.loads(Path(huggingface_hub.hf_hub_download(name, file, cache_dir=cache)).read_bytes())

    return read_index(read, files.__contains__)


def is_hub_name(path: str) -> bool:
    parts = Path(path).parts
    return len(parts) == 2 and not path.startswith((".", "/", "~")) and not Path(parts[0]).is_dir()


def cached(name: str) -> Path | None:
    """The folder of an earlier download. This asks the hub nothing."""
    found = (huggingface_hub.try_to_load_from_cache(name, file) for file in (INDEX, MODULAR_INDEX, "config.json"))
    return next((Path(file).parent for file in found if isinstance(file, str)), None)


def files_to_load(files: Iterable[str], parts: Collection[str]) -> list[str]:
    """Those in the folders `parts`, with each part's weights once. The part "" is the top of the repository."""
    folders: dict[str, list[str]] = defaultdict(list)
    for file in files:
        if (folder := file.rpartition("/")[0]) in parts:
            folders[folder].append(file)
    weights = {file for names in folders.values() for file in choose_weights(names)}
    return [file for names in folders.values() for file in names if file in weights or not holds_weights(file)]
