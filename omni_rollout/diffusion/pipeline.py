"""The log-prob pipeline: the denoiser on vllm-omni's step protocol."""

import inspect
import pkgutil
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm_omni.diffusion.data import DiffusionOutput
from vllm_omni.platforms import current_omni_platform

from omni_rollout.api.command_line import refuse_changes
from omni_rollout.api.config import Options
from omni_rollout.diffusion.denoiser import Denoiser
from omni_rollout.diffusion.exact import TrainersModel
from omni_rollout.diffusion.patches import (
    attend_with_masks_in_one_graph,
    keep_caches_in_instances,
    keep_sums_across_ranks,
)
from omni_rollout.diffusion.refusals import INEXACT
from omni_rollout.diffusion.results import checked, collect
from omni_rollout.diffusion.run import Run
from omni_rollout.diffusion.transformer_policy import TransformerPolicy
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.registry import open_family


class LogProbPipeline(nn.Module):
    supports_step_execution = True
    dummy_run_num_frames = 0
    """Skips the engine's warm-up, whose prompt is text."""

    def __init__(self, *, od_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.od_config, given = od_config, od_config.custom_pipeline_args
        # A deploy config or a stage override can set what the command line did not.
        refuse_changes(INEXACT, vars(od_config) | vars(od_config.parallel_config))
        self.options = Options(**given["options"])
        self.family = family = open_family(od_config.model, given["architecture"])
        family.in_engine = True
        family.load(
            od_config.dtype, current_omni_platform.get_torch_device(), partial(make_transformer, family, od_config)
        )
        for name, part in family.parts.items():
            self.add_module(name, part)
        self.policy = TransformerPolicy(family, ["transformer"] if given["weights_arrive_by_sync"] else [])
        exact = TrainersModel(family, self.policy, rows) if (rows := self.options.exact_batch) else None
        self.denoiser = Denoiser(family, self.options, given["max_batch_tokens"], od_config.num_gpus, exact)
        self.interrupted: set[str] = set()
        self._crossing: tuple[Any, list[dict[str, Any]]] | None = None

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        # Upstream's loader is given no files: it would mix the variants that a published folder has.
        self.policy.load_checkpoint()

    def prepare_encode(self, state: Any, **_: Any) -> Any:
        # The runner wants latents of one shape and a count of steps. Ours stay in the run, so that any requests mix.
        state.latents, state.timesteps = torch.zeros(1, 1), torch.zeros(1)
        if (job := state.sampling.extra_args.get("job")) and job.key not in self.interrupted:
            with self.denoiser.isolating(lambda error: state.extra.update(checked={"error": error})):
                state.extra["run"] = self.denoiser.begin(job)
        return state

    def denoise_step(self, input_batch: Any, *, states: Sequence[Any], **_: Any) -> None:
        """Results cross to the host beside the next step, if there is one, and are waited for after it has begun."""
        runs: list[Run] = [state.extra["run"] for state in states if "run" in state.extra]
        self.denoiser.step([run for run in runs if run.job.key not in self.interrupted])
        earlier, self._crossing = self._crossing, None
        if earlier is not None:
            self._hand_over(*earlier)
        ended = [x.extra for x in states if (run := x.extra.get("run")) and not self._goes_on(run)]
        for extra in ended:
            with self.denoiser.isolating(partial(_fail, extra)):
                extra["result"] = collect(extra.pop("run"), self.family)
        if ended:
            (arrival := torch.get_device_module(self.family.device).Event()).record()
            # Ranks must agree on when a request ends.
            if len(ended) == len(runs) or (self.od_config.num_gpus == 1 and arrival.query()):
                self._hand_over(arrival, ended)
            else:
                self._crossing = arrival, ended

    def step_scheduler(self, state: Any, noise_pred: None, **_: Any) -> None:
        if not state.extra.keys() & {"run", "result"}:
            state.step_index = 1

    def post_decode(self, state: Any, **_: Any) -> DiffusionOutput:
        # Only metadata reaches the caller untouched.
        metadata = {"rollout": state.extra.pop("checked", {})}
        return DiffusionOutput(output={"payload": {"image": torch.zeros(1)}, "metadata": metadata})

    def _goes_on(self, run: Run) -> bool:
        return run.is_going and run.job.key not in self.interrupted

    def _hand_over(self, arrival: Any, extras: Sequence[dict[str, Any]]) -> None:
        arrival.synchronize()
        for extra in extras:
            extra["checked"] = checked(extra.pop("result"), self.policy.block_fingerprint())


def make_transformer(family: Family, od_config: Any, part: str) -> nn.Module:
    kind = pkgutil.resolve_name(family.engine_transformer)
    config = family.checkpoint.config(part)
    offered = config | {"od_config": od_config, "diffusers_config": config}
    transformer = kind(**{name: offered[name] for name in inspect.signature(kind).parameters if name in offered})
    keep_caches_in_instances(transformer)
    keep_sums_across_ranks(transformer)
    attend_with_masks_in_one_graph(transformer)
    family.speed_up(transformer)
    return transformer


def _fail(extra: dict[str, Any], error: str) -> None:
    extra["result"] = {"error": error}
