"""What `selftest` checks. Each gives its figures, and none counts on what another has left behind."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from diffusers.models.attention_dispatch import attention_backend
from peft import LoraConfig, get_peft_model_state_dict
from torch import nn

from omni_rollout.api.outputs import Replay
from omni_rollout.bench import adapter
from omni_rollout.bench.baselines import DiffusersLoop
from omni_rollout.bench.work import PROMPTS, Work
from omni_rollout.diffusion.model.fast_steps import arithmetics_for
from omni_rollout.diffusion.trainer.attention import usable_backend
from omni_rollout.diffusion.trainer.log_probs import compute_log_probs
from omni_rollout.diffusion.trainer.replay import ReplayCheck
from omni_rollout.selftest.sender import send_as_verl
from omni_rollout.selftest.stopwatch import Stopwatch
from omni_rollout.selftest.trial import Sample, Trial
from omni_rollout.verl.gaps import NORMAL_GAPS
from omni_rollout.weights.made_up import lora_config_of

STALE_OVER_FRESH = 3
"""A sample of the old weights must replay this much worse. Half precision's tolerance alone could hide them."""
ADAPTER_SHARE = 2.0
"""Of the base. Two random blocks do so little that a likelier adapter would be lost in rounding."""
LEAST_FREED, LEAST_SPEED, LEAST_TINY_SPEED = 0.9, 0.8, 0.5
"""Tiny blocks, which stand in where there is no GPU, spend their time on calls and not on arithmetic."""
TIMED_ROUNDS = 3
MOST_DRIFT = 0.2
"""Of the last latent under `fast_steps`, over its own norm. FP8 is off by 0.04 in one layer."""


@dataclass(frozen=True)
class Judgement:
    passed: bool | None
    """None if the config has switched it off."""
    message: str
    figures: dict[str, float] = field(default_factory=dict)


def rollout(trial: Trial) -> Judgement:
    check = trial.fresh_weights()
    groups = trial.with_log_probs(dict.fromkeys(PROMPTS, trial.group))
    replays = _replays(check, [groups[0], groups[-1], *trial.with_log_probs({"A fox": 1})])
    for settings in trial.config.trainer_requests.values() or [{}]:
        trial.roll_out(dict.fromkeys(PROMPTS, 1), **settings)
    gap, cause = max(replay.gap for replay in replays), _first_cause(replays)
    return Judgement(cause is None, cause or f"log-probs replay in diffusers within {gap:.1e}", {"gap": gap})


def lora_sync(trial: Trial) -> Judgement:
    def change(check: ReplayCheck) -> tuple[dict[str, Any], Any]:
        weights: dict[str, Any] = {}
        for part, module in check.transformers.items():
            adapter.add_adapter(module, _lora(trial), ADAPTER_SHARE)
            weights |= {f"{part}.{name}": x for name, x in get_peft_model_state_dict(module).items()}
        return weights, asdict(module.peft_config["default"])

    return _sync(trial, change)


def full_sync(trial: Trial) -> Judgement:
    def change(check: ReplayCheck) -> tuple[dict[str, Any], Any]:
        weights: dict[str, Any] = {}
        for part, module in check.transformers.items():
            adapter.nudge(module, 0.3, of_adapter=False)
            weights |= module.state_dict(prefix=f"{part}.")
        return weights, None

    return _sync(trial, change)


def sleep(trial: Trial) -> Judgement:
    if not trial.config.rollout.free_cache_engine:
        return Judgement(None, "free_cache_engine is off")
    check = _as_trained(trial)
    weights, awake = (sum(trial.call("collective_rpc", name)) for name in ("bytes_of_weights", "bytes_in_use"))
    trial.call("sleep")
    freed = awake - sum(trial.call("collective_rpc", "bytes_in_use"))
    # The call that measured that may have written the weights, for all that the worker knows.
    for name in ("wake_up", "sleep", "wake_up"):
        trial.call(name)
    figures = {f"{name}_s": _seconds_of(trial, name) for name in ("sleep", "wake_up")}
    cause = _first_cause(_replays(check, trial.with_log_probs({PROMPTS[0]: 1})))
    message = f"freed {freed / 2**20:.1f} MiB, with {weights / 2**20:.1f} MiB of weights; "
    message += f"a later sleep took {figures['sleep_s']:.2f} s, and waking {figures['wake_up_s']:.2f} s; "
    message += f"then {cause or 'a sample replays'}"
    figures |= {"freed_bytes": freed, "weight_bytes": weights}
    return Judgement(freed >= LEAST_FREED * weights and cause is None, message, figures)


