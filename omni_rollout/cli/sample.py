"""`omni-rollout sample`."""

import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from omni_rollout.cli.options import Config, Lora, Model, Overrides, RayAddress, Replicas, Verbose
from omni_rollout.cli.prompt_options import FILE_HELP, with_prompt_flags
from omni_rollout.cli.quiet import quiet_libraries
from omni_rollout.files.prompts import PromptOptions, PromptRow, read_prompts


@with_prompt_flags
def sample(
    prompts: Annotated[Path, typer.Option(help=FILE_HELP)],
    out: Annotated[Path, typer.Option(help="The rollout folder. The same command continues an interrupted run.")],
    overrides: Overrides = None,
    model: Model = None,
    config: Config = None,
    lora: Lora = None,
    n: Annotated[int | None, typer.Option("-n", min=1, help="Samples of each prompt: the config's, or 4.")] = None,
    height: Annotated[int | None, typer.Option(help="In pixels.")] = None,
    width: Annotated[int | None, typer.Option(help="In pixels.")] = None,
    steps: Annotated[int | None, typer.Option(help="Denoising steps.")] = None,
    seed: Annotated[int | None, typer.Option(help="The first sample's seed, from which the rest count up.")] = None,
    negative_prompt: Annotated[str, typer.Option(help="For guidance, where the file has none.")] = " ",
    limit: Annotated[int | None, typer.Option(min=1, help="Take only this many prompts from the start.")] = None,
    replay: Annotated[bool, typer.Option(help="Recompute the log-probs as a trainer would.")] = True,
    replicas: Replicas = 1,
    ray_address: RayAddress = None,
    verbose: Verbose = False,
    *,
    options: PromptOptions,
) -> None:
    """Roll out a group for each prompt of a file, into a folder with a report."""
    from omni_rollout.files.recipes import load_recipe

    named = {"n": n, "height": height, "width": width, "num_inference_steps": steps, "seed": seed}
    settings = [f"{key}={json.dumps(value)}" for key, value in named.items() if value is not None]
    recipe = load_recipe(config, [*settings, *(overrides or ())], model, lora)
    rows = _rereadable(prompts, options, limit)
    quiet_libraries(verbose)

    from omni_rollout.cli.ray_setup import ray_cluster
    from omni_rollout.cli.run import run_sampling
    from omni_rollout.cli.run_plan import RunPlan

    plan = RunPlan.make(recipe, rows, negative_prompt, remote=ray_address is not None)
    run_sampling(plan, out, replicas, ray_cluster(replicas, ray_address, verbose), replay)


def _rereadable(path: Path, options: PromptOptions, limit: int | None) -> Callable[[], Iterable[PromptRow]]:
    def read() -> Iterable[PromptRow]:
        return itertools.islice(read_prompts(path, options), limit)

    # A pipe can be read only once.
    return read if path.is_file() else list(read()).copy
