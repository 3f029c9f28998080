"""Filling a rollout folder: roll out the missing groups, replay them, and write the report."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from omni_rollout.base.errors import InputError, RolloutError
from omni_rollout.cli.replaying import Verdict, can_replay, load_check, replay_group
from omni_rollout.cli.run_plan import RunPlan
from omni_rollout.files.folder import FolderWriter, Group, load_rollouts
from omni_rollout.files.report import write_report
from omni_rollout.files.row_media import RowMedia, refuse_changed_media
from omni_rollout.pool.pool import RolloutPool

SAMPLES_IN_FLIGHT = 64
"""For each replica."""
FAILURES_NAMED = 3


def run_sampling(plan: RunPlan, out: Path, replicas: int, cluster: AbstractContextManager, replay: bool = True) -> None:
    """Prompts that fail do not stop the others, and raise at the end. `cluster` is entered if any are left to do."""
    console = Console(stderr=True)
    bars = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    with FolderWriter(out, plan.description) as writer:
        refuse_changed_media(writer, plan.rows())
        with bars:
            failures = _roll_out(plan, writer, replicas, cluster, bars)
            # Only now, since a device may not hold the engine's model and diffusers' at once.
            verdict = _replay(plan, writer, bars) if replay else Verdict()
        done = len(load_rollouts(out))
        print(f"{done} of {plan.count} groups of {plan.n} are in {out}")
        if verdict.samples:
            print(verdict.summary)
        if done:
            print(f"Report: {write_report(out).absolute()}")
    if failures:
        named = "; ".join(f"prompt {index + 1}: {error}" for index, error in sorted(failures.items())[:FAILURES_NAMED])
        raise RolloutError(f"{len(failures)} of {plan.count} prompts failed ({named})")
    if verdict.causes:
        raise RolloutError(f"{verdict.causes.total()} samples did not replay ({verdict.causes.most_common(1)[0][0]})")


def _roll_out(
    plan: RunPlan, writer: FolderWriter, replicas: int, cluster: AbstractContextManager, bars: Progress
) -> dict[int, Exception]:
    failures: dict[int, Exception] = {}
    done = sum(map(writer.has, range(plan.count)))
    if done == plan.count:
        return failures
    bar = bars.add_task("Starting the engine", total=plan.count, completed=done, start=False)
    sent: dict[int, Group] = {}

    def requests(pool: RolloutPool) -> Iterator[dict[str, Any]]:
        position = 0
        for index, row in enumerate(plan.rows()):
            if writer.has(index):
                continue
            try:
                media = RowMedia.read(row)
                request = pool.tokenize(*plan.texts(row), *media.arguments)
            except InputError as error:
                failures[index] = error
                continue
            request |= {"sampling_params": plan.sampling_params(index), "request_id": f"prompt-{index}"}
            sent[position] = Group(index, row, request, [], media_digest=media.digest)
            position += 1
            yield request | {"n": plan.n}

    with cluster, RolloutPool(plan.config, plan.model_config, replicas) as pool:
        bars.update(bar, description="Rolling out")
        bars.start_task(bar)
        in_flight = replicas * max(2, SAMPLES_IN_FLIGHT // plan.n)
        for position, samples in pool.stream_groups(requests(pool), in_flight):
            group = sent.pop(position)
            if isinstance(samples, Exception):
                failures[group.index] = samples
            else:
                writer.write(replace(group, samples=samples))
            bars.advance(bar)
    return failures


def _replay(plan: RunPlan, writer: FolderWriter, bars: Progress) -> Verdict:
    verdict, check = Verdict(), None
    for group in bars.track(load_rollouts(writer.path), description="Replaying"):
        if can_replay(group):
            check = check or load_check(plan.description, lora=plan.lora)
            writer.set_gaps(group.index, *replay_group(check, group, verdict))
    return verdict
