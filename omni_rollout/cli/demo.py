"""`omni-rollout demo`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from omni_rollout.cli.options import Verbose
from omni_rollout.cli.quiet import quiet_libraries
from omni_rollout.files.rows import PromptRow
from omni_rollout.tiny.shapes import TOY_MODEL

PROMPTS = ("a red circle", "a green square", "a blue triangle", "a yellow circle")


def demo(
    out: Annotated[Path | None, typer.Option(help="The rollout folder: a new one under rollouts/ by default.")] = None,
    verbose: Verbose = False,
) -> None:
    """Roll out a toy model through the real engine, replay it in diffusers, and write a report."""
    quiet_libraries(verbose)

    from omni_rollout.cli.ray_setup import ray_cluster
    from omni_rollout.cli.run import run_sampling
    from omni_rollout.cli.run_plan import RunPlan
    from omni_rollout.files.recipes import load_recipe

    recipe = load_recipe("demo", model=str(TOY_MODEL))
    plan = RunPlan.make(recipe, lambda: map(PromptRow, PROMPTS), negative_prompt=" ")
    folders = (Path("rollouts", "demo" if number == 1 else f"demo-{number}") for number in itertools.count(1))
    run_sampling(
        plan, out or next(folder for folder in folders if not folder.exists()), 1, ray_cluster(1, None, verbose)
    )
