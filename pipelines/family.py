"""What a model family supplies. The loop, the maths and the batching are the same for all."""

import abc
import hashlib
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from cachetools import LRUCache
from diffusers import FlowMatchEulerDiscreteScheduler
from PIL.Image import Image
from torch import Tensor, nn

from omni_rollout.base.devices import to_device
from omni_rollout.base.errors import InputError
from omni_rollout.base.token_ids import check_vocabulary
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.guidance import Guidance
from omni_rollout.pipelines.sequence_split import SequenceSplit
from omni_rollout.sampling.limits import checked_schedule
from omni_rollout.sampling.noise import key_of
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings, resolve_settings
from omni_rollout.sampling.transition import guide

Conditioning = dict[str, Tensor]
"""An encoded prompt, under the names that a trainer gets. `prompt_embeds` and its mask are always there."""

MAIN = "prompt_ids"
MAX_PADDED_LENGTH = 4096
MAX_PROMPT_TOKENS = 8192
ANY_SAMPLE = {"seed": 0, "group_seed": 0}
_SCHEDULES_LOCK = threading.Lock()


@dataclass(frozen=True)
class Prompt:
    ids: Mapping[str, tuple[int, ...]]
    """Token ids under MAIN, and under each key of `extra_prompt_ids`."""
    images: Sequence[Image] = ()
    truncated: bool = False
    videos: Sequence[np.ndarray] = ()
    sounds: Sequence[np.ndarray] = ()
    """THWC frames, and samples by channels, at the family's `recording_rates`."""

    @cached_property
    def image_digests(self) -> list[tuple[tuple[int, int], bytes]]:
        return [(image.size, hashlib.blake2b(image.tobytes()).digest()) for image in self.images]

    @cached_property
    def recording_digests(self) -> list[tuple[tuple[int, ...], bytes]]:
        return [(x.shape, hashlib.blake2b(x.tobytes()).digest()) for x in (*self.videos, *self.sounds)]

    @cached_property
    def key(self) -> int:
        return key_of(sorted(self.ids.items()), self.image_digests, *self.recording_digests)


@dataclass(frozen=True)
class TextInput:
    """The limits on one sequence of token ids."""

    encoder: str
    longest: int
    shortest: int = 1
    ending: int = 1
    """Closing tokens that truncation keeps."""
    optional: bool = False


