"""Preview, select, finish: many cheap samples of a prompt, of which only the chosen are sampled in full."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from omni_rollout.api.failure import Failure
from omni_rollout.base.errors import InputError
from omni_rollout.base.validation import read_integer
from omni_rollout.pool.request import PoolRequest
from omni_rollout.pool.tracker import Outcome

logger = logging.getLogger(__name__)

FEW_STEPS = {"num_inference_steps": 4, "noise_level": 0, "tail_steps": None}
"""A seed's first latent decides most of its picture."""
NOT_FOR_TRAINING = {"logprobs": False, "trajectory": False}

Score = Callable[[int, list[Any]], Iterable[float]]
Choose = Callable[[list[float]], Iterable[int]]


def best_and_worst(scores: Sequence[float]) -> list[int]:
    order = sorted(range(len(scores)), key=scores.__getitem__)
    return list(dict.fromkeys([order[-1], order[0]]))


@dataclass(frozen=True)
class Selection:
    score: Score
    choose: Choose
    preview: Mapping[str, Any]
    run: Callable[[int, PoolRequest], Awaitable[Outcome]]

    async def finish(self, index: int, request: PoolRequest) -> Outcome:
        """A preview and its sample have one seed, and so the same noise."""
        try:
            if request.branch_points:
                raise InputError("cannot be previewed, since a tree's leaves have one seed", "branch_points")
            previews = await self.run(index, _with(request, {**self.preview, **NOT_FOR_TRAINING}))
            if previews.failure:
                return replace(previews, samples=[None])
            scores, chosen = await asyncio.to_thread(self._select, index, previews.samples)
        except InputError as error:
            failure = Failure(
                index, request.request_id, request.prompt_hash(), 1, 0, "invalid", str(error), error.field
            )
            return Outcome([None], failure)
        # The previews have counted these seeds as used.
        alone = (replace(request, n=1, seed=request.seed_of(each), seeded=False) for each in chosen)
        outcomes = await asyncio.gather(*(self.run(index, each) for each in alone))
        samples = [outcome.samples[0] for outcome in outcomes]
        for sample, each in zip(samples, chosen, strict=True):
            if sample is not None:
                sample.extra_fields["preview_score"] = scores[each]
        if failed := next((outcome for outcome in outcomes if outcome.failure), None):
            return Outcome(samples, replace(failed.failure, missing=samples.count(None)), failed.step)  # type: ignore[type-var]
        return Outcome(samples)

    def _select(self, index: int, previews: list[Any]) -> tuple[list[float], list[int]]:
        if previews[0].settings.get("share_start") and not previews[0].settings["noise_level"]:
            raise InputError(
                "gives one picture under share_start; keep the noise, as {'tail_steps': 1} does", "preview"
            )
        scores = _called("score", lambda: [float(value) for value in self.score(index, previews)])
        if len(scores) != len(previews) or not all(map(math.isfinite, scores)):
            raise InputError(f"must give {len(previews)} finite numbers, not {scores!r:.80}", "score")
        chosen = _called("choose", lambda: [read_integer(x, "choose", 0, len(scores) - 1) for x in self.choose(scores)])
        if len(set(chosen)) < len(chosen):
            raise InputError(f"gave an index twice: {chosen!r:.80}", "choose")
        return scores, chosen


def _with(request: PoolRequest, settings: Mapping[str, Any]) -> PoolRequest:
    return replace(request, arguments=request.arguments | {"sampling_params": {**request.settings, **settings}})


def _called(name: str, function: Callable[[], list[Any]]) -> list[Any]:
    """The caller's own function, whose failure is that one request's."""
    try:
        return function()
    except Exception as error:
        logger.warning("%s failed", name, exc_info=True)
        raise InputError(f"raised {error!r}", name) from error
