"""The plugin's part in the process that drives the trainer. It sees each step through the trainer's logger."""

import functools
import logging
import sys
import time
from collections.abc import Mapping
from typing import Any, ClassVar

import ray
from verl.utils.tracking import Tracking

from omni_rollout.base.errors import EngineError
from omni_rollout.base.findings import Finding
from omni_rollout.base.upstream import patch
from omni_rollout.verl import gaps
from omni_rollout.verl.bypass_guard import STEP_SECONDS, BypassGuard
from omni_rollout.verl.group_order import train_group_by_group
from omni_rollout.verl.launch import enforce
from omni_rollout.verl.replica_metrics import ReplicaTotals
from omni_rollout.verl.routing import route_our_way, step_shape
from omni_rollout.verl.rules import judge_trainer
from omni_rollout.verl.trainer_config import TrainerConfig
from omni_rollout.verl.whole_config import setting, whole_config_around

logger = logging.getLogger(__name__)

ANSWER_SECONDS = 10
DIFFUSION_TRAINERS = {
    "verl_omni.trainer.diffusion.ray_diffusion_trainer": "PolicyGradientRayTrainer",
    "verl_omni.trainer.diffusion.v1.trainer_base": "PolicyGradientDiffusionTrainerV1",
}
UNSEEN = (
    "this replica sees only the config's `model` and `rollout`. So it has not checked bypass_mode, the micro-batches, "
    "shuffling or the trainer's dtypes, and will not measure the gap; run omni-rollout doctor on the composed config"
)


class TrainingRun:
    current: ClassVar["TrainingRun | None"] = None
    """A process drives one trainer."""

    def __init__(self, trainer: TrainerConfig) -> None:
        self.whole, self.servers = trainer.whole, dict[int, Any]()
        self._totals, self._first_update = ReplicaTotals(trainer.server.options.fast_steps), dict[str, float]()
        self._gap_metric = gaps.DIFFUSION_GAP if trainer.is_diffusion else gaps.TOKEN_GAP
        clip = gaps.clip_range(self.whole)
        self.guard = BypassGuard(self.whole, self._gap_metric, clip) if trainer.bypasses and clip else None

    @classmethod
    def joined_by(cls, rollout: dict[str, Any], model: Any) -> "TrainingRun | None":
        """The run of a replica that has these configs. It is judged here too, in case the launch's hook was not run."""
        if (whole := whole_config_around(model)) is None:
            enforce([Finding("warn", "config", UNSEEN), *judge_trainer(TrainerConfig.of_sections(rollout, model))])
            return None
        if cls.current is None or cls.current.whole is not whole:
            enforce(judge_trainer(trainer := TrainerConfig.read(whole)))
            _join_the_logger()
            _watch_first_updates()
            _watch_failed_groups()
            _keep_groups_whole(whole)
            cls.current = cls(trainer)
        return cls.current

    def note_update(self, batch: Any, metrics: Mapping[str, Any]) -> None:
        """Only a step's first update shows the gap alone, and the trainer logs a mean over all of them."""
        if self._first_update:
            return
        # It has a value for each mini-batch.
        if isinstance(clipped := metrics.get("actor/pg_clipfrac"), list):
            self._first_update[gaps.FIRST_CLIPFRAC] = float(clipped[0])
        is_recomputed = self.guard is None or not self.guard.is_bypassing
        # A batch that only points into verl's transfer queue has no tensors. Then the trainer's own metric is read.
        tensors = getattr(batch, "batch", {})
        if is_recomputed and "rollout_log_probs" in tensors and "old_log_probs" in tensors:
            differences = tensors["old_log_probs"] - tensors["rollout_log_probs"]
            self._first_update[self._gap_metric] = differences.abs().max().item()

    def end_step(self, logged: Mapping[str, Any]) -> dict[str, float]:
        """Our metrics, for a step of which the trainer has logged these."""
        seen, self._first_update = {**logged, **self._first_update}, {}
        metrics = self._totals.since_last_step(self._read_totals())
        for ours, theirs in ((gaps.GAP, self._gap_metric), (gaps.FIRST_CLIPFRAC, gaps.FIRST_CLIPFRAC)):
            if theirs in seen:
                metrics[ours] = float(seen[theirs])
        if self.guard is not None:
            metrics[gaps.BYPASSED] = int(self.guard.is_bypassing)
            self.guard.end_step(seen)
            metrics[gaps.FELL_BACK] = int(self.guard.has_given_up and not self.guard.is_bypassing)
        return metrics

    def check_replicas(self) -> None:
        """Raise the cause of one that has given up."""
        for server in self.servers.values():
            if cause := ray.get(server.why_given_up.remote()):
                raise EngineError(cause)

    def _read_totals(self) -> dict[int, Mapping[str, float]]:
        asked = {rank: server.get_totals.remote() for rank, server in self.servers.items()}
        totals, deadline = {}, time.monotonic() + ANSWER_SECONDS
        for rank, answer in asked.items():
            try:
                totals[rank] = ray.get(answer, timeout=max(0, deadline - time.monotonic()))
            except ray.exceptions.RayError as error:
                logger.warning("This step's metrics lack replica %d: %s", rank, error)
        return totals


