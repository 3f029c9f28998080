"""A diffusers checkpoint on disk."""

import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.weight_files import variant_of, weight_files

if TYPE_CHECKING:
    from torch import Tensor


def locate(model: str | Path, field: str = "model") -> Path:
    """The folder of a local checkpoint, or of one from the Hugging Face hub, downloaded if need be."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.is_absolute() or str(model).startswith(".") or len(folder.parts) != 2 or folder.parent.is_dir():
        raise InputError(f"there is no folder {str(model)!r}", field)

    from omni_rollout.pipelines.hub import download

    return download(str(model), field)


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
        variant = {"variant": name} if (name := self.variant(part)) else {}
        return self.class_of(part).from_pretrained(self.folder / part, **variant, **options)

    def variant(self, part: str) -> str | None:
        """Such as `fp16`, where the part has no weights without one."""
        return next((variant_of(file.name) for file in weight_files(self.folder / part)), None)

    def empty(self, part: str) -> Any:
        """One of diffusers' models, with its names and shapes and no weights."""
        import torch

        with torch.device("meta"):
            return self.class_of(part).from_config(self.config(part))

    def tensors(self, part: str) -> Iterator[tuple[str, "Tensor"]]:
        """Mapped, not read, so a checkpoint need not fit in memory."""
        from diffusers.models.model_loading_utils import load_state_dict

        for file in weight_files(self.folder / part):
            try:
                tensors = load_state_dict(str(file))
            except (OSError, ValueError) as error:
                raise InputError(f"{file} is missing, cut short or a Git LFS pointer ({error})", "model") from None
            yield from tensors.items()

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder / name).read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            message = f"{self.folder} is not a whole diffusers checkpoint: cannot read {name} ({error})"
            raise InputError(message, "model") from None
