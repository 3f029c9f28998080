"""The log-prob pipeline: the denoiser on vllm-omni's step protocol."""

import contextlib
import copy
import inspect
import pkgutil
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm_omni.diffusion.data import DiffusionOutput
from vllm_omni.diffusion.distributed.parallel_state import get_world_group
from vllm_omni.platforms import current_omni_platform

from omni_rollout.api.command_line import refuse_changes
from omni_rollout.api.options import Options
from omni_rollout.diffusion.launching.engine_options import MISLEADING, SET_BY_THE_LAUNCH
from omni_rollout.diffusion.launching.failures import LaunchFailures
from omni_rollout.diffusion.launching.memory_plan import MemoryPlan
from omni_rollout.diffusion.launching.refusals import INEXACT, sequence_split_of
from omni_rollout.diffusion.launching.warm_up import WARM_UP, WarmUp
from omni_rollout.diffusion.loop.batch_limit import BatchLimit
from omni_rollout.diffusion.loop.denoiser import Denoiser
from omni_rollout.diffusion.loop.ranks import Ranks
from omni_rollout.diffusion.loop.running_job import RunningJob
from omni_rollout.diffusion.loop.worker_loop import WorkerLoop
from omni_rollout.diffusion.model.compiling import CompiledBlocks
from omni_rollout.diffusion.model.encoder_offload import EncoderOffload
from omni_rollout.diffusion.model.exact import ExactModel
from omni_rollout.diffusion.model.fast_steps import Arithmetic, FastSteps
from omni_rollout.diffusion.model.sleeping import Sleeper
from omni_rollout.diffusion.model.ulysses import Ulysses
from omni_rollout.diffusion.model.weight_loader import TransformerLoader
from omni_rollout.diffusion.outcomes import Failed
from omni_rollout.diffusion.patches import keep_caches_in_instances, keep_sums_across_ranks
from omni_rollout.diffusion.plugin import OURS
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.registry import open_family
from omni_rollout.weights.host_copy import HostCopy


