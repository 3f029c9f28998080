"""Token policies in the real trainers: GRPO in verl's own, and GSPO on Qwen3-Omni in verl-omni's."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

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

GRPO = ["algorithm.adv_estimator=grpo", f"{ROLLOUT}.calculate_log_probs=true"]
LORA = [f"{MODEL}.lora_rank=8"]
TEXT_RUNS = {"full": [], "lora": [*LORA, f"{ROLLOUT}.temperature=0.7"]}
# The engine's log-probs are then those of five tokens, and the trainer's those of all.
INEXACT = [
    "algorithm.rollout_correction.bypass_mode=true",
    f"{ROLLOUT}.top_k=5",
    f"{ROLLOUT}.calculate_log_probs=false",
]

GSPO = [*GRPO, f"{ACTOR}.policy_loss.loss_mode=gspo", f"{ROLLOUT}.load_format=safetensors"]
ON_ATTENTION = [
    *LORA,
    f"{MODEL}.target_modules=[q_proj,k_proj,v_proj,o_proj]",
    f"{MODEL}.exclude_modules='.*(talker|code2wav|visual|audio_tower).*'",
]
ON_EXPERTS = [f"{MODEL}.target_parameters=[mlp.experts.gate_up_proj,mlp.experts.down_proj]"]
FSDP1 = [f"{ACTOR}.strategy=fsdp", f"{ACTOR}.fsdp_config.use_orig_params=true"]
ROUTED = [f"{ROLLOUT}.enable_rollout_routing_replay=true"]
# The options of `rehearse`, the trainer's overrides, and the kind of sync. Under FSDP2 full weights come in bfloat16.
OMNI_RUNS = {
    "merged-bfloat16": ([], [*ON_ATTENTION, *FSDP2, *BFLOAT16, f"{MODEL}.lora.merge=true"], "full"),
    "lora": ([], [*ON_ATTENTION, *FSDP2, *FLOAT32, *ROUTED, f"{ROLLOUT}.temperature=0.8"], "lora"),
    "lora-on-experts": ([], [*ON_ATTENTION, *ON_EXPERTS, *FSDP2, *FLOAT32], "lora"),
    "two-ranks": (["--gpus=2"], [*ON_ATTENTION, *FSDP2, *FLOAT32, *ROUTED], "lora"),
    "full": ([], [*FLOAT32, *FSDP1, f"{ROLLOUT}.load_format=dummy"], "full"),
}


def assert_within_rounding(name, log, is_float32):
    """The first is a token's gap in probability, and the second a response's in mean log-prob."""
    tokens, responses = logged(log, "rollout_probs_diff_max"), logged(log, "log_ppl_abs_diff")
    print(f"{name}: rollout_probs_diff_max {max(tokens):.1e}, log_ppl_abs_diff {max(responses):.1e}")
    assert len(tokens) == len(responses) == STEPS
    assert max(tokens) < (1e-6 if is_float32 else 2e-2)
    assert max(responses) < (1e-5 if is_float32 else 3e-2)


@pytest.fixture(scope="module")
def text_runs(tmp_path_factory):
    """Two side by side, since each spends its time importing, on one core. Three would need over 20 GB."""
    runs = TEXT_RUNS | {"inexact": INEXACT}

    def run(name, folder):
        overrides = [*GRPO, *FLOAT32, *runs[name]]
        return name, rehearsed(sys.executable, folder, ["--family=qwen-text"], "verl.trainer.main_ppo", overrides)

    with ThreadPoolExecutor(2) as threads:
        return dict(threads.map(run, runs, [tmp_path_factory.mktemp(name) for name in runs]))


@pytest.mark.parametrize("kind", TEXT_RUNS)
def test_verl_trains_a_text_policy(text_runs, kind):
    status, log = text_runs[kind]
    assert_trained(status, log, kind)
    assert_within_rounding(kind, log, is_float32=True)


def test_under_bypass_mode_verl_recomputes_the_log_probs_of_an_inexact_engine(text_runs):
    status, log = text_runs["inexact"]
    assert logged(log, "omni_rollout/bypassed") == [0] * STEPS, log[-6000:]
    assert logged(log, "actor/pg_clipfrac") == [0] * STEPS
    assert min(logged(log, "omni_rollout/gap")) > 0.2
    assert log.count("From now on the trainer recomputes them") == 1
    assert (status, re.findall(r"FAIL +(\w+)", log)) == (1, ["gap", "bypass"])


@pytest.mark.parametrize("name", OMNI_RUNS)
def test_verl_omni_trains_the_thinker_on_sound_and_images(trainer_python, tmp_path, name):
    options, overrides, kind = OMNI_RUNS[name]
    options = ["--family=qwen-omni", *options]
    status, log = rehearsed(trainer_python, tmp_path, options, "verl_omni.trainer.main_omni", [*GSPO, *overrides])
    assert_trained(status, log, kind)
    assert_within_rounding(name, log, FLOAT32[0] in overrides)
