"""How a rehearsal scales a config down, and how it judges what it saw."""

import math

import pyarrow.parquet
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from omni_rollout.verl import batches
from omni_rollout.verl.batches import Batches
from omni_rollout.verl.rehearsal_data import write_questions
from omni_rollout.verl.scaled_down import fewer_frames
from omni_rollout.verl.verdict import Mode, judge

ROLLOUT = "actor_rollout_ref.rollout"
SCRIPT = {
    **{batches.GROUP: 16, batches.PROMPTS: 32, batches.MINI_BATCH: 16, batches.TRAINING: 16, batches.OLD_LOG_PROBS: 32},
    **{"trainer.nnodes": 1, "trainer.n_gpus_per_node": 4, "actor_rollout_ref.actor.strategy": "fsdp"},
    **{f"{ROLLOUT}.pipeline.height": 512, f"{ROLLOUT}.dtype": "bfloat16"},
}
EXACT = {f"{ROLLOUT}.engine_kwargs.omni_rollout.exact_batch": 16}
BYPASS = {"algorithm.rollout_correction.bypass_mode": True, batches.MINI_BATCH: 32}
CLIP = "actor_rollout_ref.actor.diffusion_loss.clip_ratio"
TOKENS = {f"{ROLLOUT}.pipeline": "null", "actor_rollout_ref.model.hf_config_path": "null"}
ASYNCHRONOUS = {"trainer.use_v1": True, "trainer.v1.trainer_mode": "separate_async"}
FLOAT32 = {f"{ROLLOUT}.dtype": "float32", "actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype": "fp32"}
GAP = "rollout_corr/logprob_abs_diff_max"


def whole(changes):
    return OmegaConf.from_dotlist([f"{key}={value}" for key, value in (SCRIPT | changes).items()])


@given(st.integers(2, 24), st.lists(st.integers(1, 32), min_size=2, max_size=2), st.integers(1, 4), st.integers(1, 2))
def test_scaling_down_keeps_the_group_and_the_micro_batches_and_still_divides(group, micro, replicas, gpus):
    kept = {batches.GROUP: group, batches.TRAINING: micro[0], batches.OLD_LOG_PROBS: micro[1]}
    scaled = Batches.read(whole(kept)).scaled(replicas, replicas * gpus)
    assert kept.items() <= scaled.items()
    assert scaled[batches.PROMPTS] % replicas == 0
    assert all(scaled[batches.PROMPTS] * group % (replicas * gpus * size) == 0 for size in micro)


@pytest.mark.parametrize(
    ("changes", "recomputes", "named"),
    [
        ({}, True, []),
        ({"trainer.nnodes": 4}, False, []),
        ({"trainer.nnodes": 8}, False, [batches.MINI_BATCH]),
        ({batches.OLD_LOG_PROBS: 48}, True, [batches.PROMPTS]),
        ({batches.OLD_LOG_PROBS: 48}, False, []),
        ({"trainer.nnodes": 8, "actor_rollout_ref.actor.use_dynamic_bsz": True}, True, []),
    ],
)
def test_batches_that_do_not_divide_at_the_real_size_are_faults(changes, recomputes, named):
    assert [fault.split()[0] for fault in Batches.read(whole(changes)).faults(recomputes)] == named


def test_dpos_pairs_fill_its_micro_batches():
    paired = {"algorithm.paired_preference": True, batches.GROUP: 16, **dict.fromkeys(batches.MICRO_BATCHES, 8)}
    assert Batches.read(whole(paired)).scaled(1, 1)[batches.PROMPTS] == 4


def failures(changes, steps, fingerprints=("abcd", "abcd"), failed=0, level="FAIL"):
    logged = [{"step": step, "data": {"actor/grad_norm": 0.1, **own}} for step, own in enumerate(steps, 1)]
    figures = [
        {"event": "sync", "replica": replica, "version": version, "fingerprint": digest}
        for replica, own in enumerate(fingerprints)
        for version, digest in (enumerate(own) if isinstance(own, str) else own)
    ]
    figures.append({"event": "rollout", "replica": 0, "completed": 8, "failed": failed})
    return [line.topic for line in judge(Mode.read(whole(changes)), logged, figures) if line.level == level]


@pytest.mark.parametrize(
    ("changes", "metric", "good", "bad"),
    [
        ({}, GAP, 2e-4, 2e-3),
        (FLOAT32, GAP, 2e-7, 2e-4),
        (EXACT, GAP, 2e-7, 2e-6),
        (EXACT, GAP, 0.0, None),
        (EXACT | BYPASS, "actor/ppo_kl", -2e-7, -2e-6),
        (TOKENS, "training/rollout_probs_diff_max", 5e-3, 0.1),
    ],
)
def test_a_gap_is_held_to_what_is_normal_for_its_mode(changes, metric, good, bad):
    assert failures(changes, [{metric: good}] * 3) == []
    assert failures(changes, [{metric: good}, {metric: bad}, {metric: good}]) == ["gap"]
    assert failures(changes, [{}] * 3) == ["gap"]


