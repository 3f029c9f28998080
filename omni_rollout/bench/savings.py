"""`tune`, twice: for the savings' speed on the benchmark's work, and for their rank correlation on the toy model."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

from omni_rollout.bench import adapter
from omni_rollout.bench.work import NEGATIVE_PROMPT, Work
from omni_rollout.files.rows import PromptRow
from omni_rollout.tiny.shapes import COLOURS, SHAPES, TOY_MODEL, colour_share
from omni_rollout.tuning.reward import Reward
from omni_rollout.tuning.sampling import Study
from omni_rollout.tuning.scoring import compare, score

TOY_GROUP, TOY_SIDE = 8, 64


def measure(work: Work, repeats: int) -> dict[str, Any]:
    def study(path: str, prompts: list[str], n: int, out: Path, repeats: int, **changes: Any) -> Study:
        options = {"sampling": work.settings.model_dump() | changes, "threads": work.threads, "compile_on_cpu": True}
        config = {"dtype": work.dtype, "enforce_eager": not work.compiles, "engine_kwargs": {"omni_rollout": options}}
        model = {"path": path, "lora_rank": adapter.RANK * work.lora, "target_modules": adapter.TARGETS}
        return Study(config, model, [*map(PromptRow, prompts)], n, 0, NEGATIVE_PROMPT, {}, out, repeats)

    subjects = [f"a {colour} {shape}" for colour, shape in itertools.product(COLOURS, SHAPES)]
    with tempfile.TemporaryDirectory(prefix="omni-rollout-savings-") as scratch:
        timed = study(work.model, work.prompts, work.n, Path(scratch, "timed"), repeats)
        toy = study(str(TOY_MODEL), subjects, TOY_GROUP, Path(scratch, "toy"), 1, height=TOY_SIDE, width=TOY_SIDE)
        seconds = {saving.name: timed.seconds(saving) for saving in timed.sample(print)}
        savings = [saving for saving in toy.sample(print) if saving.name in seconds]
        rewards = score(toy, savings, Reward("the example's reward", colour_share))
    note = (
        "Speeds are against our own sampling in full. The other columns are the toy model's, by the example's reward."
    )
    return {**work.description, "rows": [x.cells for x in compare(seconds, savings, rewards)], "notes": [note]}
