"""A diffusers checkpoint on disk."""

import importlib
import json
from pathlib import Path
from typing import Any

from omni_rollout.errors import InputError


def locate(model: str | Path, field: str = "model") -> Path:
    """The folder of a local checkpoint, or of one from the Hugging Face hub, downloaded if need be."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.is_absolute() or str(model).startswith(".") or len(folder.parts) != 2 or folder.parent.is_dir():
        raise InputError(f"there is no folder {str(model)!r}", field)

    import httpx
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(str(model), ignore_patterns=["onnx/*", "runs/*"]))
    except (OSError, ValueError, httpx.HTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{str(model)!r} is no folder, and the hub did not supply it: {reason}", field) from None


class Checkpoint:
    def __init__(self, model: str | Path) -> None:
        self.folder = locate(model)
        self.index = self._read("model_index.json")
        self.architecture: str = self.index.get("_class_name", "")

    def has(self, part: str) -> bool:
        return (self.index.get(part) or [None])[0] is not None

    def config(self, part: str) -> dict[str, Any]:
        return self._read(f"{part}/{'scheduler_config' if part == 'scheduler' else 'config'}.json")

    def class_of(self, part: str) -> Any:
        library, name = self.index[part]
        if library not in ("diffusers", "transformers"):
            raise InputError(f"{part} comes from {library!r}; only diffusers and transformers are loaded", "model")
        return getattr(importlib.import_module(library), name)

    def load(self, part: str, **options: Any) -> Any:
        return self.class_of(part).from_pretrained(self.folder / part, **options)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder / name).read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            message = f"{self.folder} is not a whole diffusers checkpoint: cannot read {name} ({error})"
            raise InputError(message, "model") from None
