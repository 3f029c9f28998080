"""The replay check over a rollout folder."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.outputs import Replay
from omni_rollout.base.errors import InputError
from omni_rollout.files.group import Group
from omni_rollout.files.run_identity import lora_components, with_sampled_algorithm
from omni_rollout.weights.lora_file import LoraFile


@dataclass
class Verdict:
    samples: int = 0
    gaps: dict[float, float] = field(default_factory=dict)
    """The largest gap at each timestep, or at each token's position."""
    tolerances: dict[float, float] = field(default_factory=dict)
    causes: Counter[str] = field(default_factory=Counter)
    velocity_errors: dict[float, float] = field(default_factory=dict)
    with_same_weights: int = 0
    with_fingerprints: int = 0

    def add(self, replay: Replay) -> None:
        self.samples += 1
        self.tolerances.update(zip(replay.timesteps, replay.tolerances, strict=True))
        for timestep, gap in zip(replay.timesteps, replay.gaps, strict=True):
            self.gaps[timestep] = max(gap, self.gaps.get(timestep, 0.0))
        for timestep, error in zip(replay.timesteps, replay.velocity_errors, strict=False):
            self.velocity_errors[timestep] = max(error, self.velocity_errors.get(timestep, 0.0))
        self.with_same_weights += bool(replay.same_weights)
        self.with_fingerprints += replay.same_weights is not None
        if replay.cause:
            self.causes[replay.cause] += 1

    @property
    def summary(self) -> str:
        worst = max(self.gaps, key=self.gaps.__getitem__)
        gap, tolerance = self.gaps[worst], self.tolerances[worst]
        lines = [f"Replayed {self.samples} samples: the largest gap is {gap:.1e}, and the tolerance {tolerance:.2g}"]
        if self.velocity_errors:
            error, same = max(self.velocity_errors.values()), self.with_same_weights
            weights = f"{same} fingerprints of the weights match"
            if not self.with_fingerprints:
                weights = "there are no fingerprints of the weights to compare"
            lines.append(f"The largest error of a velocity is {error:.1e}, and {weights}")
        return "\n".join(lines)


def can_replay(group: Group) -> bool:
    return all(sample.log_probs is not None and sample.settings.get("trajectory", True) for sample in group.samples)


def load_check(
    run: Mapping[str, Any], model: str | None = None, lora: str | LoraFile | None = None
) -> Callable[..., Replay]:
    """The check for a folder's run, on `model` and `lora` where those are given."""
    if not {"config", "model_config"} <= run.keys():
        raise InputError("was not written by `omni-rollout sample`: its run has no config and model_config", "folder")
    config = ServerConfig.read(run["config"], with_sampled_algorithm(run)["model_config"])
    path, dtype = model or config.model.path, config.rollout.dtype
    if lora is None and "lora" in run:
        lora = _own_adapter(run)
    if config.output_mode == "ar":
        from omni_rollout.tokens.replay import TokenReplayCheck

        return TokenReplayCheck(path, dtype=dtype, trust_remote_code=config.model.trust_remote_code, lora=lora)
    from omni_rollout.diffusion.trainer.replay import ReplayCheck

    return ReplayCheck(path, dtype=dtype, architecture=config.model.architecture, lora=lora)


def _own_adapter(run: Mapping[str, Any]) -> LoraFile:
    stored = run["lora"]
    gone = f"the adapter that made this run is no longer at {stored['path']}"
    try:
        lora = LoraFile.open(stored["path"])
    except InputError as error:
        raise InputError(f"{gone} ({error}); say where it is", "--lora") from None
    if lora.sha256 != stored["sha256"]:
        raise InputError(f"{gone}; say where it is", "--lora")
    return replace(lora, parts=dict(zip(lora_components(run), lora.parts.values(), strict=True)))


def replay_group(
    check: Callable[..., Replay], group: Group, verdict: Verdict, tolerance: float | None = None
) -> tuple[list[list[float]], list[dict[str, Any]]]:
    """A group's `gaps` and its `checks`."""
    replays = [check(sample, tolerance=tolerance, **group.request) for sample in group.samples]
    for replay in replays:
        verdict.add(replay)
    checks = [
        {"cause": x.cause, "same_weights": x.same_weights, "velocity_error": max(x.velocity_errors, default=None)}
        for x in replays
    ]
    return [replay.gaps for replay in replays], checks
