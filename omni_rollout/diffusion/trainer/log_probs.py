"""The trainer's side: differentiable log-probs of a batch of outputs."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from omni_rollout.api.config import variant_for
from omni_rollout.api.outputs import SAMPLE_FIELDS, DiffusionOutput, transitions_of
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.trainer.trainer_pass import filled, predict_as_trainer
from omni_rollout.pipelines.family import Batch, Conditioning, Family, Prompt
from omni_rollout.pipelines.guidance import GuidanceBranch
from omni_rollout.pipelines.registry import open_family
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings, resolve_settings
from omni_rollout.sampling.transition import AnyTransition

_open_family = functools.lru_cache(8)(open_family)


def compute_log_probs(
    model: str | Path, transformer: nn.Module | Mapping[str, nn.Module], outputs: Sequence[DiffusionOutput], step: int
) -> Tensor:
    """Each output's log-prob of the `step`-th transition of its window, under `transformer`, with gradients.

    The outputs are one micro-batch: a forward pass, and another for the negative prompts. Only configs are read from
    the checkpoint `model`. For Wan 2.2, pass `{"transformer": ..., "transformer_2": ...}`.
    """
    modules = transformer if isinstance(transformer, Mapping) else {"transformer": transformer}
    _check_batch(fields := [output.extra_fields for output in outputs], step)
    family = copy.copy(_open_family(str(model), variant_for(outputs[0].settings)))
    family.dtype, family.device = fields[0]["prompt_embeds"].dtype, _device_of(next(iter(modules.values())))
    settings = [resolve_settings(output.settings, {}, family.settings_class) for output in outputs]
    if len({_pass_key(family, *pair) for pair in zip(settings, fields, strict=True)}) > 1:
        raise InputError("differ in size or guidance, so they cannot share a forward pass", "outputs")

    timesteps = torch.stack([own["all_timesteps"][step] for own in fields])
    transitions = [_transition(family, *pair) for pair in zip(settings, timesteps.tolist(), strict=True)]
    sides = zip(*map(transitions_of, fields), strict=True)
    before, after = (torch.stack([latents[step] for latents in side]).to(family.device) for side in sides)
    parts, log_probs = [family.transformer_at(timestep) for timestep in timesteps.tolist()], {}
    for part in sorted(set(parts)):
        if part not in modules:
            raise InputError(f"this step was taken by {part}: pass a dict of both transformers", "transformer")
        rows = [row for row, own in enumerate(parts) if own == part]
        # As in the engine, each transformer's pass has the whole micro-batch's shape.
        in_pass = filled(rows, len(outputs))
        inputs = family, modules[part], before[in_pass], timesteps[in_pass].to(family.device)
        velocities = _guided(*inputs, [fields[row] for row in in_pass], settings[0]).float()
        for row, velocity in zip(rows, velocities, strict=False):
            log_probs[row] = transitions[row].log_prob(after[row], transitions[row].mean(before[row], velocity))
    return torch.stack([log_probs[row] for row in range(len(outputs))])


def _check_batch(fields: Sequence[Mapping[str, Any]], step: int) -> None:
    if not fields:
        raise InputError("is empty", "outputs")
    for index, own in enumerate(fields):
        if "all_latents" not in own:
            raise InputError("has no trajectory: it was aborted, or sampled without one", f"outputs[{index}]")
        if not 0 <= step < (size := len(own["all_timesteps"])):
            raise InputError(f"{step} is outside the window of outputs[{index}], which has {size} step(s)", "step")


def _device_of(module: nn.Module) -> torch.device:
    """FSDP may keep parameters on the host until a pass needs them."""
    parameter: Any = next(module.parameters())
    mesh = getattr(parameter, "device_mesh", None)
    return torch.device(mesh.device_type) if mesh else getattr(module, "compute_device", parameter.device)


def _pass_key(family: Family, settings: SamplingSettings, fields: Mapping[str, Any]) -> str:
    guidance = settings.guidance_scale, settings.true_cfg_scale, fields.get("negative_prompt_embeds") is None
    sizes = settings.height, settings.width, settings.num_frames, family.padded_length(settings)
    return repr((guidance, sizes, fields.get("img_shapes"), settings.family_values))


def _transition(family: Family, settings: SamplingSettings, timestep: float) -> AnyTransition:
    if not settings.takes_noise:
        raise InputError("were sampled without noise, and have no log-probs", "outputs")
    schedule: Schedule = family.cached_schedule(settings)
    if timestep not in schedule.timesteps:
        raise InputError(f"has no timestep {timestep!r} in its schedule, so it did not make these outputs", "model")
    return schedule.transition(settings, schedule.timesteps.index(timestep))


def _guided(
    family: Family,
    transformer: nn.Module,
    latents: Tensor,
    timesteps: Tensor,
    fields: Sequence[Mapping[str, Any]],
    settings: SamplingSettings,
) -> Tensor:
    def velocities(branch: GuidanceBranch) -> Tensor:
        prefix = "negative_" if branch.is_negative else ""
        rows = [_conditioning(own, prefix, family.device) for own in fields]
        batch = replace(Batch.stack(rows, Prompt({}), fields[0]), change=branch.change)
        return predict_as_trainer(family, transformer, latents, timesteps, batch, settings)

    has_negative = fields[0].get("negative_prompt_embeds") is not None
    guidances = [family.guidance(settings, timestep, has_negative) for timestep in timesteps.tolist()]
    # Each branch that any row needs has a pass of the whole micro-batch's shape, in an order that all ranks share.
    answers = {branch: velocities(branch) for branch in dict.fromkeys(x for each in guidances for x in each.branches)}
    mixed = {
        each: family.mix([answers[branch] for branch in each.branches], list(latents), each, settings)
        for each in dict.fromkeys(guidances)
    }
    return torch.stack([mixed[guidance][row] for row, guidance in enumerate(guidances)])


def _conditioning(fields: Mapping[str, Any], prefix: str, device: torch.device) -> Conditioning:
    """What has no negative of its own, such as an input image, is the same in both branches."""
    names = (name for name, value in fields.items() if isinstance(value, Tensor) and value.ndim)
    wanted = (name for name in names if name not in SAMPLE_FIELDS and not name.startswith("negative_"))
    return {name: fields.get(prefix + name, fields[name]).to(device) for name in wanted}
