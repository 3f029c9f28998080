"""What each rank of a diffusion replica will hold."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig

from omni_rollout.api.config import ServerConfig
from omni_rollout.base.errors import InputError
from omni_rollout.base.findings import Finding
from omni_rollout.diffusion.launching.fitting import GIB, PLACEMENTS, USABLE, check_fit, lay_out
from omni_rollout.diffusion.launching.launch import device_memory, pass_tokens
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.registry import open_family
from omni_rollout.tiny.published import PUBLISHED, without_weights
from omni_rollout.verl.trainer_config import TrainerConfig


def check_memory(whole: DictConfig, path: str | None, gib: float | None) -> Iterator[Finding]:
    """`gib` is the memory of a GPU that this machine need not have."""
    trainer = TrainerConfig.read(whole, path)
    if not trainer.rollout or not trainer.model.get("path"):
        return
    try:
        config, family = trainer.server, trainer.family
    except InputError:
        # The config's own check has said why.
        return
    if family is not None:
        yield from _findings(family, config, gib)
    elif config.model.path in PUBLISHED:
        with tempfile.TemporaryDirectory() as scratch:
            folder = without_weights(config.model.path, Path(scratch), frozen_parts_too=True)
            yield from _findings(open_family(folder, config.model.architecture), config, gib)
    elif config.output_mode == "diffusion" and gib:
        yield Finding("warn", "memory", f"the sizes of {config.model.path} are not known here; run hf download")


def _findings(family: Family, config: ServerConfig, gib: float | None) -> Iterator[Finding]:
    memory = gib * GIB if gib else device_memory(config)
    layout = lay_out(family, config, pass_tokens(config, on_a_gpu=bool(gib)), memory)
    others = config.parallelism.ranks - 1
    ranks = {"rank 0": True} | ({"rank 1" if others == 1 else f"ranks 1 to {others}": False} if others else {})
    for name, is_first in ranks.items():
        held = ", ".join(f"{part} {size / GIB:.1f}" for part, size in layout.holdings(is_first).items())
        yield Finding(
            "ok", "memory", f"{name} holds, in GiB: {held}; at most {layout.peak(is_first) / GIB:.1f} at once"
        )
    on_host = layout.on_host(config.sleeps)
    yield Finding("ok", "memory", f"the host holds {on_host / GIB:.1f} GiB for each replica")
    if memory is None:
        return
    check_fit(layout, family, config, memory)
    share = f"that is {layout.peak() / memory:.0%} of {memory / GIB:.0f} GiB, and {PLACEMENTS[layout.encoders]}"
    if layout.peak() <= USABLE * memory:
        yield Finding("ok", "memory", share)
    else:
        yield Finding("warn", "memory", f"{share}; lower max_batch_tokens, or raise tensor_model_parallel_size")
