"""BAGEL, from text to image. Its prompt is a KV cache, and its timesteps are its sigmas."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from PIL.Image import Image
from pydantic import Field
from torch import Tensor, nn

from omni_rollout.base.devices import to_device
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.family import MAIN, Batch, Conditioning, Family, Prompt, TextInput, with_mask
from omni_rollout.pipelines.guidance import Guidance
from omni_rollout.pipelines.shared.schedules import shifted_sigmas
from omni_rollout.pipelines.shared.token_rows import id_tensor
from omni_rollout.pipelines.speedups.upsampling import fuse_upsampling
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import GuidanceScale, SamplingSettings

START, END = "<|im_start|>", "<|im_end|>"
SHIFT, PATCH = 3.0, 2
"""Its makers sample with this shift. The config's `timestep_shift` is the one of training."""
CACHE = "prompt_cache"


class BagelSettings(SamplingSettings):
    log_prob_has_constant = False
    num_inference_steps: Annotated[int, Field(ge=3, le=1000)] = 50
    """It counts the last sigma, so the model runs one time fewer."""
    cfg_text_scale: GuidanceScale = 4.0
    """Guidance by the text. Without a negative prompt, the other branch has no text."""
    cfg_img_scale: GuidanceScale = 1.0
    """Guidance by the input image. There is none, so that branch is the conditional one."""
    cfg_interval: tuple[float, float] = (0.0, 1.0)
    """Guidance is on for sigmas above the first value, and up to the second."""
    cfg_renorm_type: Literal["global", "channel", "text_channel"] = "global"
    """The guided velocity is cut to the conditional one's norm: `global`, `channel` or `text_channel`."""
    cfg_renorm_min: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The least factor of that."""

    @classmethod
    def steps_for(cls, sigmas: Sequence[float], given: Mapping[str, Any]) -> int:
        return len(sigmas) + 1

    @property
    def step_count(self) -> int:
        """The model counts the last sigma, 0, as a step."""
        return self.num_inference_steps - 1


class Bagel(Family):
    engine_transformer = "omni_rollout.pipelines.families.bagel.model.BagelTransformer"
    settings_class = BagelSettings
    defaults: ClassVar = {"max_sequence_length": 256}
    frozen_parts = ("vae",)
    has_flow_shift, shards = True, False
    # Its attention rounds to bfloat16, so padding would show in a float32 replay.

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.longest_side = self.config["max_latent_size"] * self.size_multiple

    @cached_property
    def tokenizer(self) -> Any:
        return self.checkpoint.load("tokenizer")

    def load_frozen(self, part: str) -> nn.Module:
        fuse_upsampling(vae := super().load_frozen(part))
        return vae

    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        start, end = self.tokenizer.convert_tokens_to_ids([START, END])
        return {MAIN: [start, *self.tokenizer.encode(text.strip(), add_special_tokens=False), end]}

    def text_inputs(self, settings: Any) -> dict[str, TextInput]:
        return {MAIN: TextInput("transformer", settings.max_sequence_length)}

    def check_prompt(self, prompt: Prompt, settings: Any, prefix: str = "") -> Prompt:
        """verl-omni sends a chat, and trains on the last user's text alone. A blank negative prompt is no text."""
        ids = super().check_prompt(prompt, settings.model_copy(update={"max_sequence_length": 2**31}), prefix).ids[MAIN]
        turns = self.tokenizer.decode(ids).split(START)[1:]
        if said := [
            turn.removeprefix("user").partition(END)[0] for turn in turns if turns[1:] and turn[:5] == "user\n"
        ]:
            ids = tuple(self.tokenize(said[-1])[MAIN])
        if prefix and ids == tuple(self.tokenize("")[MAIN]):
            return Prompt({MAIN: ()})
        return super().check_prompt(replace(prompt, ids={MAIN: ids}), settings, prefix)

    def default_negative(self) -> Prompt:
        return Prompt({MAIN: ()})

    def latent_shape(self, settings: Any) -> tuple[int, ...]:
        return self.tokens(settings), self.config["in_channels"]

    def schedule(self, settings: Any) -> Schedule:
        sigmas = shifted_sigmas(settings, settings.flow_shift or SHIFT).tolist()
        return Schedule(tuple(sigmas[:-1]), tuple(sigmas))

    def encode(self, prompt: Prompt, settings: Any) -> Conditioning:
        transformer = self.parts["transformer"]
        text = transformer.embed_tokens(id_tensor(self.device, prompt.ids[MAIN]).long())
        return with_mask(text[0], **({CACHE: transformer.prompt_cache(text)[0]} if self.in_engine else {}))

    def conditioning_fields(self, positive: Conditioning, negative: Conditioning | None) -> dict[str, Tensor | None]:
        return {name: x for name, x in super().conditioning_fields(positive, negative).items() if name != CACHE}

    def predict(self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: Any) -> Tensor:
        lengths, cache = to_device(list(batch.lengths), latents.device), batch[CACHE] if self.in_engine else None
        return transformer(
            latents,
            timesteps,
            batch["prompt_embeds"],
            lengths,
            self.grid(settings)[1],
            cache,
            len({*batch.lengths}) > 1,
        )

    def guidance_scale(self, settings: Any) -> float:
        return settings.cfg_text_scale

    def unread_guidance(self, settings: SamplingSettings) -> tuple[str, ...]:
        return ("guidance_scale", "true_cfg_scale")

    def guidance(self, settings: Any, timestep: float, has_negative: bool) -> Guidance:
        low, high = settings.cfg_interval
        return Guidance.cfg(settings.cfg_text_scale, has_negative and low < timestep <= high)

    def mix(self, velocities: Sequence[Tensor], latents: Sequence[Tensor], guidance: Guidance, settings: Any) -> Tensor:
        if len(velocities) == 1:
            return velocities[0]
        conditional, kind = velocities[0], settings.cfg_renorm_type

        def by_image(velocity: Tensor) -> Tensor:
            # With no input image, the branch that lacks it is the conditional one.
            return self.guide(velocity, conditional, settings.cfg_img_scale) if settings.cfg_img_scale > 1 else velocity

        def no_longer(velocity: Tensor) -> Tensor:
            lengths = [x.norm(dim=(1, 2) if kind == "global" else 2, keepdim=True) for x in (conditional, velocity)]
            return velocity * (lengths[0] / (lengths[1] + 1e-8)).clamp(settings.cfg_renorm_min, 1)

        by_text = self.guide(conditional, velocities[1], guidance.scale)
        return by_image(no_longer(by_text)) if kind == "text_channel" else no_longer(by_image(by_text))

    def decode(self, latents: Tensor, settings: Any) -> Tensor:
        (rows, columns), vae = self.grid(settings), self.parts["vae"]
        # A patch's channels come last, unlike FLUX's.
        patches = latents.view(len(latents), rows, columns, PATCH, PATCH, -1)
        grid = patches.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)
        return vae.decode((grid / vae.config.scaling_factor + vae.config.shift_factor).to(self.dtype))[0]
