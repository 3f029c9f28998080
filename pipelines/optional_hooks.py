"""What a family may change. Each default suits a text-to-image model with plain CFG."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor, nn

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.guidance import Guidance
from omni_rollout.pipelines.hooks import RequiredHooks
from omni_rollout.pipelines.inputs import Conditioning, Prompt
from omni_rollout.pipelines.sequence_split import SequenceSplit
from omni_rollout.sampling.settings import SamplingSettings
from omni_rollout.sampling.transition import guide


class OptionalHooks(RequiredHooks):
    settings_class: ClassVar[type[SamplingSettings]] = SamplingSettings
    """A subclass of it adds the family's own keys."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    transformer_parts: ClassVar[tuple[str, ...]] = ("transformer",)
    frozen_parts: ClassVar[tuple[str, ...]] = ("text_encoder", "vae")
    trained_encoders: ClassVar[tuple[str, ...]] = ()
    """Those of `frozen_parts` that take updates after all, and `respond`."""
    shards = True
    """Whether its transformer has tensor parallelism."""
    needs_images = False
    """Set where a request may have no image only if it has other media."""
    media: ClassVar[tuple[str, ...]] = ("image",)
    """What it makes."""
    image_counts = range(1)
    size_multiple = 16
    longest_side = 8192
    has_flow_shift = False
    """Whether `schedule` reads that setting."""
    has_empty_negative = False
    """Whether an empty text stands for a missing negative prompt, as in its diffusers pipeline."""
    in_engine = False
    """True when the transformers are vllm-omni's, and false when they are diffusers'."""
    encoders_device: torch.device | None = None
    """Where `load` leaves the encoders, if not on the device. On `meta`, their weights are not read."""
    whole_on_each_rank: ClassVar[str | None] = None
    """Matches the linear layers in the blocks that tensor parallelism does not shard."""

    checkpoint: Checkpoint
    dtype: torch.dtype

    # Loading

    def load_frozen(self, part: str) -> nn.Module:
        """Load one of `frozen_parts`."""
        return self.checkpoint.load(part, dtype=self.dtype_of(part))

    def dtype_of(self, part: str) -> torch.dtype:
        """A frozen part runs in the precision that its makers use."""
        return self.dtype

    def is_encoder(self, part: str) -> bool:
        """Whether only `encode` uses this frozen part."""
        return part.startswith("text_encoder")

    def speed_up(self, transformer: Any) -> None:
        """Changes to one of the engine's transformers that change no output."""

    def sequence_split(self) -> SequenceSplit | None:
        """Without one, the family has no sequence parallelism."""
        return None

    # Requests

    def defaults_for(self, images: Sequence[Image]) -> Mapping[str, Any]:
        """The settings of a request with these input images, where it gives none."""
        return self.defaults

    def tokenize_negative(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        """As `tokenize`, for a negative prompt."""
        return self.tokenize(text, images)

    def default_negative(self) -> Prompt | None:
        """For a request that is guided and has no negative prompt. With None, it is sampled without guidance."""
        return None

    def recording_rates(self) -> tuple[float, int] | None:
        """The frames and the samples in a second at which it reads `video_data` and `audio_data`, if it does."""
        return None

    def check_frames(self, settings: SamplingSettings) -> SamplingSettings:
        """Refuse or round `num_frames`."""
        if settings.num_frames != 1:
            raise InputError(f"{self.checkpoint.architecture} makes still images, so it must be 1", "num_frames")
        return settings

    def log_shift(self, config: Any, tokens: int, steps: int) -> float:
        """For a scheduler whose shift grows with the latent's length."""
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        return tokens * slope + (config.base_shift - slope * config.base_image_seq_len)

    # Encoding

    def encode_batch(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> list[Conditioning]:
        """As `encode` of each, in tensors that own their memory."""
        return [self.encode(prompt, settings) for prompt in prompts]

    def encoder_settings(self, settings: SamplingSettings) -> Hashable:
        """Whatever `encode` reads beside the prompt. It is part of the key that encodings are cached under."""
        return settings.max_sequence_length, repr(settings.family_values)

    @classmethod
    def padded_length(cls, settings: SamplingSettings) -> int:
        """The length to which a prompt's embeddings are padded, or 0 if they are not."""
        return 0

    # Forward passes

    def transformer_at(self, timestep: float) -> str:
        """Which of `transformer_parts` takes the step at this timestep."""
        return "transformer"

    def model_input(self, latents: Tensor) -> Tensor:
        """Latents in the dtype that `predict` takes."""
        return latents.to(self.dtype)

    def model_settings(self, prompt: Prompt, settings: SamplingSettings) -> Hashable:
        """Whatever `predict` reads beside its tensors. Rows share a forward pass only if they agree on it."""
        sizes = settings.height, settings.width, settings.num_frames, settings.max_sequence_length
        return sizes, repr(settings.family_values)

    def sequence_length(self, conditioning: Conditioning, settings: SamplingSettings) -> int:
        """The tokens of one row of a forward pass."""
        return self.tokens(settings) + len(conditioning["prompt_embeds"])

    def tokens(self, settings: SamplingSettings) -> int:
        """The latent's length, as the transformer sees it."""
        return math.prod(self.grid(settings))

    def grid(self, settings: SamplingSettings) -> tuple[int, int]:
        """The rows and columns of tokens in a frame."""
        return settings.height // self.size_multiple, settings.width // self.size_multiple

    # Guidance

    def guidance_scale(self, settings: SamplingSettings) -> float:
        """The weight of guidance by a negative prompt, which is on above 1."""
        return settings.guidance_scale

    def unread_guidance(self, settings: SamplingSettings) -> tuple[str, ...]:
        """Those of `guidance_scale` and `true_cfg_scale` that have no effect, and are refused above 1."""
        return ()

    def guide(self, conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
        """One sample's velocity under CFG."""
        return guide(conditional, unconditional, scale)

    def guidance(self, settings: SamplingSettings, timestep: float, has_negative: bool) -> Guidance:
        """The branches of the step at this timestep. By default, CFG."""
        return Guidance.cfg(self.guidance_scale(settings), has_negative)

    def mix(
        self, velocities: Sequence[Tensor], latents: Sequence[Tensor], guidance: Guidance, settings: SamplingSettings
    ) -> Tensor:
        """One velocity for each of `latents`, from a batch of them for each branch. By default, `guide` for each."""
        if len(velocities) == 1:
            return velocities[0]
        return torch.vmap(self.guide, (0, 0, None))(velocities[0], velocities[1], guidance.scale)

    # Outputs

    def clean_latent(self, latent: Tensor, conditioning: Conditioning, settings: SamplingSettings) -> Tensor:
        """What `decode` and a trainer get of a sample's last latent."""
        return latent

    def decode_extras(self, latents: Tensor, settings: SamplingSettings) -> dict[str, Tensor]:
        """What else the same batch decodes to, such as an audio track. Each row joins its sample's extra fields."""
        return {}

    def conditioning_fields(self, positive: Conditioning, negative: Conditioning | None) -> dict[str, Tensor | None]:
        """What a trainer gets of the two encodings. The negative one is None without guidance."""
        embeddings = [name for name in positive if "prompt_embeds" in name]
        return {**positive, **{f"negative_{name}": negative[name] if negative else None for name in embeddings}}

    def extra_fields(self, prompt: Prompt, settings: SamplingSettings) -> dict[str, Any]:
        """What a trainer needs beside the conditioning."""
        return {}

    def verl_omni_fields(
        self, fields: Mapping[str, Any], steps: Sequence[int], settings: SamplingSettings
    ) -> dict[str, Any]:
        """Under `for_verl_omni`: what its trainer reads beside `fields`, or in their place. `steps` are returned."""
        return {}

    def native_latents(self, clean: Tensor, settings: SamplingSettings) -> dict[str, Tensor]:
        """Under `for_verl_omni`, for a latent that joins video and sound: `video_latent` and `audio_latent` apart."""
        return {}

    def respond(self, prompts: Sequence[Prompt], settings: Sequence[SamplingSettings]) -> list[dict[str, Any]]:
        """With `trained_encoders`: more extra fields for each finished sample. All have the same family's keys."""
        return [{} for _ in prompts]

    def response_fault(self, prompt: Prompt, settings: SamplingSettings, fields: Mapping[str, Any]) -> str | None:
        """For the replay check: why `respond` would not give these fields."""
        return None