def _seconds_of(trial: Trial, method: str) -> float:
    start = time.perf_counter()
    trial.call(method)
    return time.perf_counter() - start


def exactness(trial: Trial) -> Judgement:
    """As the trainer's update computes them: one micro-batch, in training mode, with gradients."""
    check, exact = _as_trained(trial, as_configured=True), trial.config.options.exact_batch
    rows = trial.trainer.get("micro_batch") or exact or trial.group
    samples = trial.with_log_probs({PROMPTS[0]: rows})
    outputs, gaps = [output for output, _ in samples], []
    modules = nn.ModuleList(check.transformers.values()).train()
    attention = usable_backend(trial.config.model.attn_backend)
    for step in range(len(outputs[0].extra_fields["all_timesteps"])):
        with attention_backend(attention):
            log_probs = compute_log_probs(trial.folder, check.transformers, outputs, step)
            log_probs.sum().backward()
        gaps.append(log_probs.detach().cpu() - torch.stack([output.log_probs[step] for output in outputs]))  # type: ignore[index]
    gap = torch.cat(gaps).abs().max().item()
    gradients = [weight.grad for weight in modules.parameters() if weight.grad is not None]
    if not gradients or not all(gradient.isfinite().all() for gradient in gradients):
        return Judgement(False, "the gradients are missing, or not finite", {"gap": gap})
    if exact or trial.trainer.get("bypass_mode") or trial.dtype == torch.float32:
        bound = NORMAL_GAPS["exact mode" if exact else "float32"]
    else:
        bound = _replays(check, samples[:1])[0].tolerance
    mode = f"exact_batch={exact}" if exact else "exact mode off"
    if exact and (degree := trial.config.parallelism.ulysses_degree) > 1:
        mode += f", ulysses_degree={degree} against a trainer on one rank"
    message = (
        f"a gap of {gap:.1e} with gradients on and {attention.value} attention, against {bound:.0e} "
        f"(micro-batches of {rows}, {mode})"
    )
    return Judgement(gap < bound, message, {"gap": gap, "bound": bound})


def speed(trial: Trial) -> Judgement:
    """Judged by the transformer alone, which is nearly all of the time at a model's real depth."""
    _as_trained(trial, as_configured=True)
    settings = trial.family.read_settings(trial.config.sampling_defaults, trial.images)
    compiles, (threads,) = _compiles(trial), trial.call("collective_rpc", "engine_settings")[0].values()
    dtype = trial.config.rollout.dtype
    work = Work(str(trial.folder), dtype, compiles, settings, [PROMPTS[0]], trial.images, trial.group, threads)
    (theirs := DiffusersLoop()).start(work, _lora(trial) if trial.model.get("lora_rank") else None)
    watches = []
    for module in theirs.transformers:
        module.forward = Stopwatch(module.forward, theirs.device)
        watches.append(module.forward)

    def race() -> tuple[float, float, float, float]:
        trial.call("reset_prefix_cache")
        trial.call("collective_rpc", "time_passes")
        started = time.perf_counter()
        trial.roll_out({PROMPTS[0]: trial.group})
        ours = time.perf_counter() - started, trial.call("collective_rpc", "time_passes")[0]
        return *ours, theirs.run()[0], sum(watch.lap() for watch in watches)

    race()
    whole, passes, their_whole, their_passes = map(min, zip(*(race() for _ in range(TIMED_ROUNDS)), strict=True))
    message = (
        f"{their_passes / passes:.2f} times {'compiled' if compiles else 'eager'} diffusers in the transformer "
        f"({passes:.2f} s for {trial.group} samples), and {their_whole / whole:.2f} times with all around two blocks"
    )
    figures = {"passes_s": passes, "whole_s": whole, "diffusers_passes_s": their_passes, "diffusers_s": their_whole}
    least = LEAST_SPEED if torch.accelerator.is_available() else LEAST_TINY_SPEED
    return Judgement(their_passes / passes >= least, message, figures)


