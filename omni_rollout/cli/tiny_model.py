"""`omni-rollout tiny-model`."""

from pathlib import Path
from typing import Annotated

import typer

from omni_rollout.cli.quiet import quiet_libraries
from omni_rollout.tiny.build import BUILDERS, build_tiny_model


def tiny_model(
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    family: Annotated[str, typer.Option(help=f"One of {', '.join(BUILDERS)}.")] = "qwen-image",
    seed: Annotated[int, typer.Option(min=0, help="Of the weights.")] = 0,
) -> None:
    """Build a checkpoint with a real architecture and random weights, offline."""
    quiet_libraries()
    print(build_tiny_model(family, out, seed=seed))
