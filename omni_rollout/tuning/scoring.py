"""Scoring what a study has sampled, and the page that shows it side by side."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omni_rollout.base.errors import RolloutError
from omni_rollout.files.folder import group_path, load_rollouts
from omni_rollout.files.group import open_group
from omni_rollout.files.report import thumbnail, write_page
from omni_rollout.tuning.comparison import Comparison, Rewards
from omni_rollout.tuning.reward import Reward
from omni_rollout.tuning.sampling import Study
from omni_rollout.tuning.savings import Saving

PAGE = "tune.html"
PROMPTS_SHOWN, SAMPLES_SHOWN, SIDE, FRAMES = 16, 8, 160, 8


def score(study: Study, savings: Sequence[Saving], reward: Reward) -> dict[str, Rewards]:
    """By the savings' names."""
    rewards: dict[str, Any] = {}
    with asyncio.Runner() as runner:
        for saving in savings:
            for group in load_rollouts(study.folder(saving)):
                try:
                    own = [reward.of(group.row, sample, runner) for sample in group.samples]  # type: ignore[arg-type]
                except RolloutError as error:
                    raise RolloutError(
                        f"on prompt {group.index + 1} of {saving.name}, {error}. The samples are kept in "
                        f"{study.out}, and the same command scores them again"
                    ) from error
                rewards.setdefault(saving.name, []).append(own)
    return rewards


def compare(
    seconds: Mapping[str, float], savings: Sequence[Saving], rewards: Mapping[str, Rewards]
) -> list[Comparison]:
    full = savings[0].name
    return [
        Comparison.of(x, seconds[full] / seconds[x.name], rewards[x.name], rewards[x.counterpart.name], rewards[full])
        for x in savings
    ]


def write_comparison(
    study: Study,
    comparisons: Sequence[Comparison],
    rewards: Mapping[str, Rewards],
    chosen: Comparison,
    notes: Sequence[str],
) -> Path:
    def pictures(saving: Saving, index: int) -> list[dict[str, Any]]:
        with open_group(group_path(study.folder(saving), index)) as (record, unpacker):
            samples = zip(record["samples"][:SAMPLES_SHOWN], rewards[saving.name][index], strict=False)
            return [
                {"reward": reward, "picture": x["picture"] and thumbnail(unpacker.image(x["picture"]), SIDE, FRAMES)}
                for x, reward in samples
            ]

    prompts = (
        (row.prompt, [(each.saving.name, pictures(each.saving, index)) for each in comparisons])
        for index, row in enumerate(study.rows[:PROMPTS_SHOWN])
    )
    table = [each.cells for each in comparisons]
    return write_page(
        "tune.html.jinja", study.out / PAGE, table=table, prompts=prompts, chosen=chosen.saving, notes=notes
    )
