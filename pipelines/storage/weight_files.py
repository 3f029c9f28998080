"""Which of a folder's files hold its weights. A published folder may have them in several formats and precisions."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

FORMATS = ("safetensors", "bin")
VARIANTS = (None, "fp32", "bf16", "fp16")
"""Both in the order of preference."""
_VARIANT = re.compile(rf"\.({'|'.join(filter(None, VARIANTS))})[.-]")
_FORMAT = re.compile(rf"\.({'|'.join(FORMATS)})($|\..*json$)")
_OTHER_FRAMEWORKS = (".onnx", ".onnx_data", ".msgpack", ".h5", ".ckpt", ".pt", ".pth", ".gguf")


def variant_of(name: str) -> str | None:
    return match[1] if (match := _VARIANT.search(name)) else None


def holds_weights(name: str) -> bool:
    """Or is the index of files that do."""
    return bool(_FORMAT.search(name)) or name.endswith(_OTHER_FRAMEWORKS)


def choose_weights(names: Iterable[str]) -> list[str]:
    """The files of one format and one variant, with their index."""
    kinds = {name: (match[1], variant_of(name)) for name in names if (match := _FORMAT.search(name))}
    # An index may be there without its shards, where only another variant's were downloaded.
    present = [kind for name, kind in kinds.items() if not name.endswith(".json")]
    best = min(present, key=lambda kind: (FORMATS.index(kind[0]), VARIANTS.index(kind[1])), default=None)
    return sorted(name for name, kind in kinds.items() if kind == best)


def weight_files(folder: Path) -> list[Path]:
    """Where there is an index, the files that it lists, whether or not they are there."""
    names = choose_weights(file.name for file in folder.glob("*"))
    if index := next((name for name in names if name.endswith(".json")), None):
        names = sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))
    return [folder / name for name in names]
