"""The memory that decoding a video takes, at its usual length and at ten times that."""

from typing import Any

import torch
from torch import nn

from omni_rollout.base.devices import default_device
from omni_rollout.bench.meter import PeakMemory
from omni_rollout.bench.work import Work
from omni_rollout.cpu.heap import return_freed_memory
from omni_rollout.diffusion.loop.pixels import finish_pixels
from omni_rollout.pipelines.registry import open_family

TIMES = (1, 10)


@torch.inference_mode()
def measure(work: Work) -> dict[str, Any]:
    family, meter, rows = open_family(work.model), PeakMemory(), []
    family.load(getattr(torch, work.dtype), default_device(), lambda _: nn.Identity())
    for times in TIMES:
        settings = family.check_frames(
            work.settings.model_copy(update={"num_frames": times * work.settings.num_frames})
        )
        latents = torch.randn(1, *family.latent_shape(settings), device=family.device)
        # Memory that the allocator has kept would hide the next peak.
        return_freed_memory()
        meter.reset_peak_memory()
        before = meter.peak_memory()
        pixels = finish_pixels(family.decode(latents, settings), settings.num_frames, "uint8")[0].nbytes
        peak = meter.peak_memory() - before
        rows.append({"frames": settings.num_frames, "pixels_mib": pixels >> 20, "beside_them_mib": peak - pixels >> 20})
    return {**work.description, "rows": rows}
