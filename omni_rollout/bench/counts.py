"""What a sample costs at the published models' sizes, whatever the machine: counted on the meta device."""

import contextlib
import copy
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional as F
from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_omni.diffusion.config import set_current_diffusion_config
from vllm_omni.diffusion.data import TransformerConfig
from vllm_omni.diffusion.forward_context import set_forward_context

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.base.errors import EngineError
from omni_rollout.bench import adapter
from omni_rollout.bench.tally import counted_once, counting
from omni_rollout.bench.work import NEGATIVE_PROMPT, PROMPTS
from omni_rollout.diffusion.extension import DiffusionExtension
from omni_rollout.diffusion.job import DiffusionJobMaker
from omni_rollout.diffusion.launching.launch import MAX_BATCH_TOKENS
from omni_rollout.diffusion.loop.denoiser import Denoiser
from omni_rollout.diffusion.model.fast_steps import Arithmetic, FastSteps
from omni_rollout.diffusion.model.transformer_policy import TransformerPolicy
from omni_rollout.diffusion.outcomes import Failed
from omni_rollout.diffusion.pipeline import make_transformer
from omni_rollout.diffusion.results import collect
from omni_rollout.files.recipes import load_recipe
from omni_rollout.pipelines.family import MAIN, Conditioning, Family, Prompt, with_mask
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import tokenize_prompts
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.published import without_weights
from omni_rollout.weights.lora import make_term, set_terms

RECIPES = ("qwen_image_flow_grpo", "sd35_flow_grpo", "flux_mix_grpo", "wan22_dance_grpo")
SIDES = {
    "diffusers'": (False, None),
    "ours": (True, None),
    "merged": (True, "merged"),
    "fp8": (True, "fp8"),
}
"""Whether the models are the engine's, and their `fast_steps`."""
META, DTYPE = torch.device("meta"), torch.bfloat16


def measure(model: str, repeats: int, cases: Sequence[tuple[str, str]] = ()) -> dict[str, Any]:
    """The engine's transformers can be built only on a worker, which an engine on `model` lends."""
    config = {"engine_kwargs": {"vllm_omni": {"worker_extension_cls": f"{__name__}.CountingExtension"}}}
    rows = []
    with BlockingServer(config, {"path": model}) as server:
        for recipe, side in cases or itertools.product(RECIPES, SIDES):
            row = server.collective_rpc("count_work", args=(recipe, *SIDES[side]))[0]
            rows.append({"recipe": recipe, "models": side, **row})
    note = (
        "For each sample of one group, in bfloat16 with a LoRA, without the text encoders or shared steps. Launches "
        "are PyTorch's own operations, before any compiling. Graph breaks are those of one block. The floor is no "
        "measurement: it is what an H100 would take at its peak arithmetic and bandwidth."
    )
    return {"rows": rows, "notes": [note]}


class CountingExtension(DiffusionExtension):
    vllm_config: Any

    def count_work(self, recipe_name: str, in_engine: bool, arithmetic: Arithmetic | None) -> dict[str, float]:
        recipe, counts = load_recipe(recipe_name), Counter[str]()
        config = ServerConfig.read(recipe["rollout"], recipe["model"])
        with tempfile.TemporaryDirectory() as scratch, torch.inference_mode(False):
            family = _open_published(config.model.path, Path(scratch), in_engine)
            od_config = copy.copy(self.od_config)
            od_config.tf_model_config = TransformerConfig.from_dict(family.config)
            with (
                set_current_vllm_config(self.vllm_config),
                set_current_diffusion_config(od_config),
                set_forward_context(self.vllm_config, od_config),
            ):
                transformer = _with_adapter(family, od_config)
                block = next(iter(getattr(transformer, "transformer_blocks", None) or transformer.blocks))
                inputs: list[Any] = []
                block.register_forward_pre_hook(lambda _, *both: inputs.extend(both), with_kwargs=True)
                fast = FastSteps(TransformerPolicy(family)) if arithmetic else None
                if fast is not None:
                    fast.arithmetic = arithmetic
                family.parts["transformer"] = counted_once(transformer, counts, lambda: fast and fast.active)
                _roll_out(family, config, samples := recipe["rollout"]["n"], counts, fast)
                with torch.no_grad(), fast.switched_on() if fast else contextlib.nullcontext():
                    graphs = torch._dynamo.explain(type(block).forward)(block, *inputs[0], **inputs[1]).graph_count
        per_sample = {name: counts[name] / samples for name in ("launches", "waits")}
        names = {"teraflops": "flops", "of_them_fp8": "fp8_flops", "h100_floor_s": "floor_ps"}
        totals = {name: counts[key] / samples / 1e12 for name, key in names.items()}
        return {**totals, **per_sample, "graph_breaks": graphs - 1}


