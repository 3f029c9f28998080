"""A run's end: as plain values on the worker, and then as the output that the caller gets."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omni_rollout.api.config import Options
from omni_rollout.api.engine import Ticket
from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.base.errors import EngineError
from omni_rollout.base.media import to_uint8
from omni_rollout.diffusion.denoiser import Run
from omni_rollout.diffusion.job import DiffusionJob
from omni_rollout.pipelines.family import Family
from omni_rollout.sampling.partial import PartialState
from omni_rollout.sampling.sample import Progress


@torch.inference_mode(False)  # Autograd refuses tensors that were made in inference mode.
@torch.no_grad()
def collect(run: Run, family: Family, pixel_dtype: str, fingerprint: str) -> dict[str, Any]:
    """What the worker sends back: an `error`, the `progress` of an interrupted run, or the result."""
    progress, job, settings = run.sample.progress, run.job, run.job.settings
    if run.error is not None:
        return {"error": run.error}
    if not run.sample.finished and all(x.isfinite().all() for x in (progress.latent, *progress.log_probs)):
        return {"progress": _own_copies(vars(progress))}
    log_probs = torch.stack(progress.log_probs).cpu() if progress.log_probs else None
    # NaN anywhere in a trajectory reaches its last latent.
    checked = {"latents": progress.latent, "log-probs": log_probs, "decoded pixels": run.pixels, **run.extras}
    for what, tensor in checked.items():
        if tensor is not None and not tensor.isfinite().all():
            return {"error": f"the {what} hold NaN or infinite values: check the weights, the dtype and noise_level"}

    fields = family.conditioning_fields(run.encoded[0], run.encoded[1] if job.negative else None)
    if settings.output_type != "image" or not settings.has_window:
        fields["latents_clean"] = progress.latent
    fields = _own_copies(fields | run.extras | family.extra_fields(job.prompt, settings))
    for name, tensor in fields.items():
        if isinstance(tensor, Tensor) and not tensor.isfinite().all():
            return {"error": f"{name} holds NaN or infinite values: check the encoders' weights and the dtype"}
    if progress.window_latents:
        fields["all_latents"] = torch.stack(progress.window_latents).cpu()
    return {
        "output": _own_copies(progress.latent if run.pixels is None else _as_pixels(run.pixels, pixel_dtype)),
        "log_probs": log_probs if settings.logprobs else None,
        "versions": progress.versions,
        "fields": fields,
        "fingerprint": fingerprint,
    }


def to_output(job: DiffusionJob, ticket: Ticket, result: dict[str, Any], options: Options) -> DiffusionOutput:
    """`result` is what `collect` gave, or empty if the job never reached a worker."""
    if "error" in result:
        raise EngineError(result["error"])
    settings, preemptions = job.settings, job.resume.preemptions if job.resume else 0
    output = DiffusionOutput(
        torch.empty(
            0, dtype=torch.float32 if settings.output_type == "latent" else getattr(torch, options.pixel_dtype)
        ),
        num_preempted=preemptions,
        extra_fields={
            "global_steps": settings.global_steps if ticket.global_steps is None else ticket.global_steps,
            "policy_version": ticket.policy_version,
        },
        request_id=ticket.request_id,
        settings=settings.model_dump(),
    )
    if "output" not in result:
        output.stop_reason, output.partial = "aborted", job.resume
        if "progress" in result and result["progress"]["versions"]:
            progress = Progress(**result["progress"])
            output.num_preempted += 1
            counts = output.num_preempted, len(progress.versions)
            output.partial = PartialState(dict(output.settings), job.branch, job.prompt_key, progress, *counts)
        return output

    output.diffusion_output, output.log_probs = result["output"], result["log_probs"]
    fields, versions, plan = output.extra_fields, result["versions"], job.plan
    fields.update(result["fields"], first_policy_version=versions[0])
    fields["truncated"] = any(prompt.truncated for prompt in job.prompts)
    # A sample that was resumed under other weights has no one fingerprint.
    is_of_one_version = {versions[step] for step in plan.window} <= {ticket.policy_version}
    fields["weights_fingerprint"] = result["fingerprint"] if is_of_one_version else None
    if options.exact_batch:
        fields["exact_batch"] = options.exact_batch
    if job.branch:
        fields["branch"] = job.branch
    if "all_latents" in fields:
        fields["all_timesteps"] = torch.tensor([plan.steps[step].timestep for step in plan.window], dtype=torch.float32)
        fields["step_policy_versions"] = torch.tensor([versions[step] for step in plan.window])
    if settings.algorithm == "diffusion_nft":
        fields["train_timesteps"] = torch.tensor([step.timestep for step in plan.steps], dtype=torch.float32)
    return output


def _own_copies(values: Any) -> Any:
    """On the host. The worker's tensors are views of whole batches, or belong to its caches."""
    return tree_map_only(Tensor, lambda x: x.to("cpu", copy=True, memory_format=torch.contiguous_format), values)


def _as_pixels(decoded: Tensor, dtype: str) -> Tensor:
    unit = decoded.float() / 2 + 0.5
    return to_uint8(unit) if dtype == "uint8" else unit.clamp(0, 1)
