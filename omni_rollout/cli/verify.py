"""`omni-rollout verify`."""

from pathlib import Path
from typing import Annotated

import typer

from omni_rollout.base.errors import InputError, RolloutError
from omni_rollout.cli.quiet import quiet_libraries

ROWS_SHOWN = 60


def verify(
    folder: Annotated[Path, typer.Argument(help="A rollout folder.")],
    model: Annotated[str | None, typer.Option(help="Replay on this checkpoint, instead of the run's own.")] = None,
    lora: Annotated[str | None, typer.Option(help="Replay with this adapter, instead of the run's own.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The largest gap allowed: by default, the dtype's.")
    ] = None,
) -> None:
    """Recompute a folder's log-probs as a trainer would, and fail if they differ."""
    quiet_libraries()

    from omni_rollout.cli.replaying import Verdict, can_replay, load_check, replay_group
    from omni_rollout.files.folder import load_rollouts

    rollouts, verdict = load_rollouts(folder), Verdict()
    if not rollouts or not can_replay(rollouts[0]):
        raise InputError("holds no samples with log-probs and a trajectory, so there is nothing to replay", str(folder))
    check = load_check(rollouts.run, model, lora)
    for group in rollouts:
        replay_group(check, group, verdict, tolerance)

    of_tokens = hasattr(rollouts[0].samples[0], "token_ids")
    print(f"{'position' if of_tokens else 'timestep':>10}  largest gap")
    worst = sorted(verdict.gaps, key=verdict.gaps.__getitem__)[-ROWS_SHOWN:]
    for timestep in sorted(worst, reverse=not of_tokens):
        gap = verdict.gaps[timestep]
        print(f"{timestep:>10.6g}  {gap:.1e}{'  over' if gap > verdict.tolerances[timestep] else ''}")
    if len(verdict.gaps) > ROWS_SHOWN:
        print(f"({len(verdict.gaps) - ROWS_SHOWN} more have smaller gaps)")
    print(verdict.summary)
    if verdict.causes:
        cause = verdict.causes.most_common(1)[0][0]
        raise RolloutError(f"{verdict.causes.total()} of {verdict.samples} samples did not replay. {cause}")
