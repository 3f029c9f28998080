"""`omni-rollout bench`."""

import enum
import json
import pkgutil
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_rollout.cli.options import Overrides, Verbose
from omni_rollout.cli.quiet import quiet_libraries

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
    PRECISION = "precision"
    REPLICAS = "replicas"
    TOKENS = "tokens"
    SYNC = "sync"


OTHER_SUITES = {Suite.REPLICAS: ("replicas", "qwen-image"), Suite.TOKENS: ("token_overhead", "qwen-vl")}


def bench(
    overrides: Overrides = None,
    suite: Annotated[
        Suite, typer.Option(help="Against other engines; replay gaps; replicas' scaling; token overhead; weight sync.")
    ] = Suite.ROLLOUTS,
    model: Annotated[str | None, typer.Option(help="A checkpoint: a small random one by default.")] = None,
    family: Annotated[str | None, typer.Option(help="Of that random checkpoint, as in tiny-model.")] = None,
    prompts: Annotated[int, typer.Option(min=1, help="How many prompts.")] = 2,
    n: Annotated[int, typer.Option("-n", min=1, help="Samples of each prompt.")] = 8,
    repeats: Annotated[int, typer.Option(min=1, help="Timed rounds, after the warm-up.")] = 5,
    stock: Annotated[bool, typer.Option(help="Include vllm-omni's stock pipeline.")] = True,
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
    from omni_rollout.bench import precision, rollouts, sync
    from omni_rollout.bench.work import Work
    from omni_rollout.cli.ray_setup import ray_cluster
    from omni_rollout.files.recipes import load_recipe
    from omni_rollout.tiny.build import build_tiny_model
    from omni_rollout.tiny.size import BENCHMARK, GPU_BENCHMARK

    if overrides and suite in OTHER_SUITES:
        raise InputError(f"the {suite} suite has fixed work, and takes no settings", overrides[0])
    recipe = load_recipe(None, [f"dtype={default_dtype()}", *(overrides or ())])
    module, default_family = OTHER_SUITES.get(suite, (None, "qwen-image"))
    size, sides = (GPU_BENCHMARK, GPU_SIDES) if torch.accelerator.is_available() and not module else (BENCHMARK, {})
    with tempfile.TemporaryDirectory(prefix="omni-rollout-bench-") as scratch, ray_cluster(2, None, verbose):
        given, model = model, model or str(build_tiny_model(family or default_family, Path(scratch), size))
        if module:
            result = pkgutil.resolve_name(f"omni_rollout.bench.{module}:measure")(model, repeats)
        else:
            config = ServerConfig.read(recipe["rollout"], {**recipe["model"], "path": model})
            work = Work.make(
                model,
                SCALED_RECIPE | sides | config.sampling_defaults,
                prompts,
                n=n,
                dtype=config.rollout.dtype,
                enforce_eager=config.rollout.enforce_eager,
                threads=config.options.threads or get_num_cpus(),
            )
            suites = {
                Suite.ROLLOUTS: lambda: rollouts.measure(work, repeats, stock),
                Suite.PRECISION: lambda: precision.measure(work),
                Suite.SYNC: lambda: sync.measure(work, repeats, given),
            }
            result = suites[suite]()
    result = {"device": str(default_device()), "repeats": repeats, **result}
    _print(result)
    if out is not None:
        out.write_text(json.dumps(result, indent=2) + "\n")


def _print(result: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    columns = list(dict.fromkeys(name for row in result["rows"] for name in row))
    table = Table(*columns, box=box.MARKDOWN)
    for row in result["rows"]:
        values = (row.get(name, "") for name in columns)
        table.add_row(*(f"{value:.3g}" if isinstance(value, float) else str(value) for value in values))
    Console(width=200, markup=False).print(table)
    print("\n".join(result.get("notes", ())))
