"""A run's end: as plain values on the worker, and then as the output that the caller gets."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omni_rollout.api.artifacts import PREVIEW
from omni_rollout.api.engine import Admission
from omni_rollout.api.options import Options
from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.base.errors import EngineError
from omni_rollout.diffusion.job import DiffusionJob
from omni_rollout.diffusion.loop.running_job import RunningJob
from omni_rollout.diffusion.outcomes import Failed, Finished, JobResult, Stopped
from omni_rollout.pipelines.family import Family
from omni_rollout.sampling.partial import PartialState
from omni_rollout.sampling.plan import boundaries
from omni_rollout.sampling.sample import Progress


@torch.inference_mode(False)  # Autograd refuses tensors that were made in inference mode.
@torch.no_grad()
def collect(run: RunningJob, family: Family) -> JobResult:
    """Its copies to the host are only begun."""
    progress, job, settings = run.sample.progress, run.job, run.job.settings
    if run.error is not None:
        return Failed(run.error)
    if not run.sample.finished:
        return Stopped(Progress(**_own_copies(vars(progress))))
    if not settings.makes_media:
        return Finished(torch.empty(0, device="cpu"), None, [job.policy_version], _own_copies(run.response))
    fields: dict[str, Any] = family.conditioning_fields(run.encoded[0], run.encoded[1] if job.negative else None)
    clean = family.clean_latent(progress.latent, run.encoded[0], settings)
    if settings.wants_latent:
        fields["latents_clean"] = clean
    if settings.output_type == "latent" and run.pixels is not None:
        fields[PREVIEW] = run.pixels
    fields |= run.extras | (run.response or {}) | family.extra_fields(job.prompt, settings)
    trajectory = _trajectory(run) if progress.window_latents else {}
    if settings.for_verl_omni:
        fields["media_kind"] = family.media[0]
        fields |= family.verl_omni_fields(fields | trajectory, job.plan.returned, settings)
        if settings.wants_latent:
            fields |= family.native_latents(clean, settings)
            # Its reward managers check that a latent response is the primary artifact.
            clean = fields.get("video_latent", clean)
    # A stack is a copy already.
    stacks = {name: stack.to("cpu", non_blocking=True) for name, stack in trajectory.items() if name not in fields}
    fields = _own_copies(fields) | stacks
    log_probs = dict(zip(job.plan.window, progress.log_probs, strict=False))
    returned = [log_probs[step] for step in job.plan.returned if log_probs]
    return Finished(
        output=_own_copy(clean if run.pixels is None or PREVIEW in fields else run.pixels),
        log_probs=torch.stack(returned).to("cpu", non_blocking=True) if returned else None,
        versions=progress.versions,
        fields=fields,
        last_latent=progress.latent.to("cpu", non_blocking=True),
        are_pixels_finite=_own_copies(run.are_pixels_finite),
    )


def checked(result: JobResult, fingerprint: str) -> JobResult:
    """What the worker sends back, once the copies that `collect` began have arrived."""
    if isinstance(result, Finished):
        # NaN anywhere in a trajectory reaches its last latent.
        fault = _steps_fault(result.last_latent, result.log_probs) or _output_fault(result)
        result = replace(result, last_latent=None, are_pixels_finite=None, fingerprint=fingerprint)
    elif isinstance(result, Stopped) and result.progress is not None:
        fault = _steps_fault(result.progress.latent, result.progress.log_probs)
    else:
        fault = None
    return Failed(fault) if fault else result


def to_output(
    job: DiffusionJob, admission: Admission, result: JobResult, options: Options, model_digest: str
) -> DiffusionOutput:
    if isinstance(result, Failed):
        raise EngineError(result.error)
    settings, preemptions = job.settings, job.resume.preemptions if job.resume else 0
    output = DiffusionOutput(
        torch.empty(
            0, dtype=torch.float32 if settings.output_type == "latent" else getattr(torch, options.pixel_dtype)
        ),
        num_preempted=preemptions,
        extra_fields={
            "global_steps": settings.global_steps if admission.global_steps is None else admission.global_steps,
            "policy_version": admission.policy_version,
        },
        request_id=admission.request_id,
        settings=settings.model_dump(),
    )
    if isinstance(result, Stopped):
        output.stop_reason, output.partial = "aborted", job.resume
        if (progress := result.progress) is not None and progress.versions:
            output.num_preempted += 1
            counts = output.num_preempted, len(progress.versions)
            partial = PartialState(dict(output.settings), job.branch, job.prompt_key, progress, *counts)
            output.partial = partial.sealed(model_digest)
        return output

    output.diffusion_output, output.log_probs = result.output, result.log_probs if settings.logprobs else None
    fields, versions, plan = output.extra_fields, result.versions, job.plan
    fields.update(result.fields, first_policy_version=versions[0])
    fields["truncated"] = any(prompt.truncated for prompt in job.prompts)
    # A sample that was resumed under other weights has no one fingerprint.
    is_of_one_version = {versions[step] for step in plan.window} <= {admission.policy_version}
    fields["weights_fingerprint"] = result.fingerprint if is_of_one_version else None
    if options.exact_batch:
        fields["exact_batch"] = options.exact_batch
    if job.branch:
        fields["branch"] = job.branch
    if "all_latents" in fields:
        timesteps = [plan.steps[step].timestep for step in plan.returned]
        fields.setdefault("all_timesteps", torch.tensor(timesteps, dtype=torch.float32))
        fields["step_policy_versions"] = torch.tensor([versions[step] for step in plan.returned])
    if settings.algorithm == "diffusion_nft":
        fields["train_timesteps"] = torch.tensor([step.timestep for step in plan.steps], dtype=torch.float32)
    return output


def _steps_fault(latent: Tensor | None, log_probs: Any) -> str | None:
    for what, values in {"latents": latent, "log-probs": log_probs}.items():
        if not _is_finite(values):
            return f"the {what} hold NaN or infinite values: check the weights, the dtype and noise_level"
    return None


def _output_fault(result: Finished) -> str | None:
    if result.are_pixels_finite is not None and not result.are_pixels_finite:
        return "the decoded pixels hold NaN or infinite values: check the VAE's weights and the dtype"
    for name, value in result.fields.items():
        if name not in ("all_latents", "all_next_latents", "llm_all_log_probs") and not _is_finite(value):
            return f"{name} holds NaN or infinite values: check the frozen models' weights and the dtype"
    return None


def _trajectory(run: RunningJob) -> dict[str, Tensor]:
    latents, plan, settings = run.sample.progress.window_latents, run.job.plan, run.job.settings
    if not settings.returns_pairs:
        return {"all_latents": torch.stack(latents)}
    at = dict(zip(boundaries(plan.window), latents, strict=True))
    return {
        "all_latents": torch.stack([at[step] for step in plan.returned]),
        "all_next_latents": torch.stack([at[step + 1] for step in plan.returned]),
    }


def _is_finite(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_finite, value))
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel():
        return True
    return all(map(math.isfinite, value.aminmax()))


def _own_copy(tensor: Tensor) -> Tensor:
    """On the host. The worker's tensors are views of whole batches, or belong to its caches."""
    return tensor.to("cpu", non_blocking=True, copy=True, memory_format=torch.contiguous_format)


def _own_copies(values: Any) -> Any:
    return tree_map_only(Tensor, _own_copy, values)
