"""`omni-rollout doctor`."""

import functools
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from omni_rollout.base.errors import RolloutError
from omni_rollout.cli.checks import Finding
from omni_rollout.cli.options import Overrides
from omni_rollout.cli.quiet import quiet_libraries


def doctor(
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(help="A checkpoint to check.")] = None,
    config: Annotated[str | None, typer.Option(help="A recipe, or a whole verl-omni config, to check.")] = None,
) -> None:
    """Check the installation, a checkpoint and a config, and say how to mend what is wrong."""
    quiet_libraries()

    from omni_rollout.cli.checks import job, machine
    from omni_rollout.files.recipes import compose, recipe_of

    whole = compose(config, overrides or ())
    recipe = recipe_of(whole, model)
    checks: dict[str, Callable[[], Iterable[Finding]]] = {
        "versions": machine.check_versions,
        "device": machine.check_device,
        "plugins": machine.check_plugins,
        "verl": machine.check_verl,
        "shared memory": machine.check_shared_memory,
        "checkpoint": functools.partial(job.check_checkpoint, recipe),
        "config": functools.partial(job.check_config, recipe, whole),
    }
    failures = 0
    for topic, check in checks.items():
        for finding in _findings(topic, check):
            print(f"{finding.level:<4}  {finding.topic:<13}  {' '.join(finding.message.split())}", flush=True)
            failures += finding.level == "FAIL"
    if failures:
        raise typer.Exit(1)


def _findings(topic: str, check: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """A broken installation can raise anything, and the other checks still run."""
    try:
        return list(check())
    except RolloutError as error:
        return [Finding("FAIL", topic, str(error))]
    except Exception as error:
        return [Finding("FAIL", topic, f"{error!r}; mend any fault above, or install into a fresh environment with uv")]
