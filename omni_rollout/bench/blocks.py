"""What a published model's compiled blocks would take on an H100, ours beside diffusers'. It is an estimate."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.base.errors import EngineError
from omni_rollout.bench.kernels import Kernel, KernelList
from omni_rollout.bench.published_models import published
from omni_rollout.diffusion.extension import DiffusionExtension
from omni_rollout.diffusion.job import DiffusionJob, DiffusionJobMaker
from omni_rollout.diffusion.launching.launch import MAX_BATCH_TOKENS
from omni_rollout.diffusion.launching.warm_up import ONE_PLAIN_PASS
from omni_rollout.diffusion.loop.denoiser import Denoiser
from omni_rollout.diffusion.model.compiling import CompiledBlocks
from omni_rollout.diffusion.model.fast_steps import FastSteps
from omni_rollout.diffusion.model.weight_loader import TransformerLoader
from omni_rollout.files.recipes import load_recipe
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.requests import tokenize_prompts
from omni_rollout.sampling.plan import make_plan
from omni_rollout.server.blocking import BlockingServer

RECIPES = ("qwen_image_flow_grpo", "sd35_flow_grpo", "wan22_dance_grpo", "flux_mix_grpo", "ltx2_flow_grpo")
SIDES = ("diffusers", "ours", "fp8")
PROMPT = " ".join(["fox"] * 8)


def measure(model: str, repeats: int, recipes: Sequence[str] = RECIPES) -> dict[str, Any]:
    """An engine on `model` lends its worker."""
    config = {"engine_kwargs": {"vllm_omni": {"worker_extension_cls": f"{__name__}.BlockCounter"}}}
    with BlockingServer(config, {"path": model}) as server:
        rows = [row for recipe in recipes for row in server.collective_rpc("count_blocks", args=(recipe,))[0]]
    note = (
        "One full pass through a block of each kind, in bfloat16 with the recipe's LoRA. No kernel ran: each is "
        "given the longer of its traffic and its arithmetic, at rates that are assumed for an H100. In all of a "
        "sample's steps, fp8 computes only those outside the window."
    )
    return {"rows": rows, "notes": [note]}


class BlockCounter(DiffusionExtension):
    def count_blocks(self, recipe_name: str) -> list[dict[str, Any]]:
        recipe, rows = load_recipe(recipe_name), []
        counted = {side: kernels_of_a_pass(self, recipe, side) for side in SIDES}
        seconds = {side: sum(kernel.seconds for kernel in kernels) for side, (kernels, _) in counted.items()}
        for side, (kernels, in_window) in counted.items():
            whole = in_window * seconds["ours"] + (1 - in_window) * seconds["fp8"] if side == "fp8" else seconds[side]
            rows.append(
                {
                    "recipe": recipe_name,
                    "blocks": side,
                    "kernels": len(kernels),
                    "GB": sum(kernel.moved for kernel in kernels) / 1e9,
                    "ms": 1e3 * seconds[side],
                    "of them masked": 1e3 * sum(x.seconds for x in kernels if x.kind == "masked attention"),
                    "speed in all steps": seconds["diffusers"] / whole,
                }
            )
        return rows


def kernels_of_a_pass(worker: Any, recipe: dict[str, Any], side: str) -> tuple[list[Kernel], float]:
    """Also gives the window's share of a sample's steps."""
    config, kernels, fast = ServerConfig.read(recipe["rollout"], recipe["model"]), KernelList(), None
    tokens = config.options.max_batch_tokens or MAX_BATCH_TOKENS
    torch.compiler.reset()
    with published(worker, recipe["model"], side != "diffusers", is_shallow=True) as family:
        transformer = family.parts["transformer"]
        if side == "fp8":
            (fast := FastSteps(TransformerLoader(family))).arithmetic = "fp8"
        if side == "diffusers":
            _compile_diffusers(transformer, kernels)
            running: Any = contextlib.nullcontext()
        else:
            running = CompiledBlocks([transformer], worker.od_config, kernels.backend).running()
        denoiser = Denoiser(family, config.options, tokens, fast=fast)
        runs = [denoiser.begin(replace(job, may_be_fast=True)) for job in _a_full_pass(family, config, tokens)]
        with torch.inference_mode(), torch._dynamo.config.patch(specialize_float=True), running:
            denoiser.step(runs)
        if error := runs[0].error:
            raise EngineError(error)
        settings = family.read_settings(config.sampling_defaults)
        plan = make_plan(settings, family.schedule(settings), 0, ())
    return list(kernels), len(plan.window) / len(plan.steps)


def _compile_diffusers(transformer: Any, kernels: KernelList) -> None:
    """Not all of its models have `compile_repeated_blocks`."""
    for name, blocks in transformer.named_children():
        if name.endswith("blocks"):
            for block in blocks:
                block.compile(dynamic=True, backend=kernels.backend)


def _a_full_pass(family: Family, config: ServerConfig, tokens: int) -> list[DiffusionJob]:
    sampling = config.sampling_defaults | ONE_PLAIN_PASS
    request = Request.of(tokenize_prompts(family, PROMPT, None) | {"sampling_params": sampling})
    maker = DiffusionJobMaker(family, config, 1)
    [first] = maker.unguided(request, 1)
    length = family.sequence_length(family.encode_batch([first.prompt], first.settings)[0], first.settings)
    return maker.unguided(request, max(1, tokens // length))