class Family(abc.ABC):
    """Making one reads configs only. `encode`, `predict` and `decode` need `load` first."""

    engine_transformer: ClassVar[str]
    """vllm-omni's transformer class, as a dotted path."""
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
    masks_padding = True
    """Whether rows of unlike `sequence_length` may share a forward pass."""
    has_flow_shift = False
    """Whether `schedule` reads that setting."""
    in_engine = False
    """True when the transformers are vllm-omni's, and false when they are diffusers'."""
    encoders_home: torch.device | None = None
    """Where `load` leaves the encoders, if not on the device. On `meta`, their weights are not read."""
    whole_on_each_rank: ClassVar[str | None] = None
    """Matches the linear layers in the blocks that tensor parallelism does not shard."""

    def __init_subclass__(cls) -> None:
        # A family with its own `encode` must not get its parent's way of encoding many.
        if "encode" in vars(cls) and "encode_batch" not in vars(cls):
            cls.encode_batch = Family.encode_batch  # type: ignore[method-assign]

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config("transformer")
        self.parts: dict[str, Any] = {}
        self.dtype, self.device = torch.float32, torch.get_default_device()
        self._vocabularies: dict[str, int] = {}
        self._schedules: LRUCache[str, Schedule] = LRUCache(256)
        self._conditions: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()

    def load(self, dtype: torch.dtype, device: torch.device, make_transformer: Callable[[str], nn.Module]) -> None:
        self.dtype, self.device = dtype, device
        for part in filter(self.checkpoint.has, self.frozen_parts):
            home = (self.encoders_home if self.is_encoder(part) else None) or device
            # Loaded straight onto a GPU, they would be allocated by the loader's threads, outside what sleep frees.
            with torch.device("cpu"), self.checkpoint.without_weights(home.type == "meta"):
                module = self.load_frozen(part)
            self.parts[part] = module.to(home).eval().requires_grad_(False)
        for part in filter(self.checkpoint.has, self.transformer_parts):
            self.parts[part] = make_transformer(part)

    @property
    def transformers(self) -> dict[str, Any]:
        """The loaded ones, by their names in the checkpoint."""
        return {part: self.parts[part] for part in self.transformer_parts if part in self.parts}

    @property
    def policies(self) -> dict[str, Any]:
        """All that takes updates."""
        return self.transformers | {part: self.parts[part] for part in self.trained_encoders}

    @property
    def encoders(self) -> dict[str, Any]:
        return {part: module for part, module in self.parts.items() if self.is_encoder(part)}

    def is_encoder(self, part: str) -> bool:
        """Whether only `encode` uses this frozen part."""
        return part.startswith("text_encoder")

    def sequence_split(self) -> SequenceSplit | None:
        """Without one, the family has no sequence parallelism."""
        return None

    def load_frozen(self, part: str) -> nn.Module:
        return self.checkpoint.load(part, dtype=self.dtype_of(part))

    def dtype_of(self, part: str) -> torch.dtype:
        """A frozen part runs in the precision that its makers use."""
        return self.dtype

    def speed_up(self, transformer: Any) -> None:  # noqa: B027
        """Changes to one of the engine's transformers that change no output."""

    @abc.abstractmethod
    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        """`prompt_ids`, and `extra_prompt_ids` if the family reads them, as a trainer would send them."""

    @abc.abstractmethod
    def text_inputs(self, settings: SamplingSettings) -> dict[str, TextInput]:
        """The sequences of token ids that `encode` reads."""

    @abc.abstractmethod
    def latent_shape(self, settings: SamplingSettings) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def schedule(self, settings: SamplingSettings) -> Schedule: ...

    @abc.abstractmethod
    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        """No batch axis."""

    def encode_batch(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> list[Conditioning]:
        """As `encode` of each, in tensors that own their memory."""
        return [self.encode(prompt, settings) for prompt in prompts]

    @abc.abstractmethod
    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: "Batch", settings: SamplingSettings
    ) -> Tensor:
        """The velocity of each row. Timesteps are float32, from 0 to 1000; latents are in the model's dtype."""

    @abc.abstractmethod
    def decode(self, latents: Tensor, settings: SamplingSettings) -> Tensor | Iterator[Tensor]:
        """A batch of float32 latents as pixels in [-1, 1]: each CHW, or TCHW for video, which may come in chunks."""

    def model_input(self, latents: Tensor) -> Tensor:
        """Latents in the dtype that `predict` takes."""
        return latents.to(self.dtype)

    def clean_latent(self, latent: Tensor, conditioning: Conditioning, settings: SamplingSettings) -> Tensor:
        """What `decode` and a trainer get of a sample's last latent."""
        return latent

    def shared_condition(self, prompt: Prompt, settings: SamplingSettings, make: Callable[[], Tensor]) -> Tensor:
        """A prompt and its negative have the same images. Their encoding is kept only while something holds it."""
        key = *prompt.image_digests, self.encoder_settings(settings)
        if (condition := self._conditions.get(key)) is None:
            condition = self._conditions[key] = make()
        return condition

    def decode_extras(self, latents: Tensor, settings: SamplingSettings) -> dict[str, Tensor]:
        """What else the same batch decodes to, such as an audio track. Each row joins its sample's extra fields."""
        return {}

    def read_settings(self, given: Mapping[str, Any], images: Sequence[Image] = ()) -> SamplingSettings:
        return self.check_settings(resolve_settings(given, self.defaults_for(images), self.settings_class))

    def defaults_for(self, images: Sequence[Image]) -> Mapping[str, Any]:
        """The settings of a request with these input images, where it gives none."""
        return self.defaults

    def guidance_scale(self, settings: SamplingSettings) -> float:
        """The weight of guidance by a negative prompt, which is on above 1."""
        return settings.guidance_scale

    def guide(self, conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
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
        return torch.vmap(self.guide, (0, 0, None))(*velocities, guidance.scale)

    def default_negative(self) -> Prompt | None:
        """For a request that is guided and has no negative prompt. With None, it is sampled without guidance."""
        return None

    def recording_rates(self) -> tuple[float, int] | None:
        """The frames and the samples in a second at which it reads `video_data` and `audio_data`, if it does."""
        return None

    def respond(self, prompts: Sequence[Prompt], settings: Sequence[SamplingSettings]) -> list[dict[str, Any]]:
        """With `trained_encoders`: more extra fields for each finished sample. All have the same family's keys."""
        return [{} for _ in prompts]

    def response_fault(self, prompt: Prompt, settings: SamplingSettings, fields: Mapping[str, Any]) -> str | None:
        """For the replay check: why `respond` would not give these fields."""
        return None

    def transformer_at(self, timestep: float) -> str:
        return "transformer"

    def model_settings(self, prompt: Prompt, settings: SamplingSettings) -> Hashable:
        """Whatever `predict` reads beside its tensors. Rows share a forward pass only if they agree on it."""
        sizes = settings.height, settings.width, settings.num_frames, settings.max_sequence_length
        return sizes, repr(settings.family_values)

    def encoder_settings(self, settings: SamplingSettings) -> Hashable:
        """Whatever `encode` reads beside the prompt. It is part of the key that encodings are cached under."""
        return settings.max_sequence_length, repr(settings.family_values)

    def conditioning_fields(self, positive: Conditioning, negative: Conditioning | None) -> dict[str, Tensor | None]:
        """What a trainer gets of the two encodings. The negative one is None without guidance."""
        embeddings = [name for name in positive if "prompt_embeds" in name]
        return {**positive, **{f"negative_{name}": negative[name] if negative else None for name in embeddings}}

    def extra_fields(self, prompt: Prompt, settings: SamplingSettings) -> dict[str, Any]:
        """What a trainer needs beside the conditioning."""
        return {}

    def sequence_length(self, conditioning: Conditioning, settings: SamplingSettings) -> int:
        """The tokens of one row of a forward pass."""
        return self.tokens(settings) + len(conditioning["prompt_embeds"])

    @classmethod
    def padded_length(cls, settings: SamplingSettings) -> int:
        """The length to which a prompt's embeddings are padded, or 0 if they are not."""
        return 0

    def tokens(self, settings: SamplingSettings) -> int:
        """The latent's length, as the transformer sees it."""
        return math.prod(self.grid(settings))

    def grid(self, settings: SamplingSettings) -> tuple[int, int]:
        """The rows and columns of tokens in a frame."""
        return settings.height // self.size_multiple, settings.width // self.size_multiple

    def check_settings(self, settings: SamplingSettings) -> SamplingSettings:
        for side in ("height", "width"):
            if getattr(settings, side) % self.size_multiple:
                raise InputError(f"{getattr(settings, side)} is not a multiple of {self.size_multiple}", side)
            if getattr(settings, side) > self.longest_side:
                raise InputError(f"{getattr(settings, side)} is over the model's limit of {self.longest_side}", side)
        if self.padded_length(settings) and settings.max_sequence_length > MAX_PADDED_LENGTH:
            message = f"must be at most {MAX_PADDED_LENGTH}, since every prompt is padded to it"
            raise InputError(message, "max_sequence_length")
        if settings.algorithm == "dual_grpo" and not self.trained_encoders:
            raise InputError("dual_grpo needs a launch of Qwen-Image with model.algorithm=dual_grpo", "algorithm")
        if absent := [name for name in settings.requested_outputs or () if name.partition("_")[0] not in self.media]:
            raise InputError(f"{self.checkpoint.architecture} makes no {absent[0]}", "requested_outputs")
        if settings.flow_shift is not None and not self.has_flow_shift:
            raise InputError(f"{self.checkpoint.architecture} has no such setting", "flow_shift")
        return self.check_frames(settings)

    def check_frames(self, settings: SamplingSettings) -> SamplingSettings:
        if settings.num_frames != 1:
            raise InputError(f"{self.checkpoint.architecture} makes still images, so it must be 1", "num_frames")
        return settings

    def check_prompt(self, prompt: Prompt, settings: SamplingSettings, prefix: str = "") -> Prompt:
        """The prompt as `encode` will read it. `prefix` is `negative_` for a negative one."""
        if len(prompt.images) not in self.image_counts:
            fewest, most = self.image_counts[0], self.image_counts[-1]
            takes = f"{fewest} to {most}" if fewest < most else most or "no"
            message = f"{self.checkpoint.architecture} takes {takes} input image(s), and got {len(prompt.images)}"
            raise InputError(message, "image_data")
        checked = {}
        for name, limits in self.text_inputs(settings).items():
            where = prefix + (MAIN if name == MAIN else f"extra_prompt_ids[{name!r}]")
            if name not in prompt.ids:
                if limits.optional:
                    continue
                raise InputError(f"is needed by {self.checkpoint.architecture}", where)
            ids = prompt.ids[name]
            check_vocabulary(ids, self._vocabulary_size(limits.encoder), where)
            if len(ids) < limits.shortest:
                message = f"has {len(ids)} tokens and needs {limits.shortest} or more: apply the model's chat template"
                raise InputError(message, where)
            if len(ids) > limits.longest:
                if not settings.truncate_prompt:
                    message = f"has {len(ids)} tokens, over the limit of {limits.longest}"
                    raise InputError(f"{message}; raise max_sequence_length or set truncate_prompt", where)
                ids = ids[: limits.longest - limits.ending] + ids[-limits.ending :]
            if len(ids) > MAX_PROMPT_TOKENS:
                message = f"has {len(ids)} tokens, and the limit is {MAX_PROMPT_TOKENS} whatever max_sequence_length is"
                raise InputError(message, where)
            checked[name] = ids
        return replace(prompt, ids=checked, truncated=any(checked[name] != prompt.ids[name] for name in checked))

    def cached_schedule(self, settings: SamplingSettings) -> Schedule:
        """Each takes a new scheduler of diffusers', and milliseconds."""
        key = repr(vars(settings) | ANY_SAMPLE)
        with _SCHEDULES_LOCK:
            if key not in self._schedules:
                self._schedules[key] = checked_schedule(self.schedule(settings), self.has_flow_shift)
            return self._schedules[key]

    def flow_schedule(
        self, steps: int, sigmas: np.ndarray | None = None, tokens: int | None = None, shift: float | None = None
    ) -> Schedule:
        """The table of diffusers' Euler scheduler, shifted by `shift`, or else as the checkpoint asks for `tokens`."""
        fixed = {} if shift is None else {"shift": shift, "use_dynamic_shifting": False}
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self._scheduler_config, **fixed)
        mu = None if tokens is None else self.log_shift(scheduler.config, tokens, steps)
        # A shift that runs away gives a table that is refused, where it would overflow here.
        with np.errstate(all="ignore"):
            scheduler.set_timesteps(steps, sigmas=sigmas, mu=mu and min(mu, 80.0))
        return Schedule(tuple(scheduler.timesteps.tolist()), tuple(scheduler.sigmas.tolist()))

    def log_shift(self, config: Any, tokens: int, steps: int) -> float:
        """For a scheduler whose shift grows with the latent's length."""
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        return tokens * slope + (config.base_shift - slope * config.base_image_seq_len)

    def even_schedule(self, settings: SamplingSettings, tokens: int | None = None) -> Schedule:
        """Sigmas evenly spaced from 1 to 1/N, shifted for `tokens`: by default, the latent's length."""
        steps, tokens = settings.num_inference_steps, tokens or self.tokens(settings)
        return self.flow_schedule(steps, np.linspace(1.0, 1 / steps, steps), tokens, settings.flow_shift)

    def id_tensor(self, ids: Sequence[int], pad_to: int = 0, pad_id: int = 0) -> Tensor:
        """A batch of one, on the device."""
        return self.id_rows([ids], pad_to, pad_id)

    def id_rows(self, rows: Sequence[Sequence[int]], pad_to: int = 0, pad_id: int = 0) -> Tensor:
        """Padded on the right, at least to the longest."""
        length = max(pad_to, *map(len, rows))
        return to_device([[*ids, *[pad_id] * (length - len(ids))] for ids in rows], self.device)

    @cached_property
    def _scheduler_config(self) -> dict[str, Any]:
        return self.checkpoint.config("scheduler")

    def _vocabulary_size(self, encoder: str) -> int:
        if encoder not in self._vocabularies:
            config = self.checkpoint.config(encoder)
            self._vocabularies[encoder] = config.get("vocab_size") or config["text_config"]["vocab_size"]
        return self._vocabularies[encoder]


