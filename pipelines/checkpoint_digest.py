"""Knowing a checkpoint by its content, wherever it is."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from omni_rollout.base.digests import digest_of_values, file_digest
from omni_rollout.pipelines.checkpoint import open_checkpoint
from omni_rollout.pipelines.storage.model_index import is_checkpoint
from omni_rollout.pipelines.storage.weight_files import weight_files

CONFIG_FILES = ("*config.json", "*index.json", "*token*.json", "vocab.json", "merges.txt", "*.jinja", "*.model")
"""Beside the weights, what a model and its tokenizer are read from."""
READERS = 8


def checkpoint_digest(folder: Path, architecture: str | None = None) -> str:
    """Of the weights and the configs of the parts that are used."""
    if is_checkpoint(folder):
        checkpoint = open_checkpoint(folder, architecture)
        folder = checkpoint.folder
        folders = {folder, *map(checkpoint.folder_of, checkpoint.parts)}
        files = {file for part in checkpoint.parts for file in checkpoint.files(part)}
    else:
        folders, files = {folder}, set(weight_files(folder))
    files |= {file for each in folders for pattern in CONFIG_FILES for file in each.glob(pattern)}
    names = [str(file.relative_to(folder)) for file in files]
    with ThreadPoolExecutor(READERS) as readers:
        return digest_of_values(dict(zip(names, readers.map(file_digest, files), strict=True)))
