"""`omni-rollout rehearse`."""

import copy
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from omni_rollout.base.errors import InputError
from omni_rollout.base.findings import Finding
from omni_rollout.base.quiet import set_upstream_level
from omni_rollout.cli.checks import findings_of, show

if TYPE_CHECKING:
    from omegaconf import DictConfig

UNCHECKED = 'it was not checked, since the command ended before Hydra composed one. A script must pass on "$@"'


def rehearse(
    command: Annotated[list[str], typer.Argument(help="After --, the trainer's command, or a script that runs it.")],
    family: Annotated[str, typer.Option(help="The tiny model to build, as `tiny-model` names it.")] = "qwen-image",
    model: Annotated[Path | None, typer.Option(help="A small checkpoint to use instead.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 3,
    replicas: Annotated[int, typer.Option(min=1, help="Data-parallel replicas, with a sharded trainer.")] = 1,
    gpus: Annotated[int, typer.Option(min=1, help="Pretended GPUs for each replica, over which it is split.")] = 1,
    compiles: Annotated[bool, typer.Option("--compile", help="Compile the blocks, as a GPU would.")] = False,
    own_data: Annotated[bool, typer.Option("--own-data", help="Keep the command's data files.")] = False,
    own_reward: Annotated[bool, typer.Option("--own-reward", help="Keep the command's reward.")] = False,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="A Hydra override that wins over ours.")] = None,
) -> None:
    """Check a verl or verl-omni recipe, train a few steps of it on a tiny model without a GPU, and judge them."""
    if shutil.which(command[0]) is None:
        raise InputError(f"{command[0]!r} is not a program; for a script, put bash before it", "command")

    set_upstream_level(verbose=False)

    from omegaconf import OmegaConf

    from omni_rollout.verl.rehearsal import Rehearsal

    unchecked: list[Finding] = []
    with Rehearsal.staged(family, model, gpus, replicas) as rehearsal:
        print("Checking the config as the command has it:", flush=True)
        if (unscaled := rehearsal.unscaled(command)) is None:
            show(unchecked := [Finding("FAIL", "config", UNCHECKED)])
            unscaled = OmegaConf.create({})
        elif not show(findings_of("config", lambda: _check(unscaled, rehearsal.folder))):
            print("Nothing was trained: scaling down would hide these faults.")
            raise typer.Exit(1)
        settings = rehearsal.overrides(unscaled, steps, own_data, own_reward, compiles)
        _list_overrides(unscaled, settings, overrides or ())
        status = rehearsal.train(command, settings, overrides or ())
        verdict = rehearsal.verdict()
    print("\nVerdict:")
    if status:
        verdict.insert(0, Finding("FAIL", "trainer", f"it ended with status {status}; its error is above"))
    raise typer.Exit(0 if show([*unchecked, *verdict]) else status or 1)


def _check(whole: "DictConfig", stand_in: Path) -> list[Finding]:
    """As `doctor` does. The real checkpoint may be elsewhere, and the stand-in has its architecture."""
    from omni_rollout.cli.checks.job import check_config
    from omni_rollout.pipelines.checkpoint import open_checkpoint
    from omni_rollout.pipelines.storage.model_index import is_checkpoint

    # The trainer's own launch will change its config, and the overrides are worked out from the one that it is given.
    whole = copy.deepcopy(whole)
    if is_checkpoint(stand_in):
        return list(check_config(whole, architecture=open_checkpoint(stand_in).architecture))
    return list(check_config(whole, str(stand_in)))


def _list_overrides(unscaled: "DictConfig", settings: Mapping[str, Any], own: Sequence[str]) -> None:
    from omni_rollout.verl.whole_config import setting

    print("\nThe rehearsal overrides these keys, so it does not test your values:")
    for key, value in sorted(settings.items()):
        if (theirs := setting(unscaled, key)) != value:
            print(f"  {key}: {'unset' if theirs is None else theirs} -> {'unset' if value is None else value}")
    print(*(f"  {override} (from --set)\n" for override in own), sep="", flush=True)
