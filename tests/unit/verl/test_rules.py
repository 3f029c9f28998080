"""What a trainer's launch makes of its config, through the function of verl's that each `main` calls first."""

import copy
import re

import pytest
from omegaconf import OmegaConf
from verl.utils import device

from omni_rollout.base.errors import InputError
from omni_rollout.files.recipes import load_recipe
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.shapes import TOY_MODEL
from omni_rollout.verl import launch, rules
from omni_rollout.verl.training_run import TrainingRun
from tests.unit.verl.configs import BYPASS, CLIP, MICRO_BATCH, OLD_MICRO_BATCH, OPTIONS, as_architecture, script

BAGEL = as_architecture("OmniBagelForConditionalGeneration")
SD3 = as_architecture("StableDiffusion3Pipeline")
SD3_WITH_IDS = SD3 | {"model.extra_tokenizers": load_recipe("sd35_flow_grpo")["model"]["extra_tokenizers"]}
WAN = as_architecture("WanPipeline") | {"rollout.pipeline.guidance_scale": 1, "model.target_modules": ["to_q"]}
FSDP2, SUMMON = {"actor.strategy": "fsdp2"}, {"rollout.layered_summon": True}
FULL, DUMMY = {"model.lora_rank": 0}, {"rollout.load_format": "dummy"}
FLOAT32 = {"rollout.dtype": "float32", "actor.fsdp_config.mixed_precision.param_dtype": "fp32"}
EXACT = {f"{OPTIONS}.exact_batch": 16}


def launched(changes):
    device.auto_set_device(whole := script(changes))
    return whole.actor_rollout_ref.rollout


def exact_batch(rollout):
    return OmegaConf.select(rollout, "engine_kwargs.omni_rollout.exact_batch")


def failures(changes):
    try:
        launched(changes)
    except InputError as error:
        return str(error).split("\n- ")[1:] or [str(error)]
    return []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, None),
        ({"model.pipeline.guidance_scale": 3}, "rollout.pipeline.guidance_scale is None and model.pipeline.guid"),
        ({"model.algo.noise_level": 0.7}, "set only the rollout's"),
        ({f"{OPTIONS}.sampling.true_cfg_scale": 2}, "never sees .* set rollout.pipeline.true_cfg_scale"),
        ({f"{OPTIONS}.sampling.flow_shift": 2}, "does not know flow_shift"),
        (as_architecture("LTX2Pipeline") | {f"{OPTIONS}.sampling.stg_scale": 1}, "replays plain CFG"),
        (as_architecture("LTX2Pipeline") | {f"{OPTIONS}.validation_sampling.stg_scale": 1}, None),
        (WAN | {"rollout.pipeline.guidance_scale": 5}, "Wan rolls out with guidance_scale=5"),
        ({"model.transformer_subfolder": "transformer_2"}, "unset model.transformer_subfolder"),
        ({"model.config_path": "/another"}, "unset model.config_path"),
        ({"model.config_path": str(TOY_MODEL / "transformer")}, None),
        ({"rollout.rollout_adapter": "old"}, "replays the default adapter"),
        ({"rollout.rollout_adapter": "old", "model.algorithm": "diffusion_nft"}, None),
        (FULL | {f"{OPTIONS}.lora": "adapter.safetensors"}, "which the trainer does not have"),
        (FULL | FSDP2 | {"rollout.dtype": "fp32"}, "rounds full weights to bfloat16"),
        (FULL | FSDP2 | {"rollout.dtype": "bf16"}, None),
        (FULL | {"rollout.dtype": "float32"}, None),
        (BAGEL | {MICRO_BATCH: 8, OLD_MICRO_BATCH: 8}, None),
        (BAGEL | {MICRO_BATCH: 32}, "gives BAGEL wrong log-probs"),
        (BAGEL | {MICRO_BATCH: 8, OLD_MICRO_BATCH: 8, "actor.shuffle": True}, "gives BAGEL wrong log-probs"),
        (SD3, "set model.extra_tokenizers="),
        (SD3_WITH_IDS, None),
        (SD3_WITH_IDS | {"rollout.max_prompt_embed_length": None}, "set rollout.max_prompt_embed_length=589"),
        (SUMMON, None),
        ({"model.target_modules": "all-linear"}, None),
        (FSDP2 | DUMMY, None),
        (SUMMON | {"model.target_modules": "all-linear"}, "also targets time_text_embed"),
        (FSDP2 | {"model.target_modules": ["to_q", "proj_out"]}, "also targets proj_out;"),
        (SUMMON | {"model.fsdp_layer_prefixes": ["blocks."]}, "also targets transformer_blocks.0.attn.to_q"),
        (FSDP2 | SUMMON | DUMMY, "set rollout.load_format=safetensors"),
        (DUMMY, "set rollout.load_format=safetensors"),
        ({"trainer.nnodes": 8, OLD_MICRO_BATCH: 16}, "256 samples do not divide among 32"),
        (BYPASS | {"actor.diffusion_loss.loss_mode": "grpo_guard"}, "needs the pass that bypass_mode skips"),
        ({f"{OPTIONS}.exact_bach": 16}, "did you mean 'exact_batch'"),
        ({"rollout.engine_kwargs.vllm_omni.cfg_parallel_size": 2}, "cfg_parallel_size: cannot be 2"),
        (EXACT, None),
        (EXACT | {MICRO_BATCH: 8, OLD_MICRO_BATCH: 16}, "actor.ppo_micro_batch_size_per_gpu is 8"),
        (EXACT | {"actor.shuffle": True}, "exact_batch is set, but actor.shuffle is on"),
        (EXACT | {"actor.shuffle": True, f"{OPTIONS}.accept_gap": True}, None),
        ({f"{OPTIONS}.exact_batch": "auto", MICRO_BATCH: None}, "exact_batch: is auto, .* give the number"),
    ],
)
def test_a_fault_ends_the_launch_with_its_key_and_its_cure(changes, message):
    found = failures(changes)
    assert [bool(re.search(message, each)) for each in found] == ([] if message is None else [True]), found


