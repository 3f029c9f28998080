"""One request's sampling settings."""

import secrets
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from omni_rollout.base.errors import InputError
from omni_rollout.base.validation import parse

MOST_NOISE, MOST_STEPS = 1e12, 1000
TRAINER_DEFAULTS = "trainer_defaults"
"""A key that lists, for other keys, the values at which they are passed over if the family does not know them."""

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
# verl-omni's recipes ask for pixels by diffusers' names too, and get a tensor by each.
PIXELS = ("pt", "np", "pil")
OutputType = Annotated[Literal["image", "latent", "both"], BeforeValidator(lambda x: "image" if x in PIXELS else x)]


def _falling_sigmas(sigmas: tuple[float, ...]) -> tuple[float, ...]:
    """Some makers list the last sigma, 0, and diffusers does not."""
    sigmas = sigmas[:-1] if sigmas[-1:] == (0,) else sigmas
    if not 2 <= len(sigmas) <= MOST_STEPS:
        raise ValueError(f"must have from 2 to {MOST_STEPS} values above 0")
    if not 0 < sigmas[-1] < sigmas[0] <= 1 or any(this <= following for this, following in pairwise(sigmas)):
        raise ValueError("must fall at every step, from 1 or less towards 0")
    return sigmas


Sigmas = Annotated[tuple[float, ...], AfterValidator(_falling_sigmas)]


