"""A user's reward function, called as verl-omni calls it."""

import asyncio
import inspect
import math
import pkgutil
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.base.errors import InputError, RolloutError
from omni_rollout.files.rows import PromptRow


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]

    @classmethod
    def load(cls, name: str) -> Self:
        """`module:function`, or `file.py:function`."""
        place, _, attribute = name.rpartition(":")
        if not place:
            raise InputError(f"must be module:function or file.py:function, not {name!r}", "--reward")
        # An installed command does not look in the working folder, as `python -m` does.
        sys.path.append(str(Path.cwd()))
        try:
            function = runpy.run_path(place)[attribute] if place.endswith(".py") else pkgutil.resolve_name(name)
        except Exception as error:
            raise InputError(f"{name} could not be loaded: {error!r}", "--reward") from error
        if not callable(function):
            raise InputError(f"{name} is a {type(function).__name__}, and not a function", "--reward")
        return cls(name, function)

    def of(self, row: PromptRow, sample: DiffusionOutput, runner: asyncio.Runner) -> float:
        """Columns of the prompt file fill the arguments as a dataset's do. The ground truth is else the prompt."""
        extra = row.extra
        own: dict[str, Any] = {
            name: extra[name] if isinstance(extra.get(name), Mapping) else {} for name in ("reward_model", "extra_info")
        }
        try:
            result = self.function(
                data_source=extra.get("data_source", "tune"),
                solution_image=sample.diffusion_output,
                ground_truth=own["reward_model"].get("ground_truth", extra.get("ground_truth", row.prompt)),
                extra_info={**extra, **own["extra_info"], **sample.extra_fields, "prompt": row.prompt},
            )
            result = runner.run(result) if inspect.iscoroutine(result) else result
        except Exception as error:
            raise RolloutError(f"{self.name} raised {error!r}") from error
        if (score := _finite(result.get("score") if isinstance(result, Mapping) else result)) is None:
            raise RolloutError(f"{self.name} returned {result!r:.80}, and not a finite number or a dict with a score")
        return score


def _finite(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, RuntimeError):
        return None