def test_under_bypass_mode_errors_that_cancel_in_the_mean_show_in_the_deviation():
    assert failures(EXACT | BYPASS, [{"actor/ppo_kl": 0.0, "actor/ratio_std": 1e-4}]) == ["gap"]
    assert failures(EXACT | BYPASS, [{"actor/ppo_kl": 0.0, "actor/ratio_std": None}]) == []


def test_under_bypass_mode_a_normal_gap_must_also_be_far_inside_the_clip_range():
    shuffled = BYPASS | {"actor_rollout_ref.actor.shuffle": True}
    assert failures(shuffled | {CLIP: 1e-2}, [{GAP: 2e-4}]) == failures({CLIP: 1e-5}, [{GAP: 2e-4}]) == []
    assert failures(shuffled | {CLIP: 1e-5}, [{GAP: 2e-4}]) == ["gap"]
    accepted = shuffled | {CLIP: 1e-5, f"{ROLLOUT}.engine_kwargs.omni_rollout.accept_gap": True}
    assert (failures(accepted, [{GAP: 2e-4}]), failures(accepted, [{GAP: 2e-4}], level="warn")) == ([], ["gap"])


def test_the_launch_turns_exact_mode_on_and_the_verdict_knows():
    assert Mode.read(whole(BYPASS)).name == "exact mode"
    assert Mode.read(whole(BYPASS | {f"{ROLLOUT}.name": "vllm_omni"})).name == "half precision"


def test_a_ratio_that_is_clipped_before_any_update_is_a_fault():
    clipped = [{GAP: 1e-7, "actor/pg_clipfrac": 0.0}, {GAP: 1e-7, "actor/pg_clipfrac": 0.02}]
    one_update = {batches.MINI_BATCH: 32}
    assert failures(BYPASS, clipped) == failures(EXACT | one_update, clipped) == ["clipped"]
    assert (failures(one_update, clipped), failures(one_update, clipped, level="warn")) == ([], ["clipped"])
    # With two updates in a step, the trainer's own figure includes the second.
    assert failures(EXACT, clipped) == []
    assert failures(EXACT, [{GAP: 1e-7, "omni_rollout/first_update_clipfrac": 0.02}]) == ["clipped"]


def test_a_run_that_gave_bypass_mode_up_fails():
    assert failures(BYPASS, [{GAP: 1e-7, "omni_rollout/bypassed": 0, "omni_rollout/bypass_given_up": 1}]) == ["bypass"]


def test_an_asynchronous_trainer_is_judged_by_its_first_step():
    assert failures(EXACT | ASYNCHRONOUS, [{GAP: 1e-7}, {GAP: 1e-2}], ("abc", "a")) == []
    assert failures(EXACT | ASYNCHRONOUS, [{GAP: 1e-2}, {GAP: 1e-7}]) == ["gap"]


def test_what_else_fails_a_rehearsal():
    fine = [{GAP: 1e-7}] * 3
    assert failures({}, []) == failures({}, [{GAP: 1e-7, "actor/grad_norm": None}]) == ["steps"]
    assert failures({}, fine, ("aaaa", "aaaa")) == failures({}, fine, ("abcd", "abcx")) == ["syncs"]
    assert failures({}, fine, ()) == ["syncs"]
    assert failures({}, fine, failed=1) == ["samples"]
    assert failures({"actor_rollout_ref.model.algorithm": "diffusion_nft"}, [{}] * 3) == []


def test_only_a_long_video_is_cut_for_training_and_for_validation_apart():
    training, validation = f"{ROLLOUT}.pipeline.num_frames", f"{ROLLOUT}.val_kwargs.pipeline.num_frames"
    assert fewer_frames(whole({})) == {}
    assert fewer_frames(whole({training: 5, validation: 81})) == {validation: 9}


def test_a_restarted_replica_loads_a_version_twice_and_must_get_the_same_weights():
    steps = [{GAP: 2e-4}] * 2
    assert failures({}, steps, ("abc", [(0, "a"), (1, "b"), (1, "b"), (2, "c")])) == []
    assert failures({}, steps, ("abc", [(0, "a"), (1, "b"), (1, "a"), (2, "c")])) == ["syncs"]


def test_a_question_with_media_has_a_clip_that_reads_back(tmp_path):
    rows = pyarrow.parquet.read_table(write_questions(tmp_path / "questions.parquet", 1, with_media=True)).to_pylist()
    samples, rate = soundfile.read(rows[0]["audios"][0])
    assert (rate, samples[3]) == (16_000, pytest.approx(math.sin(3 / 2) / 2, abs=1e-4))
