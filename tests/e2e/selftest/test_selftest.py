"""Each check of `selftest` passes on a sound engine, and fails on one with that fault."""

import pkgutil

import pytest
import ray
import torch
from accelerate import init_empty_weights

from omni_rollout import InputError
from omni_rollout.files.recipes import load_recipe
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.selftest import suite
from omni_rollout.selftest import trial as trials
from omni_rollout.tiny.build import BUILDERS
from omni_rollout.tiny.published import PUBLISHED
from omni_rollout.tiny.two_blocks import build_two_blocks, real_width
from tests.e2e.selftest.support import selftest

SHORT = ["n=4", "num_inference_steps=5", "max_sequence_length=96", "rollout.log_prob_micro_batch_size_per_gpu=4"]
ENGINE_CHECKS = [name for name in suite.CHECKS if name != "compile"]


def make_trial(folder, *overrides, trainer=None):
    recipe = load_recipe("qwen_image_flow_grpo_exact", [*SHORT, *overrides])
    return trials.Trial(recipe | {"rollout": trials.at_small_size(recipe["rollout"])}, folder, trainer or {})


@pytest.fixture(scope="module")
def trial(ray_cluster, tiny_qwen):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trials, "EXTENSION", "tests.e2e.selftest.faults.Breakable")
        (trial := make_trial(tiny_qwen, "enforce_eager=true")).launch()
    yield trial
    trial.stop()


def run(trial, name):
    check, cure = suite.CHECKS[name]
    return suite.attempt(name, lambda: check(trial), cure)


@pytest.mark.parametrize("name", ENGINE_CHECKS)
def test_a_check_fails_on_its_fault_and_only_then(trial, name):
    trial.call("collective_rpc", "break_one", args=[name])
    try:
        broken = run(trial, name)
    finally:
        trial.call("collective_rpc", "mend")
    assert (broken.status, broken.cure) == ("FAIL", suite.CHECKS[name][1]), broken
    # Weights that were not written fail the update itself.
    assert "arrived whole" in broken.message if name == "full sync" else broken.traceback is None
    mended = run(trial, name)
    assert mended.traceback is None
    assert mended.figures
    # Speed is never held to a bound in a test.
    assert mended.status == "pass" or name == "speed", mended


def test_a_micro_batch_of_another_size_is_tested_as_it_is(trial, monkeypatch):
    monkeypatch.setattr(trial, "trainer", {"micro_batch": 3})
    assert "micro-batches of 3, exact_batch=4" in run(trial, "exactness").message


def test_a_launch_that_fails_says_why_and_every_check_still_has_its_line(ray_cluster, tiny_qwen):
    trial = make_trial(tiny_qwen, "enforce_eager=true")
    trial.rollout["engine_kwargs"]["omni_rollout"]["misspelt"] = 1
    results = list(suite.run_suite(trial))
    assert [(result.check, result.status) for result in results] == [(x, "FAIL") for x in ("launch", *suite.CHECKS)]
    assert "misspelt: unknown key" in results[0].message


@pytest.mark.parametrize("name", PUBLISHED)
def test_two_blocks_are_as_wide_as_the_published_ones(name):
    """By the shapes of the first block's layers. What feeds the blocks stays small."""
    family, config, _ = PUBLISHED[name]
    with init_empty_weights():
        parts = pkgutil.resolve_name(f"omni_rollout.tiny.{BUILDERS[family]}")(real_width(config))
    ours = parts.parts["transformer"] if hasattr(parts, "parts") else parts.transformer
    with torch.device("meta"):
        published = type(ours).from_config(config).state_dict()
    layers = ("to_q.weight", "to_out.0.weight", "net.2.weight", "w2.weight", "linear_out.weight")
    widths = {
        key: weight.shape
        for key, weight in ours.state_dict().items()
        if key.split(".")[1:2] == ["0"] and key.endswith(layers) and "audio" not in key and key in published
    }
    assert len(widths) >= 3
    assert widths == {key: published[key].shape for key in widths}


def test_the_model_is_told_by_its_configs_or_else_by_its_name(tmp_path):
    first = build_two_blocks("/models/wan2.2-ti2v-5b-diffusers", tmp_path / "first", at_real_width=False)
    assert Checkpoint(build_two_blocks(str(first), tmp_path / "second", False)).index["expand_timesteps"]
    edit = build_two_blocks("Qwen/Qwen-Image-Edit-2511", tmp_path / "edit", False)
    assert Checkpoint(edit).config("transformer")["zero_cond_t"]
    with pytest.raises(InputError, match="give one of those as --model"):
        build_two_blocks("/models/mine", tmp_path / "third", False)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_command_passes_a_recipe_and_reports_the_versions(tmp_path):
    status, report, checks = selftest(tmp_path, "--config", "qwen_image_flow_grpo_exact")
    assert {name for name, check in checks.items() if check["status"] == "pass"} >= checks.keys() - {"speed"}
    assert (list(checks), status) == (["launch", *suite.CHECKS], int(checks["speed"]["status"] == "FAIL"))
    assert report["machine"]["versions"]["ray"] == ray.__version__


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="a GPU's kernels need no C++ compiler")
def test_without_a_compiler_the_launch_fails_and_the_rest_is_judged_eagerly(tmp_path):
    broken = {"CXX": "/bin/false", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    status, _, checks = selftest(tmp_path, "--config", "qwen_image_flow_grpo", *SHORT[:2], **broken)
    assert {name for name, check in checks.items() if check["status"] == "FAIL"} - {"speed"} == {"launch", "compile"}
    assert status == 1
    assert "set enforce_eager" in checks["launch"]["message"]
