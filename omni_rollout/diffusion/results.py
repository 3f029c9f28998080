"""A run's end: as plain values on the worker, and then as the output that the caller gets."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omni_rollout.api.artifacts import PREVIEW
from omni_rollout.api.config import Options
from omni_rollout.api.engine import Ticket
from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.base.errors import EngineError
from omni_rollout.diffusion.job import DiffusionJob
from omni_rollout.diffusion.run import Run
from omni_rollout.pipelines.family import Family
from omni_rollout.sampling.partial import PartialState
from omni_rollout.sampling.plan import boundaries
from omni_rollout.sampling.sample import Progress


@torch.inference_mode(False)  # Autograd refuses tensors that were made in inference mode.
@torch.no_grad()
def collect(run: Run, family: Family) -> dict[str, Any]:
    """An `error`, the `progress` of an interrupted run, or the result. Its copies to the host are only begun."""
    progress, job, settings = run.sample.progress, run.job, run.job.settings
    if run.error is not None:
        return {"error": run.error}
    if not run.sample.finished:
        return {"progress": _own_copies(vars(progress))}
    fields = family.conditioning_fields(run.encoded[0], run.encoded[1] if job.negative else None)
    clean = family.clean_latent(progress.latent, run.encoded[0], settings)
    if settings.wants_latent:
        fields["latents_clean"] = clean
    if settings.output_type == "latent" and run.pixels is not None:
        fields[PREVIEW] = run.pixels
    fields = _own_copies(fields | run.extras | (run.response or {}) | family.extra_fields(job.prompt, settings))
    for name, latents in _trajectory(run).items() if progress.window_latents else ():
        fields[name] = torch.stack(latents).to("cpu", non_blocking=True)
    return {
        "output": _own_copy(clean if run.pixels is None or PREVIEW in fields else run.pixels),
        "log_probs": torch.stack(progress.log_probs).to("cpu", non_blocking=True) if progress.log_probs else None,
        "versions": progress.versions,
        "fields": fields,
        "last_latent": progress.latent.to("cpu", non_blocking=True),
        "are_pixels_finite": _own_copies(run.are_pixels_finite),
    }


def checked(result: dict[str, Any], fingerprint: str) -> dict[str, Any]:
    """What the worker sends back, once the copies that `collect` began have arrived."""
    if "error" in result:
        return result
    # NaN anywhere in a trajectory reaches its last latent.
    progress = result.get("progress")
    latent = progress["latent"] if progress else result.pop("last_latent")
    for what, values in {"latents": latent, "log-probs": (progress or result)["log_probs"]}.items():
        if not _is_finite(values):
            return {"error": f"the {what} hold NaN or infinite values: check the weights, the dtype and noise_level"}
    if (are_pixels_finite := result.pop("are_pixels_finite", None)) is not None and not are_pixels_finite:
        return {"error": "the decoded pixels hold NaN or infinite values: check the VAE's weights and the dtype"}
    for name, value in result.get("fields", {}).items():
        if name not in ("all_latents", "all_next_latents", "llm_all_log_probs") and not _is_finite(value):
            return {"error": f"{name} holds NaN or infinite values: check the frozen models' weights and the dtype"}
    return result | {"fingerprint": fingerprint}


def to_output(job: DiffusionJob, ticket: Ticket, result: dict[str, Any], options: Options) -> DiffusionOutput:
    """`result` is what `checked` gave, or empty if the job never reached a worker."""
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

    output.diffusion_output, output.log_probs = result["output"], result["log_probs"] if settings.logprobs else None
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


def _trajectory(run: Run) -> dict[str, list[Tensor]]:
    latents, window = run.sample.progress.window_latents, run.job.plan.window
    if not run.job.settings.pairs_latents:
        return {"all_latents": latents}
    at = dict(zip(boundaries(window), latents, strict=True))
    return {"all_latents": [at[step] for step in window], "all_next_latents": [at[step + 1] for step in window]}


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
