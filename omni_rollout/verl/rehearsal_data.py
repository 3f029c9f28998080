"""Made-up prompts and a made-up reward, in verl's forms."""

import io
import itertools
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from omni_rollout.base.audio import SAMPLE_RATE, flac_bytes
from omni_rollout.pipelines.shared.qwen_templates import EDIT_INSTRUCTION, GENERATE_INSTRUCTION
from omni_rollout.tiny.shapes import COLOURS, SHAPES

LONGEST_TEXT = len("a  ") + max(map(len, COLOURS)) + max(map(len, SHAPES))


def write_prompts(path: Path, count: int, with_images: bool) -> Path:
    def chat(text: str) -> list[dict[str, str]]:
        system, heading = (EDIT_INSTRUCTION, "Picture 1: <image>") if with_images else (GENERATE_INSTRUCTION, "")
        return [{"role": "system", "content": system}, {"role": "user", "content": heading + text}]

    rows = [
        {
            "prompt": chat(f"a {colour} {shape}"),
            "negative_prompt": chat(" "),
            **({"images": [{"bytes": _swatch(colour)}]} if with_images else {}),
        }
        for shape, colour in _subjects(count)
    ]
    return _write(path, rows)


def write_tokenized_prompts(path: Path, count: int, tokenize: Callable[[str], dict[str, Any]]) -> Path:
    """BAGEL's trainer reads a column of ids. It misplaces the shorter prompts of a micro-batch, so all are as long."""
    texts = [f"a {colour} {shape}".ljust(LONGEST_TEXT, ".") for shape, colour in _subjects(count)]
    rows = [
        {
            "prompt": [{"role": "user", "content": text}],
            "negative_prompt": [{"role": "user", "content": " "}],
            "prompt_token_ids": tokenize(text)["prompt_ids"],
        }
        for text in texts
    ]
    return _write(path, rows)


def write_questions(path: Path, count: int, with_media: bool) -> Path:
    """With media, each has an image and a clip, in files beside this one."""
    rows: list[dict[str, Any]] = []
    for index, (shape, colour) in enumerate(_subjects(count)):
        text = "<image><audio>What is it?" if with_media else f"Is it a {colour} {shape}?"
        rows.append({"prompt": [{"role": "user", "content": text}]})
        if with_media:
            # No two are as many tokens long: verl cannot split a batch of pictures whose rows all have one length.
            clip, samples = path.with_name(f"clip-{index}.flac"), np.arange(SAMPLE_RATE + 2591 * (index + 1))
            clip.write_bytes(flac_bytes(np.sin(samples / (2 + index)) / 2, SAMPLE_RATE))
            picture = clip.with_suffix(".png")
            picture.write_bytes(_swatch(colour))
            rows[-1] |= {"images": [{"image": str(picture)}], "audios": [str(clip)]}
    return _write(path, rows)


def brightness(solution_image: Any, **_: Any) -> float:
    """A reward that differs between any two samples, so that every step has a gradient."""
    return solution_image.float().mean().item() / 255


def text_hash(solution_str: str, **_: Any) -> float:
    """The same, for a response in text."""
    return zlib.crc32(solution_str.encode()) / 2**32


def _subjects(count: int) -> Iterator[tuple[str, str]]:
    return itertools.islice(itertools.cycle(itertools.product(SHAPES, COLOURS)), count)


def _write(path: Path, rows: list[dict[str, Any]]) -> Path:
    import pyarrow
    import pyarrow.parquet

    shared = {"data_source": "rehearsal", "reward_model": {"style": "rule", "ground_truth": "red"}}
    whole = [row | shared | {"extra_info": {"index": index}} for index, row in enumerate(rows)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(whole), path)
    return path


def _swatch(colour: str) -> bytes:
    encoded = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(encoded, "PNG")
    return encoded.getvalue()
