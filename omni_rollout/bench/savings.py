"""The savings that change the sampling: their speed, and how far they change the order of a group's rewards."""

import functools
import statistics
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from omni_rollout.bench.baselines import DiffusersLoop
from omni_rollout.bench.contenders import Ours, baseline
from omni_rollout.bench.rollouts import race
from omni_rollout.bench.work import NEGATIVE_PROMPT, Work
from omni_rollout.pool.selection import FEW_STEPS, NOT_FOR_TRAINING
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.shapes import COLOURS, SHAPES, TOY_MODEL

SHARED = {"share_start": True, "sde_window_size": 2, "sde_window_range": (2, 4)}
ALL = SHARED | {"tail_steps": 2, "guide_tail": False}
# The settings of the finished samples, and of their previews if there are any.
SAVINGS: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "guide_tail=false": ({"guide_tail": False}, None),
    "share_start": (SHARED, None),
    "share_start, tail_steps=2": (SHARED | {"tail_steps": 2}, None),
    "those three": (ALL, None),
    "preview and select": ({}, FEW_STEPS),
    "all four": (ALL, {"tail_steps": 1}),
}
FINISHED = 2
SEEDS, TOY_GROUP, TOY_SIDE = 3, 8, 64


def measure(work: Work, repeats: int) -> dict[str, Any]:
    ours = Ours(work)

    def run(settings: dict[str, Any], preview: dict[str, Any] | None) -> tuple[float, int]:
        if preview is None:
            return ours.separately(**settings)
        previewing, _ = ours.in_groups(**settings | preview | NOT_FOR_TRAINING)
        finishing, returned = ours.separately(FINISHED, **settings)
        return previewing + finishing, returned

    savings = [
        ours.contender(name, functools.partial(run, *pair), same_samples=False) for name, pair in SAVINGS.items()
    ]
    rows = race([baseline("diffusers loop", DiffusersLoop, work), *savings], repeats)
    toy = replace(work, settings=work.settings.model_copy(update={"height": TOY_SIDE, "width": TOY_SIDE}))
    with BlockingServer({"dtype": work.dtype}, {"path": TOY_MODEL}) as server:
        for row in rows[1:]:
            correlations = [_rank_correlation(server, toy, *SAVINGS[row["contender"]], seed) for seed in range(SEEDS)]
            row["rank_correlation"] = " ".join(f"{value:.2f}" for value in correlations)
    note = (
        f"Previews finish {FINISHED} of each {work.n}, and no scorer is timed. Each correlation is Spearman's, on the "
        "toy model, between the rewards that a saving goes by and those of the same seeds sampled in full."
    )
    return {**work.description, "rows": rows, "notes": [note]}


def _rank_correlation(
    server: BlockingServer, work: Work, settings: dict[str, Any], preview: dict[str, Any] | None, seed: int
) -> float:
    """The mean over a group of each of the toy's subjects. The reward is the example trainer's."""
    cheap = settings | (preview or {}) | NOT_FOR_TRAINING
    full, found = settings | {"tail_steps": None, "guide_tail": True}, []
    for index, (colour, shape) in enumerate((colour, shape) for colour in COLOURS for shape in SHAPES):
        request = server.tokenize(f"a {colour} {shape}", NEGATIVE_PROMPT) | {"request_id": "a group", "n": TOY_GROUP}
        usual = work.settings.model_dump() | {"seed": 1000 * seed + TOY_GROUP * index, "group_seed": seed}
        groups = [server.generate_group(**request, sampling_params=usual | each).samples() for each in (cheap, full)]
        ranks = [_ranks(torch.stack([x.diffusion_output for x in group]), COLOURS[colour]) for group in groups]
        found.append(torch.corrcoef(torch.stack(ranks))[0, 1].nan_to_num().item())
    return statistics.mean(found)


def _ranks(images: Tensor, colour: tuple[float, ...]) -> Tensor:
    """Equal rewards share their mean rank."""
    rewards = ((images - torch.tensor(colour).view(3, 1, 1)).norm(dim=1) < 0.3).float().mean(dim=(1, 2))
    return (rewards[:, None] - rewards).sign().sum(1)
