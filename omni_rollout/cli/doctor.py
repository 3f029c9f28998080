"""`omni-rollout doctor`."""

import functools
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from omni_rollout.base.findings import Finding
from omni_rollout.cli.checks import findings_of, show
from omni_rollout.cli.options import Overrides
from omni_rollout.cli.quiet import quiet_libraries


def doctor(
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(help="A checkpoint to check.")] = None,
    config: Annotated[str | None, typer.Option(help="A recipe, or a whole verl-omni config, to check.")] = None,
    device_memory: Annotated[
        float | None,
        typer.Option(min=0.001, help="The GiB of each GPU that the config must fit, if not this machine's."),
    ] = None,
) -> None:
    """Check the installation, a checkpoint and a config, and say how to mend what is wrong."""
    quiet_libraries()

    from omni_rollout.cli.checks import job, machine, memory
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
        "config": functools.partial(job.check_config, whole, model),
        # After the config's check, which may have turned exact mode on.
        "memory": functools.partial(memory.check_memory, whole, model, device_memory),
    }
    if not show(finding for topic, check in checks.items() for finding in findings_of(topic, check)):
        raise typer.Exit(1)