def _keep_groups_whole(whole: Any) -> None:
    """On a verl that has moved what these patch, the run goes on without them."""
    if reason := route_our_way():
        message = "verl will spread each group over the replicas, which is slower, and a lost sample will end the run"
        logger.warning("%s: %s", message, reason)
    is_exact = (shape := step_shape(whole)) is not None and shape.unit > 1
    if is_exact and setting(whole, "trainer.use_v1") and (reason := train_group_by_group()):
        logger.warning("The trainer's micro-batches will mix prompts, which may widen the log-probs' gap: %s", reason)


@functools.cache
def _join_the_logger() -> None:
    start, log = Tracking.__init__, Tracking.log

    @functools.wraps(start)
    def start_with_the_users_config(self: Any, *args: Any, **kwargs: Any) -> None:
        # wandb keeps this copy, and the guard has turned the key off for the first step.
        run, config = TrainingRun.current, kwargs.get("config")
        if run is not None and run.guard is not None and isinstance(config, dict):
            config["algorithm"]["rollout_correction"]["bypass_mode"] = True
        start(self, *args, **kwargs)

    @functools.wraps(log)
    def log_with_ours(self: Any, data: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if TrainingRun.current is not None and STEP_SECONDS in data:
            data = {**data, **TrainingRun.current.end_step(data)}
        return log(self, data, *args, **kwargs)

    patch(Tracking, "__init__", start_with_the_users_config)
    patch(Tracking, "log", log_with_ours)


@functools.cache
def _watch_first_updates() -> None:
    """A trainer without this method loses `first_update_clipfrac`, and its gap is read from its own metric."""
    for module, name in DIFFUSION_TRAINERS.items():
        trainer = getattr(sys.modules.get(module), name, None)
        if (update := getattr(trainer, "_update_actor", None)) is not None:
            patch(trainer, "_update_actor", _noting_updates(update))


@functools.cache
def _watch_failed_groups() -> None:
    """The v1 trainers replace a group that has failed, and would go on doing so with no replica left to serve it."""
    buffer = getattr(sys.modules.get("verl.trainer.ppo.v1.replay_buffer"), "ReplayBuffer", None)
    if (poll := getattr(buffer, "_sync_metadata_from_transfer_queue", None)) is None:
        return

    @functools.wraps(poll)
    def poll_and_check(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = poll(self, *args, **kwargs)
        if TrainingRun.current is not None and any(getattr(self, "failure_keys", {}).values()):
            TrainingRun.current.check_replicas()
        return result

    patch(buffer, "_sync_metadata_from_transfer_queue", poll_and_check)


def _noting_updates(update: Any) -> Any:
    @functools.wraps(update)
    def update_actor(self: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        output = update(self, batch, *args, **kwargs)
        if TrainingRun.current is not None and hasattr(output, "meta_info"):
            TrainingRun.current.note_update(batch, output.meta_info.get("metrics", {}))
        return output

    return update_actor
