"""verl-omni's whole trainer, from a cold start. It runs in an environment of its own, given as --trainer-python."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.e2e.verl.support import (
    ACTOR,
    BFLOAT16,
    FLOAT32,
    FSDP2,
    MODEL,
    ROLLOUT,
    STEPS,
    assert_trained,
    logged,
    rehearsed,
)

pytestmark = pytest.mark.timeout(1800)

QWEN = ["+configs=qwen_image_flow_grpo"]
SUMMON = [f"{ROLLOUT}.layered_summon=true"]
MIX = [
    f"{MODEL}.algorithm=mix_grpo",
    *("algorithm.adv_estimator=flow_grpo", f"{ACTOR}.diffusion_loss.loss_mode=flow_grpo"),
]
NFT = [
    *(f"{MODEL}.algorithm=diffusion_nft", f"{MODEL}.model_type=diffusion_nft_model"),
    *(f"{MODEL}.policy_state_adapters=[default,old]", f"{ROLLOUT}.rollout_adapter=old"),
    *(f"{ROLLOUT}.calculate_log_probs=false", f"{ROLLOUT}.pipeline.true_cfg_scale=1.0"),
    "algorithm.trainer_type=direct_preference",
]
DUMMY = [f"{ROLLOUT}.load_format=dummy"]
EXACT = ["+configs=qwen_image_flow_grpo_exact"]
IN_TWOS = [f"{ACTOR}.ppo_micro_batch_size_per_gpu=2", f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=2"]
EXACT_IN_TWOS = [*BFLOAT16, *IN_TWOS, f"+{ROLLOUT}.engine_kwargs.omni_rollout.exact_batch=auto"]
ULYSSES = [f"{ROLLOUT}.tensor_model_parallel_size=2", f"+{ROLLOUT}.engine_kwargs.vllm_omni.ulysses_degree=2"]
V0 = ["trainer.use_v1=false"]
ASYNCHRONOUS = [
    *("trainer.v1.trainer_mode=separate_async", "trainer.v1.separate_async.parameter_sync_step=1"),
    *(f"{ROLLOUT}.nnodes=1", f"{ROLLOUT}.n_gpus_per_node=8", f"{ROLLOUT}.checkpoint_engine.backend=nccl"),
]
# The window that validation inherits ends after its last step.
SHORT_VALIDATION = [f"{ROLLOUT}.val_kwargs.pipeline.num_inference_steps=3"]

# The options of `rehearse`, the trainer's overrides, and the kind of sync.
RUNS = {
    "lora-bfloat16": ([], [*QWEN, *SUMMON, *BFLOAT16], "lora"),
    "exact": ([], [*EXACT, *SUMMON], "lora"),
    "exact-sd3": (["--family=sd3"], ["+configs=sd35_flow_grpo", *FSDP2, *EXACT_IN_TWOS], "lora"),
    "exact-wan": (["--family=wan-ti2v"], ["+configs=wan22_dance_grpo", *FSDP2, *EXACT_IN_TWOS], "full"),
    "lora-float32": ([], [*QWEN, *FLOAT32, *FSDP2, *DUMMY, *SHORT_VALIDATION], "lora"),
    "full": ([], [*QWEN, *FLOAT32, *DUMMY, f"{MODEL}.lora_rank=0"], "full"),
    "mix-grpo": ([], [*QWEN, *FLOAT32, *SUMMON, *MIX], "lora"),
    "sd3": (["--family=sd3"], ["+configs=sd35_flow_grpo", *FLOAT32, *FSDP2], "lora"),
    "exact-v0": ([], [*EXACT, *SUMMON, *V0], "lora"),
    "wan": (["--family=wan-ti2v"], ["+configs=wan22_dance_grpo", *FLOAT32], "full"),
    # As in verl-omni's own script. Its v1 trainer drops `img_shapes`, like any field that is not a tensor.
    "edit": (
        ["--family=qwen-image-edit-plus"],
        [*QWEN, *FLOAT32, *SUMMON, *V0, f"{ROLLOUT}.pipeline.max_sequence_length=8192"],
        "lora",
    ),
    # That trainer has no DiffusionNFT either.
    "diffusion-nft": ([], [*QWEN, *SUMMON, *BFLOAT16, *NFT, *V0], "lora"),
    "ltx2": (["--family=ltx2"], ["+configs=ltx2_flow_grpo", *FLOAT32], "lora"),
    "exact-ltx2": (["--family=ltx2"], ["+configs=ltx2_flow_grpo", *EXACT_IN_TWOS], "lora"),
    "minimax-h3-nft": (["--family=minimax-h3"], ["+configs=minimax_h3_diffusion_nft", *BFLOAT16, NFT[-1], *V0], "lora"),
    "two-ranks": (["--gpus=2"], [*QWEN, *FLOAT32, *SUMMON], "lora"),
    "exact-ulysses": (["--gpus=2"], [*EXACT, *SUMMON, *ULYSSES], "lora"),
}


@pytest.fixture
def rehearse(trainer_python, tmp_path):
    def run(options, overrides):
        module = "main_diffusion" if V0[0] in overrides else "main_diffusion_v1"
        overrides = ["hydra.searchpath=[pkg://omni_rollout]", "trainer.use_v1=true", *overrides]
        return rehearsed(trainer_python, tmp_path, options, f"verl_omni.trainer.{module}", overrides)

    return run


@pytest.mark.parametrize("name", RUNS)
def test_three_steps(rehearse, name):
    options, overrides, kind = RUNS[name]
    status, log = rehearse(options, overrides)
    assert_trained(status, log, kind)
    if not name.endswith("nft"):
        gaps = logged(log, "logprob_abs_diff_max")
        print(f"{name}: the largest gap is {max(gaps):.1e}")
        assert len(gaps) == STEPS
        assert max(gaps) < (1e-6 if "exact" in name else 1e-5 if FLOAT32[0] in overrides else 1e-3)


BYPASS = [
    *(*QWEN, *SUMMON, *BFLOAT16, f"{ACTOR}.ppo_micro_batch_size_per_gpu=16", f"{ROLLOUT}.calculate_log_probs=false"),
    *("algorithm.rollout_correction.bypass_mode=true", f"{ACTOR}.diffusion_loss.clip_ratio=1e-5"),
]


def test_under_bypass_mode_no_ratio_is_clipped_before_an_update(rehearse):
    """A step has one mini-batch, so each of its ratios comes before its update."""
    status, log = rehearse([], BYPASS)
    assert status == 0, log[-6000:]
    assert min(logged(log, "actor/grad_norm")) > 0
    assert logged(log, "actor/pg_clipfrac") == logged(log, "omni_rollout/first_update_clipfrac") == [0] * STEPS
    assert logged(log, "omni_rollout/bypassed") == [0, 1, 1]
    assert len(logged(log, "timing_s/old_log_prob")) == 1


def test_under_bypass_mode_the_trainer_recomputes_the_log_probs_of_an_inexact_engine(rehearse, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    modules = "'omni_rollout.verl.no_gpu,tests.e2e.verl.inexact_engine'"
    status, log = rehearse(
        [f"--set=++ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES={modules}"], BYPASS
    )
    assert logged(log, "omni_rollout/bypassed") == logged(log, "actor/pg_clipfrac") == [0] * STEPS, log[-6000:]
    assert min(logged(log, "omni_rollout/gap")) > 1e-5
    assert (status, re.findall(r"FAIL +(\w+)", log)) == (1, ["gap", "bypass"])


@pytest.mark.parametrize("options", [[], ASYNCHRONOUS, V0], ids=["v1", "v1-asynchronous", "v0"])
def test_on_two_replicas_groups_stay_together(rehearse, options):
    status, log = rehearse(["--replicas=2"], [*EXACT, *SUMMON, *options])
    assert status == 0, log[-6000:]
    assert re.search(r"ok +filler +0 rows", log)
    assert len(set(re.findall(r"replica (\d) rollout: [1-9]", log))) == 2


def test_a_run_resumes_from_its_checkpoint_on_the_trained_weights(rehearse, tmp_path):
    kept = [
        f"--set=trainer.{each}" for each in (f"default_local_dir={tmp_path}/run", "save_freq=2", "resume_mode=auto")
    ]
    logs = [rehearse([*kept, f"--steps={steps}"], [*EXACT, *SUMMON]) for steps in (2, 4)]
    assert [status for status, _ in logs] == [0, 0], logs[-1][1][-6000:]
    before, after = (re.findall(r"sync: lora, .* fingerprint (\w+)", log) for _, log in logs)
    assert after[0] == before[-1] != before[0]
    assert "(steps 3 to 4)" in logs[1][1]


def test_a_fault_that_scaling_down_would_mend_ends_the_rehearsal(rehearse):
    status, log = rehearse([], [*EXACT, f"{ROLLOUT}.tensor_model_parallel_size=2"])
    assert status == 1
    assert re.search(r"FAIL .* tensor_model_parallel_size: cannot be 2 with exact_batch", log)
    assert "Verdict" not in log


def test_a_fault_that_the_rehearsals_first_check_does_not_see_ends_the_launch(rehearse):
    status, log = rehearse([f"--set={MODEL}.algo.noise_level=0.7"], [*QWEN, *SUMMON, *BFLOAT16])
    assert status == 1
    assert "model.algo.noise_level is 0.7" in log
    assert "ray init" not in log


def test_an_adapter_that_the_trainer_sends_in_part_ends_the_run_before_its_first_step(rehearse):
    status, log = rehearse([f"--set={MODEL}.target_modules=all-linear"], [*QWEN, *SUMMON])
    assert status != 0
    assert re.search(r"the LoRA also targets .*img_in", log)
    assert not logged(log, "actor/grad_norm")


def test_the_composite_agent_loop_gets_an_image_and_a_response(trainer_python, tmp_path):
    environment = os.environ | {"VERL_USE_EXTERNAL_MODULES": "omni_rollout.verl.no_gpu"}
    command = [trainer_python, "-m", "tests.e2e.verl.composite_loop", tmp_path]
    assert subprocess.run(command, env=environment).returncode == 0
