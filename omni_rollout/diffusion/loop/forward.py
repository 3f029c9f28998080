"""The transformer's answers for a step's runs, in as few forward passes as will do."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from omni_rollout.base.devices import to_device
from omni_rollout.diffusion.loop.batch_limit import BatchLimit
from omni_rollout.diffusion.loop.passes import pack_passes
from omni_rollout.diffusion.loop.running_job import RunningJob
from omni_rollout.diffusion.model.exact import ExactModel
from omni_rollout.diffusion.model.fast_steps import FastSteps
from omni_rollout.diffusion.trainer.trainer_pass import filled, predict_with_cast_inputs
from omni_rollout.pipelines.family import Batch, Family
from omni_rollout.pipelines.guidance import GuidanceBranch


@dataclass(eq=False)
class _Row:
    run: RunningJob
    branch: GuidanceBranch
    kind: Hashable
    length: int


class ForwardPasses:
    def __init__(
        self,
        family: Family,
        tokens: int,
        ranks: int,
        exact: ExactModel | None,
        fast: FastSteps | None,
        counts: Counter[str],
    ) -> None:
        self.limit, self.exact, self.fast = BatchLimit(tokens), exact, fast
        self._family, self._ranks, self._counts = family, ranks, counts

    def answer(self, runs: Sequence[RunningJob]) -> dict[tuple[RunningJob, GuidanceBranch], Tensor]:
        """The velocity of each run's each branch. A run that fails gets its `error`."""
        family, answers = self._family, dict[tuple[RunningJob, GuidanceBranch], Tensor]()
        usual: list[_Row] = []
        exact: dict[Hashable, list[_Row]] = defaultdict(list)
        for run in runs:
            for branch in run.guidance.branches:
                kind = run.part, run.model_settings, run.is_fast, branch.change
                length = run.lengths[branch.is_negative]
                row = _Row(run, branch, kind, length)
                (exact[kind, length, branch] if run.is_exact else usual).append(row)

        def predict(rows: Sequence[_Row]) -> None:
            answers.update(zip([(row.run, row.branch) for row in rows], self._predict(rows), strict=True))

        passes = [(self.limit, rows, rows[0].length) for rows in pack_passes(usual, self.limit.tokens)]
        if self.exact is not None:
            size = self.exact.rows
            passes += [
                (BatchLimit(size), x[at : at + size], 1) for x in exact.values() for at in range(0, len(x), size)
            ]
        for limit, rows, length in passes:
            if self._ranks > 1:
                # The others are in its collectives, so a pass that fails cannot be tried again.
                predict(rows)
                continue
            for row, error in limit.run(predict, rows, length, family.device):
                row.run.fail(error)
        return answers

    def _predict(self, rows: Sequence[_Row]) -> Tensor:
        family, first = self._family, rows[0].run
        part, exact = first.part, self.exact if first.is_exact else None
        computed = filled(rows, exact.rows) if exact else rows
        latents = family.model_input(torch.stack([row.run.sample.progress.latent for row in computed]))
        timesteps = to_device([row.run.sample.step.timestep for row in computed], family.device, torch.float32)
        batch = Batch.stack([row.run.encoded[row.branch.is_negative] for row in computed], first.job.prompt)
        batch = replace(
            batch,
            prompts=[row.run.job.prompts[row.branch.is_negative] for row in computed],
            change=rows[0].branch.change,
        )
        inputs = latents, timesteps, batch, first.job.settings
        if exact:
            # It stays in the model's dtype, in which the trainer mixes guidance.
            velocities = exact.predict(part, *inputs)[: len(rows)]
            self._counts.update(exact_passes=1, filler_rows=len(computed) - len(rows))
        elif self.fast is not None and first.is_fast:
            with self.fast.switched_on():
                velocities = predict_with_cast_inputs(family, family.parts[part], *inputs).float()
            self._counts["fast_rows"] += len(rows)
        else:
            velocities = predict_with_cast_inputs(family, family.parts[part], *inputs).float()
        self._counts.update(forward_passes=1, forward_rows=len(rows))
        self._counts["largest_batch"] = max(self._counts["largest_batch"], len(rows))
        return velocities
