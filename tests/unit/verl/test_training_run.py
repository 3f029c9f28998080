"""A trainer's loop under `bypass_mode`, with verl's own logger, and a gap that the test chooses."""

import json
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from verl.utils import device
from verl.utils.tracking import Tracking

from omni_rollout.base.errors import InputError
from omni_rollout.verl import training_run
from omni_rollout.verl.bypass_guard import BypassGuard
from omni_rollout.verl.replica_metrics import ReplicaTotals
from omni_rollout.verl.training_run import TrainingRun
from tests.unit.verl.configs import BYPASS, OPTIONS, script

GAP, CLIP = "rollout_corr/logprob_abs_diff_max", 1e-5


class Trainer:
    """It reads the key, updates and logs as verl-omni's trainers do. A step has two mini-batches."""

    def __init__(self, config):
        self.config, self.logger = (
            config,
            Tracking("project", "run", ["file"], config={"algorithm": {"rollout_correction": {}}}),
        )

    def step(self, number, gap):
        metrics, self.gap = {"timing_s/step": 80.0}, gap
        batch = SimpleNamespace(batch=dict.fromkeys(("rollout_log_probs", "old_log_probs"), torch.zeros(4, 2)))
        if not self.config.algorithm.rollout_correction.bypass_mode:
            batch.batch["old_log_probs"] = torch.full((4, 2), gap)
            metrics = {"timing_s/step": 100.0, "timing_s/old_log_prob": 20.0, GAP: gap}
        self._update_actor(batch)
        self.logger.log(data=metrics, step=number)

    def _update_actor(self, batch):
        clipped = ((batch.batch["old_log_probs"] - self.gap).abs() > CLIP).float().mean().item()
        return SimpleNamespace(meta_info={"metrics": {"actor/pg_clipfrac": [clipped, 0.5]}})


@pytest.fixture
def train(monkeypatch, tmp_path):
    """Gives one of our metrics for each step, which has that gap."""
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(tmp_path / "metrics"))
    monkeypatch.setattr(TrainingRun, "current", None)
    monkeypatch.setattr(training_run, "DIFFUSION_TRAINERS", {"a_trainer": "Trainer"})
    monkeypatch.setitem(sys.modules, "a_trainer", module := SimpleNamespace(Trainer=type("Own", (Trainer,), {})))
    training_run._watch_first_updates.cache_clear()

    def run(changes, gaps):
        device.auto_set_device(whole := script(changes))
        TrainingRun.joined_by({}, whole.actor_rollout_ref.model)
        trainer = module.Trainer(whole)
        for number, gap in enumerate(gaps, 1):
            trainer.step(number, gap)
        trainer.logger.logger["file"].fp.flush()
        steps = [json.loads(line)["data"] for line in (tmp_path / "metrics").read_text().splitlines()]
        return lambda name: [step.get(f"omni_rollout/{name}") for step in steps]

    return run


def test_an_exact_run_is_checked_before_its_first_update_and_now_and_then(train):
    logged = train(BYPASS, [2e-7] * 60)
    assert [step for step, bypassed in enumerate(logged("bypassed"), 1) if not bypassed] == [1, 27, 53]
    assert logged("gap")[:2] == [pytest.approx(2e-7), None]
    assert set(logged("first_update_clipfrac")) == set(logged("bypass_given_up")) == {0}


@pytest.mark.parametrize("gap", [3e-6, 1e-4, math.nan])
def test_an_inexact_run_never_bypasses(train, caplog, gap):
    logged = train(BYPASS, [gap] * 40)
    assert (set(logged("bypassed")), set(logged("bypass_given_up"))) == ({0}, {1})
    assert caplog.text.count("From now on the trainer recomputes them") == 1


def test_a_gap_that_comes_with_the_adapters_first_change_costs_one_step(train):
    logged = train(BYPASS, [0.0, *[1e-4] * 4])
    assert logged("bypassed") == logged("first_update_clipfrac") == [0, 1, 0, 0, 0]


def test_an_accepted_gap_is_still_measured(train, caplog):
    logged = train(BYPASS | {f"{OPTIONS}.accept_gap": True}, [1e-4] * 4)
    assert (logged("bypassed"), logged("gap")[0]) == ([0, 1, 1, 1], pytest.approx(1e-4))
    assert "accept_gap keeps bypass_mode on" in caplog.text


def test_an_asynchronous_trainers_stale_samples_are_no_gap(train):
    asynchronous = {"trainer.use_v1": True, "trainer.v1.trainer_mode": "separate_async"}
    assert train(BYPASS | asynchronous, [0.0, *[1e-2] * 40])("bypassed") == [0, *[1] * 40]


def test_without_bypass_mode_the_gap_is_only_logged(train):
    logged = train({}, [1e-4] * 2)
    assert (logged("bypassed"), logged("gap")) == ([None] * 2, [pytest.approx(1e-4)] * 2)


def test_a_trainer_that_cannot_be_checked_recomputes_or_is_stopped():
    (guard := BypassGuard(script(BYPASS), GAP, CLIP)).end_step({"timing_s/step": 9, "timing_s/old_log_prob": 1})
    assert (guard.has_given_up, guard.is_bypassing) == (True, False)
    with pytest.raises(InputError, match=r"bypass_mode: .* did not recompute .* set this to false, or accept"):
        BypassGuard(script(BYPASS), GAP, CLIP).end_step({"timing_s/step": 9})


@given(st.floats(0.05, 0.5), st.lists(st.booleans(), min_size=1, max_size=20))
def test_checks_take_under_two_percent_however_often_a_first_update_clips(share, clips):
    guard, checking, total = BypassGuard(script(BYPASS), GAP, CLIP), 0.0, 0.0
    for step in range(1000):
        check = 0 if guard.is_bypassing else share
        checking, total = checking + check, total + 1 + check
        metrics = {"timing_s/step": 1 + check, "omni_rollout/first_update_clipfrac": clips[step % len(clips)]}
        guard.end_step(metrics | ({GAP: 0.0, "timing_s/old_log_prob": check} if check else {}))
    assert 0.005 < checking / total < 0.02


def test_a_steps_figures_are_those_since_the_last_step():
    totals = ReplicaTotals("fp8")
    totals.since_last_step({0: {"rollout_samples": 8, "sync_s": 5.0, "late_compiles": 1}, 1: {"fast_rows": 10}})
    now = {
        0: {"rollout_samples": 14, "sync_s": 5.5, "late_compiles": 1, "fast_rows": 7},
        1: {"rollout_samples": 2, "sync_s": 2.0, "fast_rows": 13, "filler_rows": 4, "sleep_s": 0.25},
    }
    metrics = {name.removeprefix("omni_rollout/"): x for name, x in totals.since_last_step(now).items() if x}
    assert metrics == {"busiest_replica_share": 0.75, "sync_s": 2.0, "sleep_s": 0.25, "fp8_rows": 10, "filler_rows": 4}
