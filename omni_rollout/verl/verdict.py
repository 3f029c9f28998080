"""What a rehearsal showed, from the trainer's metrics and the replicas' figures."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig

from omni_rollout.base.findings import Finding
from omni_rollout.verl import gaps
from omni_rollout.verl.batches import Batches
from omni_rollout.verl.following import follow_trainer
from omni_rollout.verl.rules.exactness import mode_of
from omni_rollout.verl.trainer_config import TrainerConfig
from omni_rollout.verl.whole_config import NAME, ROLLOUT, is_asynchronous, setting

TOKEN_PROBABILITY_GAP = "training/rollout_probs_diff_max"
BYPASS_GAPS = ("actor/ppo_kl", "actor/ratio_std")
"""The mean and the deviation of the log-ratio, which is all that the trainer logs of it in a step that bypasses."""
TIMES = {"a step": "timing_s/step", "a rollout": "timing_s/gen", "a sync": "timing_s/update_weights"}
Record = Mapping[str, Any]


@dataclass(frozen=True)
class Mode:
    name: str
    """A key of NORMAL_GAPS."""
    gap_metric: str | None
    """None for an algorithm without log-probs."""
    clip: float | None = None
    bypasses: bool = False
    accepts_gap: bool = False
    has_one_update: bool = True
    """In a step. Otherwise the trainer's own metrics of its ratios include the policy's change."""
    is_asynchronous: bool = False
    has_replicas: bool = True
    is_ours: bool = True
    """False for another engine, which writes no figures of its own."""

    @classmethod
    def read(cls, whole: DictConfig) -> Self:
        """`whole` is the config as Hydra composed it, before the launch changed it."""
        has_replicas = setting(whole, "algorithm.sample_source") != "offline"
        if is_ours := setting(whole, f"{ROLLOUT}.name") in (None, NAME):
            follow_trainer(TrainerConfig.read(whole))
        trainer, batches = TrainerConfig.read(whole), Batches.read(whole)
        gap_metric = gaps.DIFFUSION_GAP if trainer.is_diffusion else TOKEN_PROBABILITY_GAP
        return cls(
            mode_of(trainer),
            gap_metric if trainer.has_log_probs else None,
            gaps.clip_range(whole),
            trainer.bypasses,
            trainer.server.options.accept_gap,
            batches.prompts == batches.mini_batch and (trainer.actor("ppo_epochs") or 1) == 1,
            is_asynchronous(whole),
            has_replicas,
            is_ours,
        )


def read_records(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def judge(mode: Mode, logged: Sequence[Record], figures: Sequence[Record]) -> Iterator[Finding]:
    """`logged` is what verl's file logger wrote."""
    steps = {record["step"]: record["data"] for record in logged if "actor/grad_norm" in record["data"]}
    norms = [_number(metrics["actor/grad_norm"]) for metrics in steps.values()]
    listed = ", ".join(f"{norm:.1e}" for norm in norms)
    message = f"{len(steps)} (steps {min(steps)} to {max(steps)}), with gradient norms of {listed}" if steps else "none"
    yield Finding("ok" if steps and all(map(math.isfinite, norms)) else "FAIL", "steps", message)
    if steps and mode.has_replicas:
        if mode.is_ours:
            yield _syncs(figures, sum(norm > 0 for norm in norms), mode.is_asynchronous)
        # After its first step, an asynchronous trainer's samples come from older weights.
        on_policy = [steps[min(steps)]] if mode.is_asynchronous else list(steps.values())
        yield _gap(mode, on_policy)
        yield from _clipping(mode, on_policy)
        yield from _bypassing(list(steps.values()))
        if mode.is_ours:
            yield from _rollouts(mode, figures)
        yield from _times(steps)


def _times(steps: Mapping[int, Record]) -> Iterator[Finding]:
    medians = [
        f"{statistics.median(seconds):.2f} s for {what}"
        for what, metric in TIMES.items()
        if (seconds := [metrics[metric] for metrics in steps.values() if metric in metrics])
    ]
    if medians:
        yield Finding("ok", "time", f"{', '.join(medians)}, in the median step, by the trainer's clock")


def _syncs(figures: Sequence[Record], updates: int, is_asynchronous: bool) -> Finding:
    by_version: dict[int, dict[int, str]] = defaultdict(dict)
    for record in figures:
        # A replica that was restarted loads its last version again.
        if record["event"] == "sync":
            by_version[record["replica"]][record["version"]] = record["fingerprint"]
    held = {replica: list(own.values()) for replica, own in by_version.items()}
    longest = max(held.values(), key=len, default=[])
    message = f"{len(longest)} to {len(held)} replica(s), of {len(set(longest))} distinct sets of weights"
    # An asynchronous trainer syncs at an interval of its own, and some of its replicas only to validate.
    if any(not set(own) <= set(longest) if is_asynchronous else own != longest for own in held.values()):
        return Finding("FAIL", "syncs", f"{message}; the replicas did not all get the same weights")
    if len(set(longest)) < (1 if is_asynchronous else max(1, min(2, updates))):
        return Finding("FAIL", "syncs", f"{message}; the trainer's updates did not reach the engine")
    return Finding("ok", "syncs", message)


