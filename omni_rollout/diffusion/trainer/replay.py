"""The replay check: recompute a rollout's log-probs as a trainer would, with diffusers' own transformer."""

import logging
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni_rollout.api.config import variant_for
from omni_rollout.api.gaps import DIFFUSION_GAPS, tolerance_in
from omni_rollout.api.outputs import DiffusionOutput, Replay, transitions_of
from omni_rollout.api.request import Request
from omni_rollout.base.devices import default_device
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.trainer.trainer_pass import cast_whole, predict_as_trainer, predict_with_cast_inputs
from omni_rollout.pipelines.family import Batch, Conditioning, Prompt
from omni_rollout.pipelines.guidance import GuidanceBranch
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import read_prompts
from omni_rollout.sampling.noise import keyed_noise
from omni_rollout.sampling.plan import noise_key
from omni_rollout.sampling.settings import SamplingSettings, resolve_settings
from omni_rollout.sampling.transition import AnyTransition
from omni_rollout.weights.fingerprint import Fingerprint
from omni_rollout.weights.lora_file import LoraFile

logger = logging.getLogger(__name__)

EMBEDDING_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""The bound on the norm of a prompt embedding's error, over its own norm."""
VELOCITY_TOLERANCES = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""The same for a velocity. A deeper model or stronger guidance rounds more, and is held to its own rounding."""
TIMES_OWN_ROUNDING = 2.5


class _ReplayedStep(NamedTuple):
    log_prob: float
    velocity_error: float
    velocity_tolerance: float
    has_that_noise: bool


class ReplayCheck:
    """Holds a checkpoint's encoders and transformer, or a trainer's own `transformer` in its place."""

    def __init__(
        self,
        model: str | Path,
        *,
        transformer: nn.Module | None = None,
        dtype: torch.dtype | str = torch.float32,
        device: torch.device | str | None = None,
        architecture: str | None = None,
        text_encoder: nn.Module | None = None,
        lora: str | Path | LoraFile | None = None,
    ) -> None:
        self._family = family = open_family(model, architecture)
        precision: torch.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        if device is None and transformer is not None:
            device = next(transformer.parameters()).device
        place = torch.device(device or default_device())

        def make_transformer(part: str) -> nn.Module:
            if part == "transformer" and transformer is not None:
                return transformer
            return cast_whole(family.checkpoint.load(part, dtype=precision).to(place), precision)

        family.load(precision, place, make_transformer)
        if text_encoder is not None:
            if "text_encoder" not in family.trained_encoders:
                raise InputError(f"is frozen in {family.checkpoint.architecture}", "text_encoder")
            family.parts["text_encoder"] = text_encoder
        if lora is not None:
            LoraFile.open(lora).add_to(family.policies, family.checkpoint.architecture)
        self._last_encoded: tuple[Any, list[Conditioning]] | None = None

    @property
    def transformer(self) -> Any:
        """The diffusers module that replays. Change its weights to follow a trainer's."""
        return self._family.parts["transformer"]

    @property
    def transformers(self) -> dict[str, Any]:
        """By their names in the checkpoint. Wan 2.2 has two."""
        return self._family.transformers

    @property
    def policies(self) -> dict[str, Any]:
        """The transformers, and under dual GRPO the text encoder."""
        return self._family.policies

    @torch.no_grad()
    def __call__(self, output: DiffusionOutput, *, tolerance: float | None = None, **request: Any) -> Replay:
        """`request` is the keyword arguments that `generate` was given."""
        family, fields = self._family, output.extra_fields
        if output.log_probs is None or "all_latents" not in fields:
            raise InputError("has no log-probs or no trajectory: sample with logprobs and trajectory on", "output")
        if (variant := variant_for(output.settings)) not in (None, family.checkpoint.architecture):
            raise InputError(f"needs a ReplayCheck with architecture={variant!r}", "output")
        settings = resolve_settings(output.settings, {}, family.settings_class)
        prompt, negative = read_prompts(family, Request.of(request), settings, output.settings)
        encoded = self._encode([prompt] if negative is None else [prompt, negative], settings)
        schedule, timesteps = family.cached_schedule(settings), fields["all_timesteps"].tolist()
        sigmas = dict(zip(schedule.timesteps, schedule.sigmas, strict=False))
        tolerances = [
            _default_tolerance(family.dtype, sigmas.get(at, 1)) if tolerance is None else tolerance for at in timesteps
        ]
        if strays := [timestep for timestep in timesteps if timestep not in schedule.timesteps]:
            stray = f"schedule: timestep {strays[0]!r} is not in the scheduler's table for these settings"
            return Replay(timesteps, [float("inf")] * len(timesteps), tolerances, stray)

        # A trainer takes the stored embeddings, which a batch has rounded in its own way.
        if (embedding_fault := self._embedding_fault(encoded, fields)) is None:
            encoded = [
                _as_stored(named, fields, prefix) for named, prefix in zip(encoded, ("", "negative_"), strict=False)
            ]
        (before, after), steps = (side.to(family.device) for side in transitions_of(fields)), []
        for index, timestep in enumerate(timesteps):
            step = schedule.timesteps.index(timestep)
            transition = schedule.transition(settings, step)
            noise = keyed_noise(noise_key(settings.seed, step, fields.get("branch") or ()), before.shape[1:])
            predict = partial(self._velocity, timestep, prompt, encoded, settings, fields.get("exact_batch"))
            steps.append(self._replay_step(predict, transition, before[index], after[index], noise.to(family.device)))
        gaps = (torch.tensor([step.log_prob for step in steps]) - output.log_probs).abs().nan_to_num(math.inf).tolist()
        # Stored outputs without a fingerprint also lack a leaf's branch, without which its noise is not known.
        is_noise_known = "weights_fingerprint" in fields or all(step.has_that_noise for step in steps)
        errors = [step.velocity_error for step in steps if is_noise_known]
        bounds = [step.velocity_tolerance if tolerance is None else math.inf for step in steps if is_noise_known]

        same_weights, cause = self._compare_weights(fields.get("weights_fingerprint"))
        cause = cause or embedding_fault or family.response_fault(prompt, settings, fields)
        if cause is None and not all(map(operator.le, gaps + errors, tolerances + bounds)):
            suspects = "the settings or the arithmetic" if same_weights else "the weights or the settings"
            cause = f"prediction: the schedule and the embeddings agree, so {suspects} differ"
        return Replay(timesteps, gaps, tolerances, cause, errors, bounds, same_weights)

    def _replay_step(
        self,
        predict: Callable[[Tensor], Tensor],
        transition: AnyTransition,
        latent: Tensor,
        after: Tensor,
        noise: Tensor,
    ) -> "_ReplayedStep":
        velocity, dtype = predict(latent), self._family.dtype
        mean = transition.mean(latent, velocity)
        # What the mean and the noise leave unexplained is the velocity's error, but for float32's own rounding.
        unexplained = transition.as_velocity(after - transition.noised(mean, noise)).norm()
        rounding = 8 * torch.finfo().eps * transition.as_velocity(after).norm()
        error = ((unexplained - rounding).clamp(min=0) / velocity.norm()).nan_to_num(math.inf).item()
        bound = VELOCITY_TOLERANCES[dtype]
        if error > bound:
            # A nudge to the last bit of a few values makes every later layer round another way.
            nudged = predict(latent * (1 + torch.finfo(dtype).eps / 8 * noise))
            bound = max(bound, TIMES_OWN_ROUNDING * ((nudged - velocity).norm() / velocity.norm()).item())
        likeness = torch.cosine_similarity((after - mean).flatten(), noise.flatten(), dim=0).item()
        return _ReplayedStep(transition.log_prob(after, mean).item(), error, bound, likeness > 0.5)

    def _compare_weights(self, stored: str | None) -> tuple[bool | None, str | None]:
        """Whether they are the same, if that can be told, and the cause if they are not."""
        if stored is None:
            return None, None
        rollouts = Fingerprint.parse(stored)
        try:
            trainers = Fingerprint.of_modules(self.policies, getattr(torch, rollouts.dtype))
        except InputError as error:
            logger.warning("The weights were not compared, since this module cannot be pushed as it is: %s", error)
            return None, None
        if rollouts.may_be_merged_from(trainers):
            return None, None
        difference = rollouts.difference(trainers)
        return difference is None, difference and f"weights: {difference}"

    def _encode(self, prompts: list[Prompt], settings: SamplingSettings) -> list[Conditioning]:
        key = [prompt.key for prompt in prompts], self._family.encoder_settings(settings)
        # An encoder that is trained, as BAGEL's embeddings may be, can have changed since.
        is_frozen = bool(self._family.encoders)
        if self._last_encoded is None or self._last_encoded[0] != key or not is_frozen:
            self._last_encoded = key, [self._family.encode(prompt, settings) for prompt in prompts]
        return self._last_encoded[1]

    def _velocity(
        self,
        timestep: float,
        prompt: Prompt,
        encoded: list[Conditioning],
        settings: SamplingSettings,
        exact_batch: int | None,
        latent: Tensor,
    ) -> Tensor:
        """With the arithmetic of the mode that made the output."""
        family, rows = self._family, exact_batch or 1
        transformer = family.parts[family.transformer_at(timestep)]
        inputs = family.model_input(torch.stack([latent] * rows)), latent.new_full((rows,), timestep)

        def velocity(branch: GuidanceBranch) -> Tensor:
            batch = replace(Batch.stack([encoded[branch.is_negative]] * rows, prompt), change=branch.change)
            if exact_batch:
                return predict_as_trainer(family, transformer, *inputs, batch, settings)[:1]
            return predict_with_cast_inputs(family, transformer, *inputs, batch, settings).float()

        guidance = family.guidance(settings, timestep, len(encoded) == 2)
        return family.mix([*map(velocity, guidance.branches)], [latent], guidance, settings)[0].float()

    def _embedding_fault(self, encoded: list[Conditioning], fields: dict[str, Any]) -> str | None:
        if (fields.get("negative_prompt_embeds") is not None) != (len(encoded) == 2):
            return "prompt embeddings: only one of the rollout and the replay has a negative prompt"
        for name, ours in self._family.conditioning_fields(encoded[0], encoded[1] if encoded[1:] else None).items():
            if ours is None or (stored := fields.get(name)) is None:
                continue
            if stored.shape != ours.shape:
                return f"prompt embeddings: {name} has shape {tuple(stored.shape)}, not {tuple(ours.shape)}"
            error = (stored.float() - ours.float().cpu()).norm() / ours.float().norm().clamp(min=1e-12).cpu()
            if not error <= EMBEDDING_TOLERANCES[self._family.dtype]:
                return f"prompt embeddings: {name} differs by {error:.1%} from what the token ids give"
        return None


def _as_stored(encoded: Conditioning, fields: dict[str, Any], prefix: str) -> Conditioning:
    stored: dict[str, Any] = {name: fields.get(prefix + name, fields.get(name)) for name in encoded}
    return {name: own if stored[name] is None else stored[name].to(own) for name, own in encoded.items()}


def _default_tolerance(dtype: torch.dtype, sigma: float) -> float:
    """Half precision's rounding of a velocity moves a log-prob further as sigma falls."""
    tolerance = tolerance_in(DIFFUSION_GAPS, dtype)
    return tolerance if dtype == torch.float32 else tolerance / max(sigma, 1e-3)


def check_replay(
    model: str | Path,
    output: DiffusionOutput,
    *,
    transformer: nn.Module | None = None,
    tolerance: float | None = None,
    **request: Any,
) -> Replay:
    """Replay one output in the dtype that made it. This loads the checkpoint: for many, keep a `ReplayCheck`."""
    dtype = output.extra_fields.get("prompt_embeds", torch.empty(0)).dtype
    check = ReplayCheck(model, transformer=transformer, dtype=dtype, architecture=variant_for(output.settings))
    return check(output, tolerance=tolerance, **request)
