"""What verl-omni's configs and requests hold, old and new."""

import importlib.metadata
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from omni_rollout.api.command_line import refuse_changes
from omni_rollout.api.config import ProfilerConfig, ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.job import DiffusionJobMaker
from omni_rollout.diffusion.launching.refusals import INEXACT, UNSERVED
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import tokenize_prompts
from omni_rollout.sampling.plan import choose_window
from omni_rollout.sampling.settings import resolve_settings
from omni_rollout.tiny.shapes import TOY_MODEL
from omni_rollout.verl import versions
from omni_rollout.verl.rules import keys
from omni_rollout.verl.settings import server_config, with_conventions

FAMILY = open_family(TOY_MODEL)
WINDOW = {"sde_window_size": 2, "sde_window_range": [0, 5]}


def job(rollout, model=None, **sampling_params):
    maker = DiffusionJobMaker(FAMILY, ServerConfig.read(rollout, {"path": TOY_MODEL, **(model or {})}), 1)
    return maker.single(Request(**tokenize_prompts(FAMILY, "a fox"), sampling_params=sampling_params))


def test_an_unknown_key_is_passed_over_only_while_it_is_none():
    options = {"engine_kwargs": {"omni_rollout": {"later": None}}}
    assert job({"pipeline": {"task": None, "height": 64}, **options}, frame_indices=None).settings.height == 64
    assert Request.of({"requested_outputs": None}) == Request()
    for refused in (
        lambda: job({"pipeline": {"task": "t2v"}}),
        lambda: job({}, task="t2v"),
        lambda: Request.of({"task": "t2v"}),
    ):
        with pytest.raises(InputError, match="task: unknown"):
            refused()


def test_none_in_a_request_leaves_the_configs_value_unless_it_means_off():
    settings = job({"pipeline": {"height": 512}, "algo": WINDOW}, height=None, sde_window_size=None).settings
    assert (settings.height, settings.sde_window_size) == (512, None)


@pytest.mark.parametrize(
    ("model", "algorithm"),
    [
        ({"algorithm": "flow_dppo"}, "flow_grpo"),
        ({"algorithm": "newer_nft", "model_type": "diffusion_nft_model"}, "diffusion_nft"),
        ({"algorithm": "mix_grpo", "model_type": "diffusion_model"}, "mix_grpo"),
    ],
)
def test_an_algorithm_that_the_trainer_has_registered_is_sampled_as_its_kind(model, algorithm, tmp_path, monkeypatch):
    (tmp_path / "verl_omni.py").write_text("class Models: _registry = {}")
    (tmp_path / "users_lib.py").write_text(
        f"import verl_omni; verl_omni.Models._registry['Any', '{model['algorithm']}'] = 1"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("omni_rollout.api.algorithms.TRAINERS_MODELS", "verl_omni:Models")
    with mock.patch.dict(sys.modules):
        assert job({}, model | {"external_lib": "users_lib"}).settings.algorithm == algorithm


def test_a_misspelt_algorithm_is_refused():
    with pytest.raises(InputError, match=r"algorithm: 'mix_grop' .* did you mean 'mix_grpo'"):
        job({}, {"algorithm": "mix_grop"})


def test_a_request_without_a_negative_prompt_is_refused_where_the_trainer_would_replay_with_guidance():
    guided = {"pipeline": {"true_cfg_scale": 4.0, "height": 64, "width": 64}}
    assert job(guided).settings.true_cfg_scale == job(with_conventions({})).settings.true_cfg_scale == 1
    with pytest.raises(InputError, match=r"negative_prompt_ids: is missing, and the trainer would replay with"):
        job(with_conventions(guided))


def test_an_algorithm_that_needs_another_rollout_is_refused():
    with pytest.raises(InputError, match=r"algorithm: .*dual_grpo"):
        job({}, algorithm="dual_grpo")


@given(st.integers(2, 8), st.integers(0, 9), st.integers(0, 9), st.integers(1, 9), st.integers(0, 99))
def test_without_noise_any_window_will_do(steps, low, high, size, key):
    window = {"sde_window_size": size, "sde_window_range": (low, high)}
    chosen = choose_window(resolve_settings({"noise_level": 0, "num_inference_steps": steps, **window}, {}), key)
    assert set(chosen) <= set(range(steps))
    if low + size <= high <= steps:
        assert chosen == choose_window(resolve_settings({"num_inference_steps": steps, **window}, {}), key)


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        ({"pipeline": {"num_inference_steps": 4}, "algo": {"noise_level": 0.5}}, "val_kwargs: sde_window_range: "),
        ({"pipeline": {"height": 70}}, "val_kwargs: height: 70 is not a multiple"),
        ({"pipeline": {"height": 8192, "width": 8192}}, "val_kwargs: .* over max_sample_tokens"),
        ({"pipeline": {"task": "t2v"}}, "val_kwargs: task: unknown key"),
    ],
)
def test_validation_settings_are_checked_at_the_launch(validation, message):
    short = {"pipeline": {"num_inference_steps": 4, "_target_": "a.Class"}, "algo": {"noise_level": 0}}
    assert job({"algo": WINDOW, "val_kwargs": short}).settings.noise_level > 0
    with pytest.raises(InputError, match=message):
        job({"algo": WINDOW, "val_kwargs": validation})


