"""One request's sampling settings."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from omni_rollout.base.errors import InputError
from omni_rollout.base.validation import parse

MOST_NOISE = 1e12

Algorithm = Literal["flow_grpo", "dance_grpo", "mix_grpo", "dual_grpo", "diffusion_nft", "dpo"]
ArtifactName = Literal["image_preview", "image_latent", "video_preview", "video_latent", "audio", "audio_latent"]
SdeType = Literal["sde", "cps", "dance_sde"]
Positive = Annotated[int, Field(gt=0, lt=2**63)]
Natural = Annotated[int, Field(ge=0, lt=2**63)]
Whole = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]
Scale = Annotated[float, Field(ge=0)]
GuidanceScale = Annotated[float, Field(ge=0, le=100)]
Shift = Annotated[float, Field(ge=0.01, le=100)]
# verl-omni's video recipes ask for pixels by diffusers' name for a tensor.
OutputType = Annotated[Literal["image", "latent", "both"], BeforeValidator(lambda x: "image" if x == "pt" else x)]


class LoopSettings(BaseModel):
    """What the one loop reads, for every model. docs/sampling.md describes each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    pairs_latents: ClassVar[bool] = False
    """Whether a trajectory is `all_latents` before each step and `all_next_latents` after it, as gaps need."""
    log_prob_has_constant: ClassVar[bool] = True
    """Whether a log-prob has the Gaussian's normalising term, which BAGEL's trainers leave out."""

    height: Positive = 1024
    width: Positive = 1024
    num_frames: Positive = 1
    num_inference_steps: Annotated[int, Field(ge=2, le=1000)] = 50
    flow_shift: Shift | None = None
    output_type: OutputType = "image"
    requested_outputs: tuple[ArtifactName, ...] | None = None
    true_cfg_scale: GuidanceScale = 1.0
    guidance_scale: GuidanceScale = 1.0
    max_sequence_length: Positive = 512
    truncate_prompt: bool = False

    algorithm: Algorithm = "flow_grpo"
    noise_level: Scale = 0.7
    sde_type: SdeType = "sde"
    sde_window_size: Positive | None = None
    sde_window_range: tuple[Natural, Natural] = (0, 5)
    sample_strategy: Literal["random", "progressive"] = "random"
    iters_per_group: Positive = 1
    sde_window_seed: Whole = 0
    logprobs: bool = False
    trajectory: bool = True

    seed: Seed = Field(default_factory=lambda: secrets.randbits(63))
    global_steps: Annotated[int, Field(gt=-(2**63), lt=2**63)] = 0
    share_start: bool = False
    group_seed: Seed | None = None
    tail_steps: Positive | None = None
    guide_tail: bool = True

    @property
    def step_count(self) -> int:
        return self.num_inference_steps

    def own_window(self, steps: range, size: int) -> Sequence[int] | None:
        """For a family whose trainer has a rule of its own: `size` of these steps, in rising order."""
        return None

    @property
    def wants_pixels(self) -> bool:
        return self.output_type != "latent" or any(not x.endswith("_latent") for x in self.requested_outputs or ())

    @property
    def wants_latent(self) -> bool:
        is_named = any(name.endswith("_latent") for name in self.requested_outputs or ())
        return self.output_type != "image" or not self.has_window or is_named

    @property
    def has_window(self) -> bool:
        """DiffusionNFT and DPO learn from the clean latent, and sample without noise."""
        return self.algorithm not in ("diffusion_nft", "dpo")

    @property
    def takes_noise(self) -> bool:
        """Whether any step does. If none does, the first latent alone decides the sample."""
        return self.has_window and self.noise_level > 0

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.has_window:
            return self
        if self.logprobs and self.noise_level == 0:
            raise InputError("must be above 0 with logprobs, since a step without noise has no density", "noise_level")
        if self.noise_level and not 1 / MOST_NOISE <= self.noise_level <= MOST_NOISE:
            message = f"must be 0, or from {1 / MOST_NOISE:g} to {MOST_NOISE:g}, within which a step fits in float32"
            raise InputError(f"{message} (got {self.noise_level})", "noise_level")
        if self.sde_type == "cps" and self.noise_level >= 2:
            raise InputError("must be below 2 for cps, whose deviation is sin(noise_level * pi / 2)", "noise_level")
        if self.takes_noise and self.sde_window_size is not None:
            low, high = self.sde_window_range
            if high > self.step_count:
                raise InputError(
                    f"[{low}, {high}) passes the last step of num_inference_steps={self.num_inference_steps}",
                    "sde_window_range",
                )
            if low + self.sde_window_size > high:
                raise InputError(
                    f"{self.sde_window_size} does not fit in sde_window_range [{low}, {high})", "sde_window_size"
                )
        return self


class SamplingSettings(LoopSettings):
    """A family subclasses this to declare keys of its own."""

    frame_rate: Annotated[float, Field(ge=0.01, le=10_000)] = 24.0
    # Trainers send these to every model. A family that reads one declares it again, with its type and limits.
    aspect_ratio: Any = None
    video_flow_shift: Any = 12.0
    sde_contiguous: Any = True
    whole_timesteps: Any = False
    reference_image_short_edge: Any = None
    condition_pixels: Any = 1024 * 1024

    @property
    def family_values(self) -> dict[str, Any]:
        """The keys that only a family reads."""
        return {key: value for key, value in vars(self).items() if key not in _LOOP_KEYS}


_LOOP_KEYS = frozenset(LoopSettings.model_fields)
_OFF_WHEN_NONE = {name for name, field in SamplingSettings.model_fields.items() if field.default is None}
_OFF_WHEN_NONE.remove("flow_shift")


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. Their None leaves a key as it was, unless None is that setting's way to say off."""
    merged: dict[str, Any] = {}
    for layer in layers:
        merged |= {key: value for key, value in layer.items() if value is not None or key in _OFF_WHEN_NONE}
    return merged


def resolve_settings(
    given: Mapping[str, Any], family_defaults: Mapping[str, Any], kind: type[SamplingSettings] = SamplingSettings
) -> SamplingSettings:
    """Fill the keys that are absent or None from the algorithm's defaults, then the family's."""
    defaults = {**family_defaults, **({"share_start": True} if given.get("algorithm") == "dance_grpo" else {})}
    filled = {key: value for key, value in defaults.items() if given.get(key) is None}
    settings = parse(kind, {**given, **filled})
    if "share_start" in filled and not settings.takes_noise:
        # The group would be one sample, many times over.
        return settings.model_copy(update={"share_start": False})
    return settings