@dataclass(frozen=True)
class Batch:
    """The conditioning of a forward pass's rows, stacked."""

    tensors: Conditioning
    padded: bool
    prompt: Prompt
    """The first row's. The others agree with it on `Family.model_settings`."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """In a trainer, which has outputs and no prompts: the first row's extra fields."""
    prompts: Sequence[Prompt] = ()
    """In the engine: each row's."""
    lengths: Sequence[int] = ()
    """Of each row's `prompt_embeds`, without the padding."""
    change: str | None = None
    """That of the rows' branch of guidance."""

    @classmethod
    def stack(cls, rows: Sequence[Conditioning], prompt: Prompt, fields: Mapping[str, Any] | None = None) -> "Batch":
        tensors = {name: _stacked([row[name] for row in rows]) for name in rows[0]}
        lengths = [len(row["prompt_embeds"]) for row in rows]
        return cls(tensors, len(set(lengths)) > 1, prompt, fields or {}, lengths=lengths)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]


def _stacked(rows: list[Tensor]) -> Tensor:
    """Padding copies a row at a time."""
    is_even = len({row.shape for row in rows}) == 1
    return torch.stack(rows) if is_even else nn.utils.rnn.pad_sequence(rows, batch_first=True)


def with_mask(embeds: Tensor, **others: Tensor) -> Conditioning:
    mask = torch.ones(len(embeds), dtype=torch.int64, device=embeds.device)
    return {"prompt_embeds": embeds, "prompt_embeds_mask": mask, **others}
