"""The file that lists a checkpoint's parts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
BAGEL_ARCHITECTURE, BAGEL_WEIGHTS = "OmniBagelForConditionalGeneration", "ema.safetensors"
BOOGU_ARCHITECTURE = "BooguImagePipeline"
WITHOUT_DIFFUSERS = {BAGEL_ARCHITECTURE: "BAGEL", BOOGU_ARCHITECTURE: "Boogu-Image"}
"""The engine runs these on modules of this package, and a trainer on its makers' or its own."""
UNUSED_PARTS = ("transformer_ref", "prompt_enhancer")
"""Large ones that are neither downloaded nor loaded unless a family asks for them."""


def is_checkpoint(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (INDEX, MODULAR_INDEX, BAGEL_WEIGHTS))


def read_index(read: Callable[[str], dict[str, Any]], exists: Callable[[str], bool]) -> dict[str, Any]:
    """The modular one counts only for a model that has no other kind of pipeline."""
    if not exists(MODULAR_INDEX):
        return read(INDEX)
    usual = read(INDEX) if exists(INDEX) else {}
    return read(MODULAR_INDEX) if usual.get("_class_name", "ModularPipeline").endswith("ModularPipeline") else usual


def parts_of(index: dict[str, Any]) -> list[str]:
    return [part for part, kind in index.items() if isinstance(kind, list) and kind[0] and part not in UNUSED_PARTS]
