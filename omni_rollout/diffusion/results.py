"""A run's end: as plain values on the worker, and then as the output that the caller gets."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omni_rollout.api.engine import Ticket
from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.base.errors import EngineError
from omni_rollout.base.media import to_uint8
from omni_rollout.diffusion.denoiser import Run
from omni_rollout.diffusion.job import DiffusionJob
from omni_rollout.sampling.partial import PartialState
from omni_rollout.sampling.sample import Progress


def collect(run: Run, pixel_dtype: str, family_fields: dict[str, Any]) -> dict[str, Any]:
    """What the worker sends back: an `error`, the `progress` of an interrupted run, or the result."""
    progress, settings = run.sample.progress, run.job.settings
    if run.error is not None:
        return {"error": run.error}
    if not run.sample.finished:
        return {"progress": vars(progress.to("cpu"))}
    # NaN anywhere in a trajectory reaches its last latent.
    for what, tensor in (("latents", progress.latent), ("decoded pixels", run.pixels)):
        if tensor is not None and not tensor.isfinite().all():
            return {"error": f"the {what} hold NaN or infinite values: check the weights, the dtype and noise_level"}

    fields = dict(run.encoded[0])
    for name in run.encoded[0]:
        if "prompt_embeds" in name:
            fields[f"negative_{name}"] = run.encoded[1][name] if run.job.negative else None  # type: ignore[assignment]
    if progress.window_latents:
        fields["all_latents"] = torch.stack(progress.window_latents)
    if settings.output_type != "image" or not settings.has_window:
        fields["latents_clean"] = progress.latent
    result = {
        "output": progress.latent if run.pixels is None else _as_pixels(run.pixels, pixel_dtype),
        "log_probs": torch.stack(progress.log_probs) if settings.logprobs and progress.log_probs else None,
        "versions": progress.versions,
        "fields": fields | family_fields,
    }
    return tree_map_only(Tensor, Tensor.cpu, result)


def to_output(job: DiffusionJob, ticket: Ticket, result: dict[str, Any] | None, pixel_dtype: str) -> DiffusionOutput:
    """`result` is what `collect` gave, or None if the job never reached a worker."""
    if result is not None and "error" in result:
        raise EngineError(result["error"])
    # The worker's tensors are views of whole batches and caches, made in inference mode, which autograd refuses.
    result = tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), result or {})
    settings, preemptions = job.settings, job.resume.preemptions if job.resume else 0
    output = DiffusionOutput(
        torch.empty(0, dtype=torch.float32 if settings.output_type == "latent" else getattr(torch, pixel_dtype)),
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
            output.partial = PartialState(dict(output.settings), job.branch, job.prompt_key, progress, preemptions + 1)
        return output

    output.diffusion_output, output.log_probs = result["output"], result["log_probs"]
    fields, versions, plan = output.extra_fields, result["versions"], job.plan
    fields.update(result["fields"], first_policy_version=versions[0])
    fields["truncated"] = any(prompt.truncated for prompt in job.prompts)
    if "all_latents" in fields:
        fields["all_timesteps"] = torch.tensor([plan.steps[step].timestep for step in plan.window], dtype=torch.float32)
        fields["step_policy_versions"] = torch.tensor([versions[step] for step in plan.window])
    if settings.algorithm == "diffusion_nft":
        fields["train_timesteps"] = torch.tensor([step.timestep for step in plan.steps], dtype=torch.float32)
    return output


def _as_pixels(decoded: Tensor, dtype: str) -> Tensor:
    unit = decoded.float() / 2 + 0.5
    return to_uint8(unit) if dtype == "uint8" else unit.clamp(0, 1)
