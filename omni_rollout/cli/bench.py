"""`omni-rollout bench`."""

import enum
import json
import pkgutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from omni_rollout.cli.options import Overrides, Verbose
from omni_rollout.cli.quiet import quiet_libraries
from omni_rollout.cli.tables import print_table

SCALED_RECIPE = {
    "height": 256,
    "width": 256,
    "num_inference_steps": 10,
    "true_cfg_scale": 4.0,
    "guidance_scale": 4.0,
    "max_sequence_length": 256,
    "num_frames": 1,
    "noise_level": 1.2,
    "sde_window_size": 2,
    "share_start": False,
    "logprobs": True,
}
GPU_SIDES = {"height": 512, "width": 512}


class Suite(enum.StrEnum):
    ROLLOUTS = "rollouts"
    HOST = "host"
    COUNTS = "counts"
    BLOCKS = "blocks"
    FLOW = "flow"
    DECODE = "decode"
    SAVINGS = "savings"
    EXACT = "exact"
    PRECISION = "precision"
    SYNC = "sync"
    REPLICAS = "replicas"
    TOKENS = "tokens"
    CLUSTER = "cluster"


@dataclass(frozen=True)
class Defaults:
    family: str = "qwen-image"
    prompts: int = 2
    n: int = 8
    overrides: Sequence[str] = ()
    is_tiny: bool = False


DEFAULTS = {
    Suite.HOST: Defaults("sd3", 1, 256, ("height=16", "width=16", "max_sequence_length=32", "guidance_scale=1"), True),
    Suite.FLOW: Defaults(prompts=16, n=16),
    Suite.EXACT: Defaults(n=16, overrides=("dtype=bfloat16",)),
    Suite.DECODE: Defaults("wan", overrides=("height=64", "width=64", "num_frames=81")),
    Suite.TOKENS: Defaults("qwen-vl"),
}
OF_FIXED_WORK = {
    Suite.REPLICAS: "replicas",
    Suite.TOKENS: "token_overhead",
    Suite.COUNTS: "counts",
    Suite.BLOCKS: "blocks",
    Suite.CLUSTER: "cluster",
}


def bench(
    overrides: Overrides = None,
    suite: Annotated[
        Suite, typer.Option(help="What to measure: docs/reference/performance.md describes each.")
    ] = Suite.ROLLOUTS,
    model: Annotated[str | None, typer.Option(help="A checkpoint: a small random one by default.")] = None,
    family: Annotated[str | None, typer.Option(help="Of that random checkpoint, as in tiny-model.")] = None,
    prompts: Annotated[int | None, typer.Option(min=1, help="How many prompts: 2 in most suites.")] = None,
    n: Annotated[int | None, typer.Option("-n", min=1, help="Samples of each prompt: 8 in most suites.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed rounds, after the warm-up.")] = 5,
    lora: Annotated[bool, typer.Option(help="Give both sides a LoRA of rank 64 on every block.")] = True,
    stock: Annotated[bool, typer.Option(help="Include vllm-omni's stock pipeline, which gets no LoRA.")] = True,
    limit: Annotated[bool, typer.Option(help="Include generate_group, and the bare transformer.")] = True,
    out: Annotated[Path | None, typer.Option("--json", help="Also write the results to this file.")] = None,
    verbose: Verbose = False,
) -> None:
    """Time omni-rollout against a diffusers loop, vllm-omni's stock pipeline and the bare transformer."""
    quiet_libraries(verbose)

    import torch
    from ray._private.utils import get_num_cpus

    from omni_rollout.api.config import ServerConfig
    from omni_rollout.base.devices import default_device, default_dtype
    from omni_rollout.base.errors import InputError
    from omni_rollout.bench import decode, flow, precision, rollouts, savings, sync
    from omni_rollout.bench.work import Work
    from omni_rollout.cli.ray_setup import ray_cluster
    from omni_rollout.files.recipes import load_recipe
    from omni_rollout.tiny.build import build_tiny_model
    from omni_rollout.tiny.size import BENCHMARK, GPU_BENCHMARK, TINY

    if overrides and suite in OF_FIXED_WORK:
        raise InputError(f"the {suite} suite has fixed work, and takes no settings", overrides[0])
    usual, module = DEFAULTS.get(suite, Defaults()), OF_FIXED_WORK.get(suite)
    recipe = load_recipe(None, [f"dtype={default_dtype()}", *usual.overrides, *(overrides or ())])
    size, sides = (GPU_BENCHMARK, GPU_SIDES) if torch.accelerator.is_available() and not module else (BENCHMARK, {})
    with tempfile.TemporaryDirectory(prefix="omni-rollout-bench-") as scratch, ray_cluster(2, None, verbose):
        folder = model or str(build_tiny_model(family or usual.family, Path(scratch), TINY if usual.is_tiny else size))
        if module:
            result = pkgutil.resolve_name(f"omni_rollout.bench.{module}:measure")(folder, repeats)
        else:
            config = ServerConfig.read(recipe["rollout"], {**recipe["model"], "path": folder})
            may_compile = torch.accelerator.is_available() or config.options.compile_on_cpu
            work = Work.make(
                folder,
                SCALED_RECIPE | sides | config.sampling_defaults,
                prompts or usual.prompts,
                n=n or usual.n,
                dtype=config.rollout.dtype,
                compiles=may_compile and not config.rollout.enforce_eager,
                threads=config.options.threads or get_num_cpus(),
                lora=lora and suite not in (Suite.SYNC, Suite.HOST),
            )
            suites = {
                Suite.ROLLOUTS: lambda: rollouts.measure(work, repeats, stock, limit),
                Suite.HOST: lambda: rollouts.measure(work, repeats, stock=False, limit=limit),
                Suite.DECODE: lambda: decode.measure(work),
                Suite.FLOW: lambda: flow.measure(work, repeats),
                Suite.SAVINGS: lambda: savings.measure(work, repeats),
                Suite.EXACT: lambda: rollouts.measure_exact(work, repeats),
                Suite.PRECISION: lambda: precision.measure(work),
                Suite.SYNC: lambda: sync.measure(work, repeats, model),
            }
            result = suites[suite]()
    result = {"device": str(default_device()), "repeats": repeats, **result}
    print_table(result["rows"])
    print("\n".join(result.get("notes", ())))
    if out is not None:
        out.write_text(json.dumps(result, indent=2) + "\n")