class LogProbPipeline(nn.Module):
    supports_step_execution = True
    dummy_run_num_frames = 0
    """Skips the engine's warm-up, whose prompt is text."""

    def __init__(self, *, od_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.od_config, given = od_config, od_config.additional_config[OURS]
        self._failures = LaunchFailures(given["failures"])
        with self._failures.reporting():
            self._build(od_config, given)

    def _build(self, od_config: Any, given: dict[str, Any]) -> None:
        # A deploy config or a stage override can set what the command line did not.
        refuse_changes(INEXACT | MISLEADING | SET_BY_THE_LAUNCH, vars(od_config) | vars(od_config.parallel_config))
        self.options = Options(**given["options"])
        self.family = family = open_family(given["folder"], given["architecture"])
        self._ranks = ranks = Ranks(current_omni_platform.get_torch_device(), get_world_group())
        memory = MemoryPlan(**given["memory"])
        placement = memory.placement_on_this_device() if ranks.own == 0 else "device"
        family.in_engine, is_offloaded = True, placement != "device"
        family.encoders_device = torch.device("meta") if ranks.own else torch.device("cpu") if is_offloaded else None
        family.load(od_config.dtype, ranks.device, partial(make_transformer, family, od_config))
        # Upstream moves a pipeline's own modules to the device.
        away = family.encoders if family.encoders_device else {}
        for name in (name for name in family.parts if name not in away):
            self.add_module(name, family.parts[name])
        offload = EncoderOffload(away.values(), ranks.device, placement == "layers") if is_offloaded else None
        if is_offloaded:
            weights = (weight for encoder in away.values() for weight in encoder.parameters())
            self._encoders_copy = HostCopy(weights, ranks.device, memory.copy_is_in_memory)
            self._encoders_copy.replace_their_storage()
        awaited = ["transformer"] if given["weights_arrive_by_sync"] else []
        is_sharded = od_config.parallel_config.tensor_parallel_size > 1
        self.loader = TransformerLoader(family, awaited, get_tp_group().device_group if is_sharded else None)
        self.sleeper = Sleeper(list(self.children()), self.loader, memory.copy_is_in_memory)
        rows = self.options.exact_batch
        exact = ExactModel(family, self.loader, rows, given["attn_backend"]) if rows else None
        if (degree := od_config.parallel_config.ulysses_degree) > 1:
            for part, transformer in family.transformers.items():
                Ulysses(sequence_split_of(family)).split_engines(transformer)
                if exact is not None:
                    Ulysses(sequence_split_of(exact.family)).split_trainers(exact.modules[part])
        self._make_denoiser = partial(
            Denoiser, family, self.options, given["max_batch_tokens"], ranks, offload=offload, ulysses_degree=degree
        )
        self.denoiser = self._make_denoiser(exact)
        if od_config.vae_use_slicing:
            self.denoiser.decoder.limit = BatchLimit(1)
        self.worker_loop = WorkerLoop(self.denoiser, self.loader.fingerprint)
        self._compiled: CompiledBlocks | None = None

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        # Upstream's loader is given no files: it would mix the variants that a published folder has.
        with self._failures.reporting():
            self.loader.load_checkpoint()

    def set_fast_steps(self, arithmetic: Arithmetic | None) -> None:
        passes = self.denoiser.passes
        passes.fast = passes.fast or FastSteps(self.loader)
        passes.fast.choose(arithmetic)
        self.denoiser.drop_caches()

    def setup_compile(self) -> None:
        """Upstream would go on eagerly after a failure in here, so the blocks are compiled by `warm_up`."""

    def warm_up(self, plan: WarmUp) -> str | None:
        """Compile the blocks, and every graph of them that a rollout needs. Returns the first error."""
        self._compiled = CompiledBlocks(self.family.transformers.values(), self.od_config)
        # A loop of its own keeps these samples out of the counters and the caches.
        denoiser = self._make_denoiser(fast=self.denoiser.passes.fast)
        # Each half of a pass would compile again before it failed, and no row here is worth saving.
        denoiser.passes.limit.isolates_faults = False
        for jobs in plan.steps:
            runs = [denoiser.begin(job) for job in jobs]
            with self._ranks.in_step(), self._failures.reporting(), self._compiled.running():
                denoiser.step(runs)
            if error := next((run.error for run in runs if run.error), None):
                return error
        return None

    def stats(self) -> dict[str, float]:
        return {**self.denoiser.stats(), **self.sleeper.stats(), **(self._compiled.counts if self._compiled else {})}

    def prepare_encode(self, state: Any, **_: Any) -> Any:
        # The runner wants latents and a count of steps. Ours are in the worker's loop: this is only a carrier.
        state.latents, state.timesteps = torch.zeros(1, 1), torch.zeros(1)
        if isinstance(payload := state.sampling.extra_args.pop("payload"), WarmUp):
            state.extra["warm_up"] = payload
        else:
            with self._ranks.in_step():
                self.worker_loop.take(payload)
        return state

    def denoise_step(self, input_batch: Any, *, states: Sequence[Any], **_: Any) -> None:
        if (plan := states[0].extra.pop("warm_up", None)) is not None:
            # Here, since a graph holds only under the grad mode and the forward context in which it was made.
            states[0].extra["results"] = {WARM_UP: Failed(error)} if (error := self.warm_up(plan)) else {}
            return
        late_for = partial(_sizes, list(self.worker_loop.runs.values()))
        with self._ranks.in_step(), self._compiled.running(late_for) if self._compiled else contextlib.nullcontext():
            self.worker_loop.step()
        for state, results in zip(states, self.worker_loop.send_off(len(states)), strict=False):
            state.extra["results"] = results

    def step_scheduler(self, state: Any, noise_pred: None, **_: Any) -> None:
        if "results" in state.extra:
            state.step_index = 1

    def post_decode(self, state: Any, **_: Any) -> DiffusionOutput:
        # Only metadata reaches the caller untouched.
        metadata = {"rollout": state.extra.pop("results")}
        return DiffusionOutput(output={"payload": {"image": torch.zeros(1)}, "metadata": metadata})


def make_transformer(family: Family, od_config: Any, part: str) -> nn.Module:
    kind = pkgutil.resolve_name(family.engine_transformer)
    config = family.checkpoint.config(part)
    # The tokens are split by `Ulysses`, so upstream's modules must not expect to do it themselves.
    unsplit = copy.copy(od_config)
    unsplit.parallel_config = parallel = copy.copy(od_config.parallel_config)
    parallel.ulysses_degree = parallel.sequence_parallel_size = 1
    offered = config | {"od_config": unsplit, "diffusers_config": config}
    transformer = kind(**{name: offered[name] for name in inspect.signature(kind).parameters if name in offered})
    for module in transformer.modules():
        if hasattr(module, "parallel_config"):
            module.parallel_config = parallel
    keep_caches_in_instances(transformer)
    keep_sums_across_ranks(transformer)
    family.speed_up(transformer)
    return transformer


def _sizes(runs: Sequence[RunningJob]) -> str:
    jobs = [run.job for run in runs]
    sizes = {(job.settings.height, job.settings.width, job.settings.num_frames, len(job.prompt.images)) for job in jobs}
    return " or ".join("{}x{} in {} frame(s), from {} image(s)".format(*size) for size in sorted(sizes))
