"""Under `bypass_mode`, checking that the trainer's log-probs are the rollout's, and recomputing them if they are not.

A check is one ordinary step without `bypass_mode`. The trainer reads that key at each step, makes its own pass, trains
on the result, and logs the gap. So no update rests on log-probs that were never checked, and if anything here fails to
run, the key stays off.
"""

import logging
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from omni_rollout.base.errors import InputError
from omni_rollout.verl.gaps import ACCEPT_IT, FIRST_CLIPFRAC, is_far_inside
from omni_rollout.verl.whole_config import BYPASS_MODE, OPTIONS, is_asynchronous, setting

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)

SHARE_OF_THE_RUN = 0.01
"""The time that checks may take."""
STEP_SECONDS, CHECK_SECONDS = "timing_s/step", "timing_s/old_log_prob"


class BypassGuard:
    def __init__(self, whole: DictConfig, gap_metric: str, clip: float) -> None:
        """`whole` is the very config that the trainer's loop reads."""
        self._whole, self._gap_metric, self._clip = whole, gap_metric, clip
        self._accepts_gap = bool(setting(whole, f"{OPTIONS}.accept_gap"))
        # After its first step, an asynchronous trainer's samples come from older weights.
        self._checks_once = is_asynchronous(whole)
        self._seconds_to_next_check = 0.0
        self._may_check_early = True
        self.has_given_up = False
        self._bypass(False)

    @property
    def is_bypassing(self) -> bool:
        return bool(setting(self._whole, BYPASS_MODE))

    def end_step(self, metrics: Mapping[str, Any]) -> None:
        """Decide, from what a step logged, whether the next one bypasses."""
        if self.has_given_up:
            return
        if not self.is_bypassing:
            self._judge(metrics)
            return
        self._seconds_to_next_check -= metrics[STEP_SECONDS]
        if self._checks_once:
            return
        # The weights are still the rollout's in a step's first update, so it shows a gap at no cost.
        is_early = bool(metrics.get(FIRST_CLIPFRAC)) and self._may_check_early and not self._accepts_gap
        if is_early:
            logger.warning(
                "The first update clipped %.1f%% of its ratios; checking the gap", 100 * metrics[FIRST_CLIPFRAC]
            )
        if is_early or self._seconds_to_next_check <= 0:
            # One check may be taken on credit. If the trainer's own passes disagree, every step clips.
            self._may_check_early = not is_early
            self._bypass(False)

    def _judge(self, metrics: Mapping[str, Any]) -> None:
        if (gap := metrics.get(self._gap_metric)) is None:
            self._go_without_a_gap(has_recomputed=CHECK_SECONDS in metrics)
            return
        found = f"The trainer's log-probs are {gap:.1e} from the rollout's"
        if is_far_inside(gap, self._clip):
            logger.info("%s, far inside the clip range of %g, so bypass_mode is on", found, self._clip)
        elif self._accepts_gap:
            logger.warning("%s, against a clip range of %g. accept_gap keeps bypass_mode on", found, self._clip)
        else:
            logger.warning(
                "%s, which is not far inside the clip range of %g. From now on the trainer recomputes them, as it "
                "does without bypass_mode. omni-rollout selftest shows whether exact mode holds on this device",
                found,
                self._clip,
            )
            self.has_given_up = True
            return
        self._seconds_to_next_check += metrics.get(CHECK_SECONDS, metrics[STEP_SECONDS]) / SHARE_OF_THE_RUN
        self._bypass(True)

    def _go_without_a_gap(self, has_recomputed: bool) -> None:
        unknown = f"this trainer did not log {self._gap_metric}, so the gap under bypass_mode is not known"
        if not has_recomputed and not self._accepts_gap:
            message = f"{unknown}, and it did not recompute the log-probs when asked; set this to false, or {ACCEPT_IT}"
            raise InputError(message, BYPASS_MODE)
        outcome = "accept_gap keeps bypass_mode on" if self._accepts_gap else "It goes on recomputing the log-probs"
        logger.warning("Note that %s. %s", unknown, outcome)
        self.has_given_up = True
        self._bypass(self._accepts_gap)

    def _bypass(self, is_on: bool) -> None:
        OmegaConf.update(self._whole, BYPASS_MODE, is_on)