def _open_published(name: str, folder: Path, in_engine: bool) -> Family:
    family: Any = open_family(without_weights(name, folder, frozen_parts_too=True))
    family.in_engine, family.dtype, family.device = in_engine, DTYPE, META
    with family.checkpoint.without_weights():
        family.parts = {"vae": family.load_frozen("vae") if in_engine else family.checkpoint.empty("vae", DTYPE)}
    if family.checkpoint.has("text_encoder_3"):
        family.parts["text_encoder_3"] = None
    family.encode_batch = lambda prompts, settings: [_placeholder(family, prompt, settings) for prompt in prompts]
    return family


def _placeholder(family: Family, prompt: Prompt, settings: Any) -> Conditioning:
    config, empty = family.config, torch.empty(0, dtype=DTYPE, device=META)
    length = family.padded_length(settings) or len(prompt.ids[MAIN]) - getattr(family, "template_length", 0)
    pooled = {"pooled_prompt_embeds": empty.new_empty(size)} if (size := config.get("pooled_projection_dim")) else {}
    return with_mask(empty.new_empty(length, config.get("joint_attention_dim") or config["text_dim"]), **pooled)


def _with_adapter(family: Family, od_config: Any) -> Any:
    if not family.in_engine:
        module = torch.nn.Module.to(family.checkpoint.empty("transformer"), DTYPE)
        with META:
            module.add_adapter(adapter.usual_config())
        return module
    with META, set_default_torch_dtype(DTYPE):
        family.parts["transformer"] = make_transformer(family, od_config, "transformer")
    for layer in (layer for layer in family.parts["transformer"].modules() if hasattr(layer, "quant_method")):
        # A platform chooses its kernel as the weights load, and none do here.
        layer.quant_method = SimpleNamespace(apply=lambda own, x, bias=None: F.linear(x, own.weight, bias))
    policy = TransformerPolicy(family)
    for name, like in policy.layout.items():
        if re.fullmatch(adapter.TARGETS + r"\.weight", name) and (
            site := policy.linear_site(name.removesuffix(".weight"))
        ):
            matrices = like.new_empty(adapter.RANK, like.shape[1]), like.new_empty(len(like), adapter.RANK)
            set_terms(site.layer, [*getattr(site.layer, "lora_terms", ()), make_term(site, *matrices, 2.0)])
    return family.parts["transformer"]


def _roll_out(family: Family, config: ServerConfig, n: int, counts: Counter[str], fast: FastSteps | None) -> None:
    sent = tokenize_prompts(family, PROMPTS[0], NEGATIVE_PROMPT) | {
        "sampling_params": {"seed": 0, "share_start": False}
    }
    denoiser = Denoiser(family, config.options, MAX_BATCH_TOKENS, fast=fast)
    with counting(counts):
        runs = [denoiser.begin(job) for job in DiffusionJobMaker(family, config, 1).group(Request.of(sent), n, ())]
        while runs:
            denoiser.step(runs)
            for result in (collect(run, family) for run in runs if not run.is_going):
                if isinstance(result, Failed):
                    raise EngineError(result.error)
            runs = [run for run in runs if run.is_going]
