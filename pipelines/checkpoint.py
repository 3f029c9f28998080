"""A diffusers checkpoint on disk."""

import contextlib
import importlib
import json
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_rollout.base.errors import InputError
from omni_rollout.base.quiet import NO_LOADING_BARS
from omni_rollout.base.upstream import diffusers_dtype
from omni_rollout.pipelines.storage.model_index import BAGEL_WEIGHTS, MODULAR_INDEX, parts_of, read_index
from omni_rollout.pipelines.storage.weight_files import variant_of, weight_files

if TYPE_CHECKING:
    import torch
    from torch import Tensor

REF2VA = "MiniMaxH3Ref2VA"
MINIMAX_H3 = (
    MODULAR_INDEX,
    "transformer",
    "text_encoder",
    "processor",
    "vae",
    "audio_vae",
    "scheduler",
    "audio_scheduler",
)
LIBRARIES = {"diffusers": "diffusers", "transformers": "transformers", "ltx2": "diffusers.pipelines.ltx2"}
OWN_CLASSES = {"BooguImageTransformer2DModel": "omni_rollout.pipelines.families.boogu.model:BooguTransformer"}
"""For checkpoints that name code of their own, which is never run."""


def locate(model: str | Path, field: str = "model") -> Path:
    """The folder of a local checkpoint, or of one from the Hugging Face hub, downloaded if need be."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.is_absolute() or str(model).startswith(".") or len(folder.parts) != 2 or folder.parent.is_dir():
        raise InputError(f"there is no folder {str(model)!r}", field)

    from omni_rollout.pipelines.storage.hub import download

    return download(str(model), field)


class Checkpoint:
    """A checkpoint's parts, by their names in its index. `model` is a folder, or a name on the Hugging Face hub."""

    def __init__(self, model: str | Path) -> None:
        self.folder = locate(model)
        self._folders: dict[str, str] = {}
        self.index = self.read_index()
        self.architecture: str = self.index.get("_class_name", "")
        self._is_weightless = False

    def read_index(self) -> dict[str, Any]:
        """The contents of model_index.json, or of what stands for it."""
        # verl-omni's recipes name a folder of MiniMax-H3's own format, which lies inside the diffusers checkpoint.
        if self.folder.name in ("FL2VA", "Ref2VA") or (self.folder / "FL2VA").is_dir():
            self.folder = self.folder if (self.folder / "FL2VA").is_dir() else self.folder.parent
            if lacking := [name for name in MINIMAX_H3 if not any(self.folder.glob(f"{name}*"))]:
                message = f"MiniMax-H3 is read in diffusers' format, and {self.folder} lacks {', '.join(lacking)}"
                raise InputError(f"{message}; download those too, beside FL2VA", "model")
        return read_index(self._read, lambda name: (self.folder / name).is_file())

    def use_as(self, part: str, folder: str) -> None:
        """From now on, `part` is read from this other folder."""
        self._folders[part] = folder

    def folder_of(self, part: str) -> Path:
        """Where a part's config and weights are."""
        return self.folder / self._folders.get(part, part)

    def files(self, part: str) -> list[Path]:
        """The files that hold a part's weights."""
        return weight_files(self.folder_of(part))

    @property
    def parts(self) -> list[str]:
        """The names of the parts that are used."""
        return parts_of(self.index)

    def has(self, part: str) -> bool:
        """Whether the checkpoint has this part."""
        return (self.index.get(part) or [None])[0] is not None

    def config(self, part: str) -> dict[str, Any]:
        """A part's config, without loading it."""
        return self._read(
            f"{self._folders.get(part, part)}/{'scheduler_config' if part.endswith('scheduler') else 'config'}.json"
        )

    def class_of(self, part: str) -> Any:
        """A part's class in diffusers or transformers."""
        library, name, *_ = self.index[part]
        if name in OWN_CLASSES:
            return pkgutil.resolve_name(OWN_CLASSES[name])
        library = LIBRARIES.get(library)
        if library is None:
            message = f"{part} comes from {self.index[part][0]!r}; only diffusers and transformers are loaded"
            raise InputError(message, "model")
        return getattr(importlib.import_module(library), name)

    @contextlib.contextmanager
    def without_weights(self, is_weightless: bool = True) -> Iterator[None]:
        """Meanwhile, `load` reads only a model's config, and gives it on the meta device."""
        self._is_weightless = is_weightless
        try:
            yield
        finally:
            self._is_weightless = False

    def load(self, part: str, **options: Any) -> Any:
        """Load a part. `options` go to its `from_pretrained`."""
        if self._is_weightless and hasattr(self.class_of(part), "state_dict"):
            return self.empty(part, options.get("dtype"))
        if "dtype" in options and self.index[part][0] != "transformers":
            options |= diffusers_dtype(options.pop("dtype"))
        variant = {"variant": name} if (name := self.variant(part)) else {}
        with NO_LOADING_BARS.held():
            return self.class_of(part).from_pretrained(self.folder_of(part), **variant, **options)

    def variant(self, part: str) -> str | None:
        """Such as `fp16`, where the part has no weights without one."""
        return next((variant_of(file.name) for file in self.files(part)), None)

    def empty(self, part: str, dtype: "torch.dtype | None" = None) -> Any:
        """A model with its names and shapes and no weights. With `dtype`, as `load` would have cast it."""
        import torch

        kind = self.class_of(part)
        with torch.device("meta"):
            if self.index[part][0] == "transformers":
                return kind._from_config(kind.config_class.from_dict(self.config(part)), dtype=dtype)
            model = kind.from_config(self.config(part))
        kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
        if dtype:
            for name, tensor in model.state_dict(keep_vars=True).items():
                if tensor.is_floating_point() and kept.isdisjoint(name.split(".")):
                    tensor.data = tensor.data.to(dtype)
        return model

    def tensors(self, part: str) -> Iterator[tuple[str, "Tensor"]]:
        """Mapped, not read, so a checkpoint need not fit in memory."""
        from diffusers.models.model_loading_utils import load_state_dict

        if self.has(part) and self.index[part][0] == "transformers":
            # Its files may have an older release's names.
            yield from self.load(part, dtype="auto").state_dict().items()
            return
        for file in self.files(part):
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


def open_checkpoint(model: str | Path, architecture: str | None = None) -> Checkpoint:
    """`architecture` wins over the checkpoint's own."""
    folder = locate(model)
    if (folder / BAGEL_WEIGHTS).exists():
        from omni_rollout.pipelines.families.bagel.checkpoint import BagelCheckpoint

        return BagelCheckpoint(folder)
    checkpoint = Checkpoint(folder)
    checkpoint.architecture = REF2VA if folder.name == "Ref2VA" else architecture or checkpoint.architecture
    if checkpoint.architecture == REF2VA:
        checkpoint.use_as("transformer", "transformer_ref")
    return checkpoint