def compiling(trial: Trial) -> Judgement:
    """Late, since its counters cover all that this engine has done."""
    if trial.config.rollout.enforce_eager or trial.config.engine_overrides.get("enforce_eager"):
        return Judgement(None, "enforce_eager is on")
    if not _compiles(trial):
        return Judgement(False, "no block was compiled")
    stats = trial.call("get_stats")
    figures = {name: stats[name] for name in ("compiled_graphs", "compile_cache_hits", "late_compiles", "eager_blocks")}
    message = "{} graphs, {} from the cache; {} after the launch, and {} eager calls".format(*figures.values())
    return Judgement(not figures["late_compiles"] and not figures["eager_blocks"], message, figures)


def fast_steps(trial: Trial) -> Judgement:
    """What the config's arithmetic gains on this device, or else what each would. A new one compiles, so it is last."""
    _as_trained(trial, as_configured=True)
    configured, lines, figures = trial.config.options.fast_steps, [], dict[str, float]()

    def one_round() -> tuple[float, torch.Tensor]:
        trial.call("reset_prefix_cache")
        trial.call("collective_rpc", "time_passes")
        samples = trial.roll_out({PROMPTS[0]: trial.group}, output_type="latent")
        return trial.call("collective_rpc", "time_passes")[0], torch.stack([x.diffusion_output for x, _ in samples])

    def best_round() -> tuple[float, torch.Tensor]:
        return min((one_round() for _ in range(TIMED_ROUNDS)), key=lambda pair: pair[0])

    try:
        trial.call("collective_rpc", "set_fast_steps", args=[None])
        full_seconds, full = best_round()
        for name in [configured] if configured else arithmetics_for(trial.model):
            if refusal := trial.call("collective_rpc", "set_fast_steps", args=[name])[0]:
                lines.append(refusal)
                continue
            seconds, latents = best_round()
            gain, drift = full_seconds / seconds, ((latents - full).norm() / full.norm()).item()
            figures |= {f"{name}_gain": gain, f"{name}_drift": drift}
            lines.append(f"{name}: {gain:.2f} times as fast in the transformer, and latents move by {drift:.1%}")
    finally:
        trial.call("collective_rpc", "set_fast_steps", args=[configured])
    is_close = all(value < MOST_DRIFT for key, value in figures.items() if key.endswith("drift"))
    return Judgement(is_close, "; ".join(lines), figures)


def _sync(trial: Trial, change: Callable[[ReplayCheck], tuple[dict[str, Any], Any]]) -> Judgement:
    check = trial.fresh_weights()
    before = trial.with_log_probs({PROMPTS[0]: 1})
    weights, peft_config = change(check)
    has_verl = importlib.util.find_spec("verl") is not None
    report = send_as_verl(trial.server, weights, peft_config) if has_verl else trial.push(weights, peft_config)
    stale, fresh = _replays(check, [*before, *trial.with_log_probs({PROMPTS[0]: 1})])
    was, now = max(stale.velocity_errors), max(fresh.velocity_errors)
    message = (
        f"{report['bytes'] / 2**20:.1f} MiB by {'verl' if has_verl else 'our own sender'}; "
        f"the velocity's error went from {was:.1e} to {now:.1e}{f'; {fresh.cause}' if fresh.cause else ''}"
    )
    figures = {"bytes": report["bytes"], "error_before": was, "error_after": now}
    return Judgement(fresh.ok and was > STALE_OVER_FRESH * now, message, figures)


def _as_trained(trial: Trial, as_configured: bool = False) -> ReplayCheck:
    """With an adapter on both sides, if the config trains one."""
    check = trial.fresh_weights(as_configured)
    if trial.model.get("lora_rank"):
        for part, module in check.transformers.items():
            adapter.add_adapter(module, _lora(trial), ADAPTER_SHARE)
            trial.push(module, component=part)
    return check


def _lora(trial: Trial) -> LoraConfig:
    return lora_config_of(trial.model) if trial.model.get("lora_rank") else adapter.usual_config()


def _compiles(trial: Trial) -> bool:
    return "compiled_graphs" in trial.call("get_stats")


def _replays(check: ReplayCheck, samples: Sequence[Sample]) -> list[Replay]:
    return [check(output, **request) for output, request in samples]


def _first_cause(replays: Sequence[Replay]) -> str | None:
    return next((replay.cause for replay in replays if replay.cause), None)
