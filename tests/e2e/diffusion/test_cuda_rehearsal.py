"""Each shipped recipe and each published model, launched at its real size as on a GPU, up to the first kernel."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from omni_rollout.files.recipes import load_recipe, shipped_recipes
from omni_rollout.tiny.published import PUBLISHED

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a real accelerator")


def recipe_case(name):
    recipe = load_recipe(name)
    # Only this process pretends, so there can be no second rank.
    rollout = recipe["rollout"] | {"tensor_model_parallel_size": 1}
    return recipe["model"].get("path", "Qwen/Qwen-Image"), recipe["model"], rollout


# BAGEL runs on no module of vllm-omni's.
CASES = {name: recipe_case(name) for name in shipped_recipes() if name != "bagel_flow_grpo"}
CASES |= {name: (name, {}, {}) for name in PUBLISHED if name not in [case[0] for case in CASES.values()]}
# Each has a sibling that runs the same code.
SLOW = (
    "demo",
    "flux_mix",
    "flux_branch",
    "ltx2_guided",
    "minimax_h3_ref2va",
    "qwen_image_dual",
    "stabilityai/",
    "Qwen/Qwen-Image-Edit",
    "Wan-AI/",
    "Lightricks/",
)


@pytest.fixture(scope="module")
def found(request, tmp_path_factory):
    chosen = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    scratch = tmp_path_factory.mktemp("pretend-cuda")
    (scratch / "cases.json").write_text(json.dumps({case: CASES[case] for case in chosen}))
    command = [sys.executable, "-m", "tests.e2e.diffusion.pretend_cuda", scratch]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    return json.loads((scratch / "found.json").read_text())


@pytest.mark.parametrize("case", [pytest.param(x, marks=[pytest.mark.slow] * x.startswith(SLOW)) for x in CASES])
def test_it_launches_and_every_tensor_has_its_place(found, case):
    launch, (name, _, rollout) = found[case], CASES[case]
    assert "error" not in launch, launch["error"]
    assert (launch["platform"], launch["worker"], launch["state"]) == ("CudaOmniPlatform", "DiffusionWorker", "serving")
    tokens = rollout.get("engine_kwargs", {}).get("omni_rollout", {}).get("max_batch_tokens", 32_768)
    assert (launch["devices"], launch["max_batch_tokens"]) == (["meta"], tokens)
    assert launch["attention"] == ("SDPA" if rollout.get("dtype") == "float32" else "FLASH_ATTN")
    assert (launch["compiled_blocks"] == 0) == rollout.get("enforce_eager", False)

    # The launch has loaded each of diffusers' tensors by name and shape, so equal counts leave none over.
    ours, diffusers = launch["parameters"]
    assert ours == diffusers
    assert round(ours / 1e9, 1) == PUBLISHED[name][2]
    assert launch["no_place_for_a_lora"] == launch["exact_tensors_apart"] == []
    assert launch["modules_left"] == 0
