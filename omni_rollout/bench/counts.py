"""What a sample costs at the published models' sizes, whatever the machine: counted on the meta device."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.base.errors import EngineError
from omni_rollout.bench.published_models import published
from omni_rollout.bench.tally import counted_once, counting
from omni_rollout.bench.work import NEGATIVE_PROMPT, PROMPTS
from omni_rollout.diffusion.extension import DiffusionExtension
from omni_rollout.diffusion.job import DiffusionJobMaker
from omni_rollout.diffusion.launching.launch import MAX_BATCH_TOKENS
from omni_rollout.diffusion.loop.denoiser import Denoiser
from omni_rollout.diffusion.outcomes import Failed
from omni_rollout.diffusion.results import collect
from omni_rollout.files.recipes import load_recipe
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.requests import tokenize_prompts
from omni_rollout.server.blocking import BlockingServer

RECIPES = ("qwen_image_flow_grpo", "sd35_flow_grpo", "flux_mix_grpo", "wan22_dance_grpo")
SIDES = ("diffusers'", "ours")


def measure(model: str, repeats: int, cases: Sequence[tuple[str, str]] = ()) -> dict[str, Any]:
    """An engine on `model` lends its worker."""
    config = {"engine_kwargs": {"vllm_omni": {"worker_extension_cls": f"{__name__}.CountingExtension"}}}
    rows = []
    with BlockingServer(config, {"path": model}) as server:
        for recipe, side in cases or itertools.product(RECIPES, SIDES):
            row = server.collective_rpc("count_work", args=(recipe, side == "ours"))[0]
            rows.append({"recipe": recipe, "models": side, **row})
    note = (
        "For each sample of one group, in bfloat16 with the recipe's LoRA, without the text encoders or shared steps. "
        "Launches are PyTorch's own operations, before any compiling. Graph breaks are those of one block."
    )
    return {"rows": rows, "notes": [note]}


class CountingExtension(DiffusionExtension):
    def count_work(self, recipe_name: str, in_engine: bool) -> dict[str, float]:
        recipe, counts = load_recipe(recipe_name), Counter[str]()
        config = ServerConfig.read(recipe["rollout"], recipe["model"])
        with published(self, recipe["model"], in_engine) as family:
            transformer: Any = family.parts["transformer"]
            block = next(iter(getattr(transformer, "transformer_blocks", None) or transformer.blocks))
            inputs: list[Any] = []
            block.register_forward_pre_hook(lambda _, *both: inputs.extend(both), with_kwargs=True)
            family.parts["transformer"] = counted_once(transformer, counts)
            _roll_out(family, config, samples := recipe["rollout"]["n"], counts)
            with torch.no_grad():
                graphs = torch._dynamo.explain(type(block).forward)(block, *inputs[0], **inputs[1]).graph_count
        per_sample = {name: counts[name] / samples for name in ("launches", "waits")}
        return {"teraflops": counts["flops"] / samples / 1e12, **per_sample, "graph_breaks": graphs - 1}


def _roll_out(family: Family, config: ServerConfig, n: int, counts: Counter[str]) -> None:
    sent = tokenize_prompts(family, PROMPTS[0], NEGATIVE_PROMPT) | {
        "sampling_params": {"seed": 0, "share_start": False}
    }
    denoiser = Denoiser(family, config.options, MAX_BATCH_TOKENS)
    with counting(counts):
        runs = [denoiser.begin(job) for job in DiffusionJobMaker(family, config, 1).group(Request.of(sent), n, ())]
        while runs:
            denoiser.step(runs)
            for result in (collect(run, family) for run in runs if not run.is_going):
                if isinstance(result, Failed):
                    raise EngineError(result.error)
            runs = [run for run in runs if run.is_going]
