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

from omni_rollout.api.config import SHORT_DTYPES
from omni_rollout.verl.whole_config import has_log_probs, is_asynchronous, setting

FIGURES_VARIABLE = "OMNI_ROLLOUT_FIGURES"
"""Names a file to which each replica adds its figures."""
DIFFUSION_GAP, TOKEN_GAP = "rollout_corr/logprob_abs_diff_max", "training/rollout_probs_diff_max"
BYPASS_GAPS = ("actor/ppo_kl", "actor/ratio_std")
"""The mean and the deviation of the log-ratio, which is all that the trainer logs of it under `bypass_mode`."""
TIMES = {"a rollout": "timing_s/gen", "a sync": "timing_s/update_weights"}
NORMAL_GAPS = {
    "exact mode": 1e-6,
    "float32": 1e-5,
    "half precision": 1e-3,
    "tokens in float32": 1e-5,
    "tokens in half precision": 3e-2,
}
Record = Mapping[str, Any]


@dataclass(frozen=True)
class Mode:
    name: str
    gap_metrics: tuple[str, ...]
    """Empty for an algorithm without log-probs."""
    is_asynchronous: bool = False
    has_replicas: bool = True
    is_ours: bool = True
    """False for another engine, which writes no figures of its own."""

    @classmethod
    def read(cls, whole: DictConfig) -> Self:
        def own(key: str) -> Any:
            return setting(whole, f"actor_rollout_ref.{key}")

        dtypes = own("rollout.dtype"), own("actor.fsdp_config.mixed_precision.param_dtype")
        name = "float32" if all(SHORT_DTYPES.get(x, x) == "float32" for x in dtypes) else "half precision"
        if writes_tokens := own("rollout.pipeline") is None:
            name = f"tokens in {name}"
        elif own("rollout.engine_kwargs.omni_rollout.exact_batch"):
            name = "exact mode"
        metrics: tuple[str, ...] = (TOKEN_GAP if writes_tokens else DIFFUSION_GAP,)
        if setting(whole, "algorithm.rollout_correction.bypass_mode"):
            metrics = BYPASS_GAPS
        has_replicas = setting(whole, "algorithm.sample_source") != "offline"
        is_ours = own("rollout.name") in (None, "omni_rollout")
        return cls(name, metrics if has_log_probs(whole) else (), is_asynchronous(whole), has_replicas, is_ours)


@dataclass(frozen=True)
class Line:
    topic: str
    message: str
    is_good: bool = True


def read_records(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def judge(mode: Mode, logged: Sequence[Record], figures: Sequence[Record]) -> Iterator[Line]:
    """`logged` is what verl's file logger wrote."""
    steps = {record["step"]: record["data"] for record in logged if "actor/grad_norm" in record["data"]}
    norms = [_number(metrics["actor/grad_norm"]) for metrics in steps.values()]
    listed = ", ".join(f"{norm:.1e}" for norm in norms)
    yield Line(
        "steps",
        f"{len(steps)} (steps {min(steps)} to {max(steps)}), with gradient norms of {listed}" if steps else "none",
        bool(steps) and all(map(math.isfinite, norms)),
    )
    if steps and mode.has_replicas:
        if mode.is_ours:
            yield _syncs(figures, sum(norm > 0 for norm in norms), mode.is_asynchronous)
        yield _gap(mode, steps)
        if mode.is_ours:
            yield from _rollouts(mode, figures)
        yield from _times(steps)


def _times(steps: Mapping[int, Record]) -> Iterator[Line]:
    medians = [
        f"{statistics.median(seconds):.2f} s for {what}"
        for what, metric in TIMES.items()
        if (seconds := [metrics[metric] for metrics in steps.values() if metric in metrics])
    ]
    if medians:
        yield Line("time", f"{' and '.join(medians)}, in the median step, by the trainer's clock")


def _syncs(figures: Sequence[Record], updates: int, is_asynchronous: bool) -> Line:
    held = defaultdict(list)
    for record in (record for record in figures if record["event"] == "sync"):
        held[record["replica"]].append(record["fingerprint"])
    longest = max(held.values(), key=len, default=[])
    message = f"{len(longest)} to {len(held)} replica(s), of {len(set(longest))} distinct sets of weights"
    # An asynchronous trainer syncs at an interval of its own, and some of its replicas only to validate.
    if any(not set(own) <= set(longest) if is_asynchronous else own != longest for own in held.values()):
        return Line("syncs", f"{message}; the replicas did not all get the same weights", False)
    if len(set(longest)) < (1 if is_asynchronous else max(1, min(2, updates))):
        return Line("syncs", f"{message}; the trainer's updates did not reach the engine", False)
    return Line("syncs", message)


def _gap(mode: Mode, steps: Mapping[int, Record]) -> Line:
    if not mode.gap_metrics:
        return Line("gap", "this algorithm has no log-probs")
    judged = [min(steps)] if mode.is_asynchronous else list(steps)
    if any(mode.gap_metrics[0] not in steps[step] for step in judged):
        return Line("gap", f"the trainer did not log {mode.gap_metrics[0]}, so nothing was compared", False)
    gaps = [abs(_number(steps[step][mode.gap_metrics[0]])) for step in judged]
    # A micro-batch of one has no deviation.
    gaps += [value for step in judged for name in mode.gap_metrics[1:] if (value := steps[step].get(name)) is not None]
    gap, normal = max(gaps, key=lambda value: math.inf if math.isnan(value) else value), NORMAL_GAPS[mode.name]
    message = f"{gap:.1e} by {' and '.join(mode.gap_metrics)}; normal for {mode.name} is under {normal:.0e}"
    if mode.is_asynchronous:
        message += ". It is the first step's, since later samples come from older weights"
    if gap < normal:
        return Line("gap", message)
    return Line(
        "gap", f"{message}. The trainer cannot reproduce these rollouts: see docs/reference/half-precision.md", False
    )


def _rollouts(mode: Mode, figures: Sequence[Record]) -> Iterator[Line]:
    phases = [record for record in figures if record["event"] in ("rollout", "validation")]
    total: Counter[str] = Counter()
    for phase in phases:
        total.update({name: value for name, value in phase.items() if isinstance(value, int)})
    shares = Counter[int]()
    for phase in (phase for phase in phases if phase["event"] == "rollout"):
        shares[phase["replica"]] += phase.get("completed", 0)
    each = ", ".join(str(count) for _, count in sorted(shares.items()))
    yield Line("samples", f"{each} for training, by replica; {total['failed']} failed", not total["failed"])
    if mode.name == "exact mode":
        yield Line("filler", f"{total['filler_rows']} rows, beside {total['forward_rows']} of samples")
    if any("late_compiles" in phase for phase in phases):
        late, eager = total["late_compiles"], total["eager_blocks"]
        yield Line("compiling", f"{late} graph(s) after the launch, and {eager} eager call(s) of a block")


def _number(value: float | None) -> float:
    """JSON has null for NaN."""
    return math.nan if value is None else value
