"""`omni-rollout rehearse`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from omni_rollout.base.errors import InputError


def rehearse(
    command: Annotated[list[str], typer.Argument(help="After --, the trainer's command, or a script that runs it.")],
    family: Annotated[str, typer.Option(help="The tiny model to build, as `tiny-model` names it.")] = "qwen-image",
    model: Annotated[Path | None, typer.Option(help="A small checkpoint to use instead.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 3,
    gpus: Annotated[int, typer.Option(min=1, help="Pretended GPUs, which make one tensor-parallel replica.")] = 1,
    own_data: Annotated[bool, typer.Option("--own-data", help="Keep the command's data files.")] = False,
    own_reward: Annotated[bool, typer.Option("--own-reward", help="Keep the command's reward.")] = False,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="A Hydra override that wins over ours.")] = None,
) -> None:
    """Train a few steps of a verl or verl-omni recipe without a GPU, on a tiny model."""
    if shutil.which(command[0]) is None:
        raise InputError(f"{command[0]!r} is not a program; for a script, put bash before it", "command")

    from omni_rollout.verl.rehearsal import Rehearsal

    raise typer.Exit(Rehearsal(family, model, steps, gpus, own_data, own_reward, overrides or ()).run(command))