def _gap(mode: Mode, steps: Sequence[Record]) -> Finding:
    if mode.gap_metric is None:
        return Finding("ok", "gap", "this algorithm has no log-probs")
    metrics = [mode.gap_metric, *BYPASS_GAPS] if mode.bypasses and mode.has_one_update else [mode.gap_metric]
    found = [(name, step[name]) for step in steps for name in metrics if name in step]
    # A micro-batch of one has no deviation.
    found = [pair for pair in found if pair != ("actor/ratio_std", None)]
    is_complete = mode.bypasses or all(mode.gap_metric in step for step in steps)
    if not found or not is_complete:
        return Finding("FAIL", "gap", f"the trainer did not log {mode.gap_metric}, so nothing was compared")
    gap, metric = max((math.inf if value is None else abs(value), name) for name, value in found)
    normal = gaps.NORMAL_GAPS[mode.name]
    message = f"{gap:.1e} by {metric}; normal for {mode.name} is under {normal:.0e}"
    if mode.clip:
        message += f", and the clip range is {mode.clip:g}"
    if mode.is_asynchronous:
        message += ". It is the first step's, since later samples come from older weights"
    if not gap < normal:
        cure = "The trainer cannot reproduce these rollouts: see docs/reference/half-precision.md"
        return Finding("FAIL", "gap", f"{message}. {cure}")
    if mode.bypasses and mode.clip and not gaps.is_far_inside(gap, mode.clip):
        cure = "That is too close for bypass_mode: see docs/reference/half-precision.md"
        return Finding("warn" if mode.accepts_gap else "FAIL", "gap", f"{message}. {cure}")
    return Finding("ok", "gap", message)


def _clipping(mode: Mode, steps: Sequence[Record]) -> Iterator[Finding]:
    """Before a step's first update the weights are the rollout's, so any clipped ratio is a fault of arithmetic."""
    metric = "actor/pg_clipfrac" if mode.has_one_update else gaps.FIRST_CLIPFRAC
    if mode.gap_metric is None or not (shares := [_number(step[metric]) for step in steps if metric in step]):
        return
    message = f"{', '.join(f'{share:.1%}' for share in shares)} of the ratios in each step's first update"
    if not any(shares):
        yield Finding("ok", "clipped", message)
    elif mode.bypasses or mode.name == "exact mode":
        cure = "see what breaks exact mode, in docs/reference/half-precision.md"
        yield Finding("warn" if mode.accepts_gap else "FAIL", "clipped", f"{message}; {cure}")
    else:
        cause = "the trainer's two passes round differently, with any engine"
        yield Finding(
            "warn", "clipped", f"{message}, since {cause}; give both one micro-batch size, and do not shuffle"
        )


def _bypassing(steps: Sequence[Record]) -> Iterator[Finding]:
    if gaps.BYPASSED not in steps[-1]:
        return
    message = f"{sum(step[gaps.BYPASSED] for step in steps)} of {len(steps)} steps skipped the old log-probs' pass"
    if steps[-1][gaps.FELL_BACK]:
        yield Finding("FAIL", "bypass", f"{message}, since the run found a gap, and went back to recomputing them")
    else:
        yield Finding("ok", "bypass", f"{message}, and the rest measured the gap")


def _rollouts(mode: Mode, figures: Sequence[Record]) -> Iterator[Finding]:
    phases = [record for record in figures if record["event"] in ("rollout", "validation")]
    total: Counter[str] = Counter()
    for phase in phases:
        total.update({name: value for name, value in phase.items() if isinstance(value, int)})
    shares = Counter[int]()
    for phase in (phase for phase in phases if phase["event"] == "rollout"):
        shares[phase["replica"]] += phase.get("completed", 0)
    each = ", ".join(str(count) for _, count in sorted(shares.items()))
    yield Finding(
        "FAIL" if total["failed"] else "ok", "samples", f"{each} for training, by replica; {total['failed']} failed"
    )
    if mode.name == "exact mode":
        yield Finding("ok", "filler", f"{total['filler_rows']} rows, beside {total['forward_rows']} of samples")
    if any("late_compiles" in phase for phase in phases):
        late, eager = total["late_compiles"], total["eager_blocks"]
        yield Finding("ok", "compiling", f"{late} graph(s) after the launch, and {eager} eager call(s) of a block")


def _number(value: float | None) -> float:
    """JSON has null for NaN."""
    return math.nan if value is None else value
