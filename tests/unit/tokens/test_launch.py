"""A rollout config as the arguments of vLLM's engine."""

import pytest

from omni_rollout import InputError
from omni_rollout.api.config import ServerConfig
from omni_rollout.tokens.launch import engine_arguments


def arguments(folder, overrides, **config):
    engine_kwargs = {"vllm_omni": {"output_mode": "ar", **overrides}}
    return engine_arguments(ServerConfig.read({**config, "engine_kwargs": engine_kwargs}, {"path": folder}))


def test_the_trainers_keys_arrive_and_the_engines_win(tmp_path):
    trainer = {"max_model_len": 99, "enable_prefix_caching": False, "load_format": "dummy_dtensor", "max_num_seqs": 8}
    made = arguments(tmp_path, {"max-num-seqs": 4, "mm_processor_kwargs": {"fps": 1}}, **trainer)
    assert (made.max_model_len, made.enable_prefix_caching, made.load_format) == (99, False, "dummy_parameters")
    assert (made.max_num_seqs, made.mm_processor_kwargs, made.logprobs_mode) == (4, {"fps": 1}, "processed_logprobs")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"logprobs_mode": "raw_logprobs"}, "cannot be 'raw_logprobs'"),
        ({"max_modl_len": 5}, "did you mean 'max_model_len'"),
    ],
)
def test_a_bad_option_is_named(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        arguments(tmp_path, overrides)


def test_verl_omnis_choice_of_the_thinker_is_taken_and_a_talker_is_refused(tmp_path):
    thinker = {"pipeline_name": "qwen3_omni_moe", "pipeline_mode": "thinker_only"}
    assert arguments(tmp_path, thinker, enable_rollout_routing_replay=True).enable_return_routed_experts
    with pytest.raises(InputError, match=r"pipeline_mode.*talker"):
        arguments(tmp_path, thinker | {"pipeline_mode": "full"})