@pytest.mark.parametrize("given", [{"algorithm": "diffusion_nft"}, {"algorithm": "dpo"}, {"noise_level": 0}])
def test_a_group_without_noise_does_not_share_its_start_unless_asked(given):
    assert not resolve_settings(given, {"share_start": True}).share_start
    assert not resolve_settings({"algorithm": "dance_grpo"} | given, {}).share_start
    assert resolve_settings(given | {"share_start": True}, {}).share_start


@pytest.mark.parametrize(
    "given", [{"load_format": "dummy_dtensor"}, {"engine_kwargs": {"vllm_omni": {"load_format": "dummy"}}}]
)
@pytest.mark.parametrize("mode", ["hybrid", "standalone"])
def test_every_spelling_of_a_dummy_load_is_treated_as_dummy_is(given, mode):
    assert ServerConfig.read(server_config(given, mode, {}), {"path": "a"}).weights_arrive_by_sync == (mode == "hybrid")


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [("quantization", None, "fp8"), ("ring_degree", 1, 2), ("mtp", {"enable": False}, {"enable": True})],
)
def test_what_cannot_be_honoured_is_refused_by_name(key, off, on):
    refuse_changes(INEXACT | UNSERVED, {key: off}, "")
    with pytest.raises(InputError, match=f"^{key}"):
        refuse_changes(INEXACT | UNSERVED, {key: on}, "")


def test_a_newer_rollout_key_is_reported_and_the_manual_lists_the_known_ones():
    [finding] = keys.judge_keys({"val_kwargs": {"pipeline": {}}, "n": 4, "unset": None, "newer": 3})
    assert finding.message.startswith("rollout.newer is 3")
    manual = (Path(__file__).parents[3] / "docs/reference/configuration.md").read_text()
    known = keys.HONOURED | keys.REFUSED | keys.TRAINERS_OWN | keys.WITHOUT_MEANING
    assert known - set(re.findall(r"`(\w+)", manual)) == set()


@pytest.mark.parametrize(
    ("profiler", "replicas"),
    [
        ({"all_ranks": True}, []),
        ({"enable": False, "tool": None, "ranks": None, "save_path": None}, []),
        ({"enable": True}, [0]),
        ({"enable": True, "ranks": [2]}, [2]),
        ({"enable": True, "all_ranks": True}, [0, 1, 2]),
        ({"enable": True, "tool": "nsys"}, []),
    ],
)
def test_the_trainers_profiler_says_which_replicas_record(profiler, replicas):
    assert list(filter(ProfilerConfig(**profiler).records, range(3))) == replicas


@pytest.mark.parametrize(
    ("changed", "misfits"), [({}, []), ({"peft": "0.22.0"}, ["peft"]), ({"verl": "0.9.1"}, ["verl"])]
)
def test_versions_that_do_not_go_with_verl_omni_are_named(monkeypatch, changed, misfits):
    installed = {"verl-omni": "0.2.0rc1", "verl": "0.9.0.dev0", "peft": "0.20.0"} | changed
    monkeypatch.setattr(importlib.metadata, "version", installed.get)
    assert [re.search(r"needs (\w+)", message)[1] for message in versions.misfits()] == misfits


@pytest.fixture
def language_model(tmp_path):
    """As verl hands it to a replica: Hydra's node, in which nothing has been loaded."""

    def node(config, **keys):
        config.save_pretrained(tmp_path)
        return OmegaConf.create({"path": str(tmp_path), "hf_config_path": None, **keys}, flags={"struct": True})

    return node


@pytest.mark.parametrize(("rank", "merge", "eager"), [(0, False, False), (8, True, False), (8, False, True)])
def test_a_language_model_means_tokens_and_an_adapter_means_no_compiling(language_model, rank, merge, eager):
    given = {"ignore_eos": True, "engine_kwargs": {"vllm": {"block_size": 64}}}
    model = language_model(transformers.Qwen3Config(), lora_rank=rank, lora={"merge": merge})
    config = ServerConfig.read(server_config(given, "hybrid", model), model)
    assert (config.output_mode, config.engine_overrides) == ("ar", {"block_size": 64})
    assert config.options.sampling == {"ignore_eos": True, "blocked_token_ids": [], "reports_length": False}
    assert config.rollout.enforce_eager == eager


def test_verls_rollout_config_alone_does_not_mean_tokens():
    model = {"path": TOY_MODEL}
    assert ServerConfig.read(server_config({"response_length": 8}, "hybrid", model), model).output_mode == "diffusion"


def test_a_trainer_gets_no_placeholder_in_a_response(language_model):
    def blocked(config):
        given = server_config({}, "hybrid", language_model(config))
        return given["engine_kwargs"]["omni_rollout"]["sampling"]["blocked_token_ids"]

    marks = {"image_token_id": 0, "video_token_id": 6}
    assert blocked(transformers.Qwen2_5_VLConfig(**marks)) == [0, 6]
    assert blocked(transformers.Qwen3OmniMoeConfig(thinker_config=marks | {"audio_token_id": 7})) == [0, 6, 7]


def test_a_folder_without_a_language_model_is_named(tmp_path):
    with pytest.raises(InputError, match=r"model_config\.path.*no config of a language model"):
        server_config({}, "hybrid", {"path": str(tmp_path), "hf_config_path": None})
