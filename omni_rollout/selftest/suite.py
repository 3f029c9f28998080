"""The checks in their order, each with its cure. One that fails, or takes the engine with it, hides no other."""

import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from omni_rollout.base.errors import RolloutError, UnavailableError
from omni_rollout.selftest import checks
from omni_rollout.selftest.checks import Judgement
from omni_rollout.selftest.trial import Trial

SYNC_CURE = (
    "Do not train on this set-up. CUDA IPC needs the trainer and the engine in one container, and "
    "PYTORCH_CUDA_ALLOC_CONF without expandable_segments; shared memory needs room in /dev/shm"
)
CHECKS: dict[str, tuple[Callable[[Trial], Judgement], str]] = {
    "rollout": (checks.rollout, "Try enforce_eager=true, then rollout_attn_backend=TORCH_SDPA; report which helps"),
    "LoRA sync": (checks.lora_sync, SYNC_CURE),
    "full sync": (checks.full_sync, SYNC_CURE),
    "sleep": (checks.sleep, "Set enable_sleep_mode=true, and test on a GPU that nothing else is using"),
    "exactness": (
        checks.exactness,
        "Set engine_kwargs.omni_rollout.exact_batch=auto, and no ulysses_degree; if that fails, leave bypass_mode off",
    ),
    "speed": (checks.speed, "Leave enforce_eager off, and try another rollout_attn_backend or max_batch_tokens"),
    "compile": (
        checks.compiling,
        "Run with TORCH_LOGS=recompiles and --verbose to see why. Rollouts stay right; enforce_eager=true avoids it",
    ),
    "fast steps": (checks.fast_steps, "Leave fast_steps off, and report it"),
}
LAUNCH_CURE = "Run omni-rollout doctor with the same config, and this command with --verbose"


@dataclass(frozen=True)
class Result:
    check: str
    status: Literal["pass", "FAIL", "skip"]
    message: str
    cure: str | None
    seconds: float
    figures: dict[str, float] = field(default_factory=dict)
    traceback: str | None = None


def run_suite(trial: Trial) -> Iterator[Result]:
    try:
        yield (launch := attempt("launch", lambda: _launch(trial), LAUNCH_CURE))
        # If it was compiling that failed, the rest can still be judged.
        changes = {} if launch.status == "pass" else {"enforce_eager": True}
        cannot_launch = launch.status == "FAIL" and trial.config.rollout.enforce_eager

        def on_a_live_engine(check: Callable[[Trial], Judgement]) -> Judgement:
            nonlocal cannot_launch
            if not trial.is_alive():
                if cannot_launch:
                    raise UnavailableError("it was not tried, since the engine does not launch")
                cannot_launch = True
                trial.launch(**changes)
                cannot_launch = False
            return check(trial)

        for name, (check, cure) in CHECKS.items():
            yield attempt(name, lambda check=check: on_a_live_engine(check), cure)  # type: ignore[misc]
    finally:
        trial.stop()


def attempt(name: str, check: Callable[[], Judgement], cure: str) -> Result:
    started = time.monotonic()
    try:
        outcome = check()
    except Exception as error:
        # Ray wraps an actor's error in one that prints the remote traceback.
        cause = getattr(error, "cause", None) or error
        message = str(cause) if isinstance(cause, RolloutError) else repr(cause)
        return Result(name, "FAIL", message, cure, time.monotonic() - started, traceback=traceback.format_exc())
    seconds = time.monotonic() - started
    if outcome.passed is False:
        return Result(name, "FAIL", outcome.message, cure, seconds, outcome.figures)
    return Result(name, "pass" if outcome.passed else "skip", outcome.message, None, seconds, outcome.figures)


def _launch(trial: Trial) -> Judgement:
    started = time.monotonic()
    trial.launch()
    seconds = time.monotonic() - started
    return Judgement(True, f"{seconds:.0f} s in {trial.config.rollout.dtype}, with any compiling", {"seconds": seconds})
