"""Made-up prompts and a made-up reward, in verl-omni's forms."""

import io
import itertools
from pathlib import Path
from typing import Any

from PIL import Image

from omni_rollout.pipelines.qwen_templates import EDIT_INSTRUCTION, GENERATE_INSTRUCTION
from omni_rollout.tiny.shapes import COLOURS, SHAPES


def write_prompts(path: Path, count: int, with_images: bool) -> Path:
    import pyarrow
    import pyarrow.parquet

    def chat(text: str) -> list[dict[str, str]]:
        system, heading = (EDIT_INSTRUCTION, "Picture 1: <image>") if with_images else (GENERATE_INSTRUCTION, "")
        return [{"role": "system", "content": system}, {"role": "user", "content": heading + text}]

    rows = [
        {
            "data_source": "rehearsal",
            "prompt": chat(f"a {colour} {shape}"),
            "negative_prompt": chat(" "),
            "reward_model": {"style": "rule", "ground_truth": colour},
            "extra_info": {"index": index},
            **({"images": [{"bytes": _swatch(colour)}]} if with_images else {}),
        }
        for index, (shape, colour) in zip(range(count), itertools.cycle(itertools.product(SHAPES, COLOURS)))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def brightness(solution_image: Any, **_: Any) -> float:
    """A reward that differs between any two samples, so that every step has a gradient."""
    return solution_image.float().mean().item() / 255


def _swatch(colour: str) -> bytes:
    encoded = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(encoded, "PNG")
    return encoded.getvalue()