class LoopSettings(BaseModel):
    """What the one loop reads, for every model. docs/reference/sampling.md describes each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    log_prob_has_constant: ClassVar[bool] = True
    """Whether a log-prob has the Gaussian's normalising term, which BAGEL's trainers leave out."""

    height: Positive = 1024
    """In pixels. A size that the model cannot make is refused, and never rounded."""
    width: Positive = 1024
    """The same."""
    num_frames: Positive = 1
    """Each video model rounds it to what its VAE makes."""
    num_inference_steps: Annotated[int, Field(ge=2, le=MOST_STEPS)] = 50
    """From 2 to 1,000."""
    sigmas: Sigmas | None = None
    """One for each step, in place of evenly spaced ones, as a distilled model needs. They decide
    `num_inference_steps`. As in diffusers, the checkpoint's shift is applied to them."""
    flow_shift: Shift | None = None
    """Each sigma s becomes shift * s / (1 + (shift - 1) s), in place of the checkpoint's shift. verl-omni's trainers
    build their own tables, so leave it unset there."""
    output_type: OutputType = "image"
    """`image` (or `pt`, `np`, `pil`), `latent`, or `both`: the image, with `latents_clean` among the extra fields."""
    requested_outputs: tuple[ArtifactName, ...] | None = None
    """Names of `artifacts` to return: `image_preview`, `image_latent`, `video_preview`, `video_latent`, `audio` and
    `audio_latent`."""
    true_cfg_scale: GuidanceScale = 1.0
    """The CFG scale of Qwen-Image and FLUX.1, up to 100. CFG is on above 1. Without a negative prompt they sample
    unguided, and `output.settings` says 1."""
    guidance_scale: GuidanceScale = 1.0
    """That of the other families, and FLUX.1's distilled guidance. Their negative prompt is empty by default."""
    max_sequence_length: Positive = 512
    """The most tokens of a prompt, without Qwen's template; for SD3 256, and for LTX-2 1,024. Families that pad to
    it take up to 4,096. No prompt may pass 8,192."""
    truncate_prompt: bool = False
    """Cut a longer prompt, keeping its closing tokens, instead of refusing it. `extra_fields["truncated"]` says
    when."""

    algorithm: Algorithm = "flow_grpo"
    """Also `dance_grpo`, `mix_grpo`, `dual_grpo`, `diffusion_nft` and `dpo`. The last two take no noise, and return
    `latents_clean` instead of a trajectory."""
    noise_level: Scale = 0.7
    """0, or from 1e-12 to 1e12. Wan's is 1.2, and LTX-2's 0.8."""
    sde_type: SdeType = "sde"
    """Also `dance_sde`, which is Wan's, and `cps`, which is LTX-2's."""
    sde_window_size: Positive | None = None
    """How many steps take noise and are recorded. By default all but the last do."""
    sde_window_range: tuple[Natural, Natural] = (0, 5)
    """The steps among which the window lies."""
    sample_strategy: Literal["random", "progressive"] = "random"
    """MixGRPO's window is `random` or `progressive`."""
    iters_per_group: Positive = 1
    """The training steps for which a progressive window stays in place."""
    sde_window_seed: Whole = 0
    """The seed of MixGRPO's and LTX-2's window."""
    timestep_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """Return only this share of the window's steps, drawn for each sample, in random order and as pairs of latents."""
    logprobs: bool = False
    """Return log-probs. It needs `noise_level` above 0."""
    trajectory: bool = True
    """False leaves out `all_latents` and `all_timesteps`, as for validation."""

    seed: Seed = Field(default_factory=lambda: secrets.randbits(63))
    """Random by default. `output.settings` has the one that was used."""
    global_steps: Annotated[int, Field(gt=-(2**63), lt=2**63)] = 0
    """The training step. By default it is what `set_global_steps` set."""
    share_start: bool = False
    """A group shares its first latent and its window. It is on for `dance_grpo` and Wan, if any step takes noise."""
    group_seed: Seed | None = None
    """Tells groups apart under `share_start`, in place of `global_steps`."""
    tail_steps: Positive | None = None
    """Take the steps after the window in so many longer ones."""
    guide_tail: bool = True
    """False drops CFG from the steps after the window."""
    for_verl_omni: bool = False
    """Follow the conventions of verl-omni's trainers after a1139ba. verl's replica sets it beside such a trainer."""

    @classmethod
    def steps_for(cls, sigmas: Sequence[float], given: Mapping[str, Any]) -> int:
        """The `num_inference_steps` with which the model runs once for each of these."""
        return len(sigmas)

    @property
    def step_count(self) -> int:
        """How often the model runs."""
        return self.num_inference_steps

    @property
    def makes_media(self) -> bool:
        """False for a request that only asks for the encoder's response."""
        return True

    @property
    def wants_response(self) -> bool:
        """Whether the family's `respond` is called."""
        return False

    @property
    def returns_pairs(self) -> bool:
        """Whether a trajectory is `all_latents` before each step and `all_next_latents` after it, as gaps need."""
        return self.timestep_fraction is not None

    def own_window(self, steps: range, size: int) -> Sequence[int] | None:
        """For a family whose trainer has a rule of its own: `size` of these steps, in rising order."""
        return None

    @property
    def wants_pixels(self) -> bool:
        """Whether the last latent is decoded."""
        is_named = any(not name.endswith("_latent") for name in self.requested_outputs or ())
        return self.makes_media and (self.output_type != "latent" or is_named)

    @property
    def wants_latent(self) -> bool:
        """Whether the output has `latents_clean`."""
        is_named = any(name.endswith("_latent") for name in self.requested_outputs or ())
        return self.output_type != "image" or not self.has_window or is_named

    @property
    def has_window(self) -> bool:
        """DiffusionNFT and DPO learn from the clean latent, and sample without noise."""
        return self.makes_media and self.algorithm not in ("diffusion_nft", "dpo")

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
    """An input of LTX-2. For Wan it only times the report's videos."""
    # Trainers send these to every model. A family that reads one declares it again, with its type and limits.
    aspect_ratio: Any = None
    """MiniMax-H3's canvas, where `height` and `width` are not given."""
    video_flow_shift: Any = 12.0
    """The shift of MiniMax-H3's video: by default, its scheduler's."""
    sde_contiguous: Any = True
    """False lets LTX-2's window have gaps."""
    whole_timesteps: Any = False
    """Give Wan's transformer truncated timesteps, as verl-omni's trainer does."""
    reference_image_short_edge: Any = None
    """The size of MiniMax-H3's reference images: a multiple of 32, and by default the checkpoint's 2,048."""
    condition_pixels: Any = 1024 * 1024
    """The area to which Qwen-Image-Edit and FLUX.2 klein resize an input image."""

    @property
    def family_values(self) -> dict[str, Any]:
        """The keys that only a family reads."""
        return {key: value for key, value in vars(self).items() if key not in _LOOP_KEYS}


class _GivenSigmas(BaseModel, allow_inf_nan=False):
    sigmas: Sigmas


class _TrainerDefaults(BaseModel):
    trainer_defaults: dict[str, list[Any]] = {}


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
    idle = parse(_TrainerDefaults, given).trainer_defaults if TRAINER_DEFAULTS in given else {}
    given = {key: value for key, value in given.items() if key in kind.model_fields or value not in idle.get(key, ())}
    given.pop(TRAINER_DEFAULTS, None)
    defaults = {**family_defaults, **({"share_start": True} if given.get("algorithm") == "dance_grpo" else {})}
    filled = {key: value for key, value in defaults.items() if given.get(key) is None}
    values = given | filled
    if values.get("sigmas") is not None:
        values["num_inference_steps"] = kind.steps_for(parse(_GivenSigmas, values).sigmas, values)
    settings = parse(kind, values)
    if "share_start" in filled and not settings.takes_noise:
        # The group would be one sample, many times over.
        return settings.model_copy(update={"share_start": False})
    return settings
