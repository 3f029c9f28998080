"""The `omni-rollout` command. Command modules import heavy libraries only when they run, so `--help` is quick."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from omni_rollout.base.errors import RolloutError
from omni_rollout.cli import bench, demo, doctor, prompts, rehearse, sample, selftest, serve, tiny_model, tune, verify

app = typer.Typer(
    help="A rollout engine for reinforcement learning on diffusion and multimodal models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    sample.sample,
    verify.verify,
    prompts.prompts,
    tiny_model.tiny_model,
    bench.bench,
    serve.serve,
    doctor.doctor,
    rehearse.rehearse,
    selftest.selftest,
    tune.tune,
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"omni-rollout {importlib.metadata.version('omni-rollout')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except (RolloutError, OSError) as error:
        # Ray wraps an actor's error in one that prints the remote traceback.
        cause = getattr(error, "cause", error)
        sys.exit(f"error: {' '.join(str(cause).split())}")