def test_a_window_that_reaches_wans_second_transformer_is_found(tmp_path):
    wan = WAN | {"model.path": str(build_tiny_model("wan", tmp_path))}
    [fault] = failures(wan | {"rollout.algo.sde_window_size": None, "rollout.algo.sde_window_range": None})
    window = wan | {"rollout.algo.sde_window_size": 1}
    assert failures(window | {"rollout.algo.sde_window_range": [0, int(fault.split()[-1])]}) == []
    assert failures(window | {"rollout.algo.sde_window_range": [0, int(fault.split()[-1]) + 1]}) == [fault]


@pytest.mark.parametrize("changes", [BYPASS, BYPASS | {CLIP: 0.2}, {f"{OPTIONS}.exact_batch": "auto"}, EXACT])
def test_exact_mode_takes_the_actors_micro_batch_and_leaves_its_attention(changes, caplog):
    device.auto_set_device(whole := script(changes))
    rollout = whole.actor_rollout_ref.rollout
    assert (exact_batch(rollout), rollout.log_prob_micro_batch_size_per_gpu, rollout.calculate_log_probs) == (
        16,
        16,
        True,
    )
    assert whole.actor_rollout_ref.model == script().actor_rollout_ref.model
    assert whole.actor_rollout_ref.actor == script(changes).actor_rollout_ref.actor
    assert caplog.text.count("exact mode is on, with the actor's micro-batch of 16") == 1


