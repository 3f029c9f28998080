"""How far replayed log-probs are from the engine's, in each dtype."""

import operator
import statistics
import typing
from dataclasses import replace
from typing import Any

import ray

from omni_rollout.bench.contenders import launch_ours
from omni_rollout.bench.work import NEGATIVE_PROMPT, Work
from omni_rollout.diffusion.replay import ReplayCheck
from omni_rollout.sampling.settings import SdeType


def measure(work: Work) -> dict[str, Any]:
    rows = [_row(replace(work, dtype=dtype)) for dtype in ("float32", "float16", "bfloat16")]
    return {**work.description, "rows": rows}


def _row(work: Work) -> dict[str, Any]:
    actor, groups = launch_ours(work), []
    # Every step but the last is noisy, so that each timestep is checked.
    sampling = work.settings.model_dump() | {"sde_window_size": None, "output_type": "latent", "seed": 0}
    for sde_type in typing.get_args(SdeType):
        for text in work.prompts:
            request = ray.get(actor.tokenize.remote(text, NEGATIVE_PROMPT, work.images))
            request |= {"sampling_params": sampling | {"sde_type": sde_type}, "request_id": sde_type}
            groups.append((request, ray.get(actor.generate_group.remote(**request, n=work.n)).samples()))
    # One device may not hold both models.
    ray.get(actor.shutdown.remote())
    ray.kill(actor)
    check = ReplayCheck(work.model, dtype=work.dtype)
    replays = [check(sample, **request) for request, samples in groups for sample in samples]
    gaps = [gap for replay in replays for gap in replay.gaps]
    return {
        "dtype": work.dtype,
        "samples": len(replays),
        "failed": sum(not replay.ok for replay in replays),
        "median_gap": statistics.median(gaps),
        "largest_gap": max(gaps),
        "most_of_a_tolerance": max(max(map(operator.truediv, r.gaps, r.tolerances)) for r in replays),
    }
