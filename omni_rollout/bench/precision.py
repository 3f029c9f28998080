"""How far a trainer's log-probs are from the engine's in each dtype, and how often the replay check is wrong."""

import operator
import statistics
import typing
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from omni_rollout.api.outputs import Replay
from omni_rollout.bench.adapter import add_adapter, nudge
from omni_rollout.bench.work import NEGATIVE_PROMPT, Work
from omni_rollout.diffusion.trainer.log_probs import compute_log_probs
from omni_rollout.diffusion.trainer.replay import ReplayCheck
from omni_rollout.sampling.settings import SdeType
from omni_rollout.server.blocking import BlockingServer

Groups = list[tuple[dict[str, Any], list[Any]]]
WEIGHTS_OFF_BY = 0.02
A_STEP_OF_TRAINING = 0.05
"""How far an adapter moves from one version to the next, as a share of its size."""


def measure(work: Work) -> dict[str, Any]:
    rows = [_row(replace(work, dtype=dtype)) for dtype in ("float32", "float16", "bfloat16")]
    note = (
        f"The check should pass each sample, and fail each of its replays under {len(FAULTS)} wrong sets of weights: "
        f"{', '.join(FAULTS)}. The last column has the misses of each for outputs without a fingerprint."
    )
    return {**work.description, "rows": rows, "notes": [note]}


def _row(work: Work) -> dict[str, Any]:
    # One device may not hold both the engine's model and the trainer's.
    on_the_host = _trainers_copy(work, "cpu").transformers
    usual, exact = _roll_out(work, on_the_host, None), _roll_out(work, on_the_host, work.n)
    check = _trainers_copy(work)
    right = _replays(check, usual)
    row = {
        "dtype": work.dtype,
        "samples": len(right),
        "median_gap": statistics.median(gap for replay in right for gap in replay.gaps),
        "largest_gap": max(replay.gap for replay in right),
        "exact_gap": _largest_gap_to_a_trainer(work, check.transformers, exact),
        "velocity_error": max(max(replay.velocity_errors) for replay in right),
        "false_alarms": sum(not replay.ok for replay in right),
    }
    missed, unsigned = 0, []
    for fault in FAULTS.values():
        del check
        check = _trainers_copy(work)
        for module in check.transformers.values():
            fault(module)
        wrong = _replays(check, usual)
        missed += sum(replay.ok for replay in wrong)
        within = (
            all(map(operator.le, x.gaps + x.velocity_errors, x.tolerances + x.velocity_tolerances)) for x in wrong
        )
        unsigned.append(str(sum(within)))
    return row | {"missed": missed, "without_fingerprint": " ".join(unsigned)}


def _trainers_copy(work: Work, device: str | None = None) -> ReplayCheck:
    check = ReplayCheck(work.model, dtype=work.dtype, device=device)
    for module in check.transformers.values():
        add_adapter(module)
    return check


def _roll_out(work: Work, transformers: Mapping[str, Any], exact_batch: int | None) -> Groups:
    options = {"omni_rollout": {"exact_batch": exact_batch, "threads": work.threads, "compile_on_cpu": True}}
    config, groups = {"dtype": work.dtype, "enforce_eager": not work.compiles, "engine_kwargs": options}, []
    # Every step but the last is noisy, so that each timestep is checked.
    sampling = work.settings.model_dump() | {"sde_window_size": None, "output_type": "latent", "seed": 0}
    with BlockingServer(config, {"path": work.model}) as server:
        for part, module in transformers.items():
            server.update_weights(module, component=part)
        for sde_type in typing.get_args(SdeType):
            for text in work.prompts:
                request = server.tokenize(text, NEGATIVE_PROMPT, work.images)
                request |= {"sampling_params": sampling | {"sde_type": sde_type}, "request_id": sde_type}
                groups.append((request, server.generate_group(**request, n=work.n).samples()))
    return groups


def _replays(check: ReplayCheck, groups: Groups) -> list[Replay]:
    return [check(sample, **request) for request, samples in groups for sample in samples]


@torch.no_grad()
def _largest_gap_to_a_trainer(work: Work, transformers: Mapping[str, Any], groups: Groups) -> float:
    gaps = [
        compute_log_probs(work.model, transformers, samples, step).cpu() - stored
        for _, samples in groups
        for step, stored in enumerate(torch.stack([sample.log_probs for sample in samples]).T)
    ]
    return torch.cat(gaps).abs().max().item()


def _on_the_wrong_layers(module: Any) -> None:
    for block in module.modules():
        if hasattr(getattr(block, "to_q", None), "lora_A"):
            for side in ("lora_A", "lora_B"):
                queries, values = getattr(block.to_q, side), getattr(block.to_v, side)
                queries["default"], values["default"] = values["default"], queries["default"]


FAULTS: dict[str, Callable[[Any], None]] = {
    "base weights off by 2%": lambda module: nudge(module, WEIGHTS_OFF_BY, of_adapter=False),
    "no adapter": lambda module: module.disable_adapters(),
    "an adapter one version apart": lambda module: nudge(module, A_STEP_OF_TRAINING, of_adapter=True),
    "an adapter on the wrong layers": _on_the_wrong_layers,
}
