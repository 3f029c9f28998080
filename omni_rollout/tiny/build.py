"""Checkpoints with a real architecture and random weights, built offline."""

import pkgutil
from pathlib import Path

from omni_rollout.base.errors import InputError
from omni_rollout.base.quiet import NO_LOADING_BARS
from omni_rollout.tiny.size import TINY, Size

BUILDERS = {
    "qwen-image": "qwen:qwen_image",
    "qwen-image-edit": "qwen:qwen_image_edit",
    "qwen-image-edit-plus": "qwen:qwen_image_edit_plus",
    "sd3": "clip_and_t5:sd3",
    "flux": "clip_and_t5:flux",
    "wan": "wan:wan_2_2",
    "wan-2.1": "wan:wan_2_1",
    "wan-ti2v": "wan:wan_ti2v",
    "wan-i2v": "wan:wan_i2v",
    "wan-2.1-i2v": "wan:wan_2_1_i2v",
    "z-image": "qwen3_text:z_image",
    "flux2-klein": "qwen3_text:flux2_klein",
    "ltx2": "ltx2:ltx2",
    "minimax-h3": "minimax_h3:MiniMaxH3Parts",
    "bagel": "bagel:BagelParts",
    "boogu-image": "boogu:BooguParts",
    "qwen-text": "qwen_vl:qwen_text",
    "qwen-vl": "qwen_vl:qwen_vl",
    "qwen-omni": "qwen_omni:qwen_omni",
}


def build_tiny_model(family: str, out: Path, size: Size = TINY, seed: int = 0) -> Path:
    if family not in BUILDERS:
        raise InputError(f"must be one of {', '.join(BUILDERS)}, not {family!r}", "family")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists, and is not an empty folder", "out")

    import torch

    with torch.random.fork_rng(devices=[]), NO_LOADING_BARS.held():
        torch.manual_seed(seed)
        pkgutil.resolve_name(f"omni_rollout.tiny.{BUILDERS[family]}")(size).save_pretrained(out)
    return out