@pytest.mark.parametrize("changes", [{}, BYPASS | FLOAT32, BYPASS | {"model.algorithm": "diffusion_nft"}])
def test_exact_mode_stays_off_where_nothing_needs_it(changes):
    rollout = launched(changes)
    assert (exact_batch(rollout), rollout.log_prob_micro_batch_size_per_gpu) == (None, 32)
    assert rollout.calculate_log_probs == ("model.algorithm" not in changes)


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({"actor.shuffle": True}, "actor.shuffle is on"),
        ({"rollout.n": 24}, "rollout.n is 24"),
        ({"rollout.tensor_model_parallel_size": 2}, "set rollout.tensor_model_parallel_size=1"),
        (BAGEL | {OLD_MICRO_BATCH: 16}, "BAGEL is a module of its own"),
        ({"actor.strategy": "veomni"}, "set actor.strategy=fsdp2"),
        ({"model.lora.merge": True}, "set model.lora.merge=false"),
        ({"model.use_regional_compile": True}, "set model.use_regional_compile=false"),
        ({"actor.fsdp_config.mixed_precision.param_dtype": "fp16"}, "param_dtype=bfloat16"),
        ({"rollout.dtype": "float32"}, "param_dtype=float32"),
        ({"actor.fsdp_config.ulysses_sequence_parallel_size": 2}, "sequence parallelism"),
        (SD3_WITH_IDS | {"actor.fsdp_config.model_dtype": "fp32"}, "model_dtype=bfloat16"),
        (WAN, "buffer_dtype=bfloat16"),
    ],
)
def test_bypass_mode_without_exact_mode_needs_a_wide_clip_range_or_consent(changes, cure):
    [failure] = failures(BYPASS | changes)
    assert all(words in failure for words in (cure, "bypass_mode=false", "accept_gap=true"))
    for allowed in ({CLIP: 1e-2}, {f"{OPTIONS}.accept_gap": True}):
        assert exact_batch(launched(BYPASS | changes | allowed)) is None


def test_a_model_that_pads_every_prompt_alike_is_exact_in_any_order(monkeypatch):
    shuffled = BYPASS | {"actor.shuffle": True, "rollout.n": 24}
    assert exact_batch(launched(shuffled | WAN | FSDP2)) == 16
    # A first run has not downloaded its checkpoint yet.
    monkeypatch.setattr(launch, "architecture_on_the_hub", {"someone/sd3": "StableDiffusion3Pipeline"}.get)
    assert (
        exact_batch(launched(shuffled | SD3_WITH_IDS | {"model.path": "someone/sd3", "model.architecture": None})) == 16
    )


def test_exact_mode_under_ulysses_is_said_to_be_unproved(caplog):
    split = {"rollout.tensor_model_parallel_size": 2, "rollout.engine_kwargs.vllm_omni.ulysses_degree": 2}
    assert exact_batch(launched(BYPASS | split)) == 16
    assert "exactness is unproved there; run omni-rollout selftest" in caplog.text


def test_another_engines_run_is_untouched(caplog):
    whole = script(BYPASS | {"rollout.name": "vllm_omni", "model.pipeline.guidance_scale": 3})
    before = copy.deepcopy(whole)
    device.auto_set_device(whole)
    assert (whole, caplog.text) == (before, "")


def test_a_fault_of_one_release_of_the_trainer_only_warns_under_another(monkeypatch, caplog):
    monkeypatch.setattr(rules, "installed", lambda package: "9.0")
    assert failures(DUMMY) == []
    assert "set rollout.load_format=safetensors" in caplog.text
    assert len(failures({"model.pipeline.guidance_scale": 3})) == 1


def test_without_the_hook_a_replica_refuses_what_it_can_see(caplog):
    def sections(changes):
        return script(changes).actor_rollout_ref

    unhooked = sections(BYPASS)
    with pytest.raises(
        InputError, match=r"(?s)calculate_log_probs=true.*set engine_kwargs.omni_rollout.exact_batch to 16"
    ):
        TrainingRun.joined_by({}, unhooked.model)

    def alone(changes):
        both = OmegaConf.to_container(sections(changes), resolve=True)
        return TrainingRun.joined_by(both["rollout"], both["model"])

    assert alone(BYPASS) is None
    assert "has not checked bypass_mode" in caplog.text
    with pytest.raises(InputError, match=r"model\.pipeline\.guidance_scale is 3"):
        alone({"model.pipeline.guidance_scale": 3})
    with pytest.raises(InputError, match=r"rollout\.log_prob_micro_batch_size_per_gpu is 32"):
        alone(EXACT)
