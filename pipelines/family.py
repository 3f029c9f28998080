"""The class that a model family extends: its hooks, and the loading and the checks that all families share."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from cachetools import LRUCache
from PIL.Image import Image
from torch import Tensor, nn

from omni_rollout.base.errors import InputError
from omni_rollout.base.token_ids import check_vocabulary
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.guidance import GUIDANCE_KEYS
from omni_rollout.pipelines.inputs import MAIN, Batch, Conditioning, Prompt, TextInput, with_mask
from omni_rollout.pipelines.optional_hooks import OptionalHooks
from omni_rollout.sampling.limits import checked_schedule
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings, resolve_settings

__all__ = ["MAIN", "Batch", "Conditioning", "Family", "Prompt", "TextInput", "with_mask"]

MAX_PADDED_LENGTH = 4096
MAX_PROMPT_TOKENS = 8192
ANY_SAMPLE = {"seed": 0, "group_seed": 0}
_SCHEDULES_LOCK = threading.Lock()


class Family(OptionalHooks):
    """Supply the hooks in hooks.py, and any of those in optional_hooks.py.

    Making one reads configs only. `encode`, `predict` and `decode` need `load` first.
    """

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

    @cached_property
    def scheduler_config(self) -> dict[str, Any]:
        return self.checkpoint.config("scheduler")

    def load(self, dtype: torch.dtype, device: torch.device, make_transformer: Callable[[str], nn.Module]) -> None:
        """Load the frozen parts, and make each transformer with `make_transformer`."""
        self.dtype, self.device = dtype, device
        for part in filter(self.checkpoint.has, self.frozen_parts):
            device_of_part = (self.encoders_device if self.is_encoder(part) else None) or device
            # The engine's default device is the GPU, where a part that stays on the host must never be.
            with torch.device("cpu"), self.checkpoint.without_weights(device_of_part.type == "meta"):
                module = self.load_frozen(part)
            self.parts[part] = module.to(device_of_part).eval().requires_grad_(False)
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
        """The loaded parts that only `encode` uses."""
        return {part: module for part, module in self.parts.items() if self.is_encoder(part)}

    def shared_condition(self, prompt: Prompt, settings: SamplingSettings, make: Callable[[], Tensor]) -> Tensor:
        """A prompt and its negative have the same images. Their encoding is kept only while something holds it."""
        key = *prompt.image_digests, self.encoder_settings(settings)
        if (condition := self._conditions.get(key)) is None:
            condition = self._conditions[key] = make()
        return condition

    def read_settings(self, given: Mapping[str, Any], images: Sequence[Image] = ()) -> SamplingSettings:
        """A request's settings, laid over the family's defaults and checked."""
        settings = self.check_settings(resolve_settings(given, self.defaults_for(images), self.settings_class))
        scale, unread = self.guidance_scale(settings), self.unread_guidance(settings)
        # Trainers' recipes may give one scale under both names.
        served = {scale, *(getattr(settings, key) for key in GUIDANCE_KEYS if key not in unread)}
        for key in unread:
            if getattr(settings, key) > 1 and getattr(settings, key) not in served:
                message = f"is not read by this {self.checkpoint.architecture}, whose CFG scale would be {scale:g}"
                raise InputError(f"{message}; unset it", key)
        return settings

    def check_settings(self, settings: SamplingSettings) -> SamplingSettings:
        """Refuse what the model cannot make, and return the settings as it will use them."""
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
                self._schedules[key] = checked_schedule(self._schedule_by_sigmas(settings), self.has_flow_shift)
            return self._schedules[key]

    def _schedule_by_sigmas(self, settings: SamplingSettings) -> Schedule:
        """A family from another package may not read them."""
        schedule = self.schedule(settings)
        if settings.sigmas:
            halved = tuple(sigma / 2 for sigma in settings.sigmas)
            if schedule == self.schedule(settings.model_copy(update={"sigmas": halved})):
                raise InputError(f"the schedule of {self.checkpoint.architecture} does not follow them", "sigmas")
        return schedule

    def _vocabulary_size(self, encoder: str) -> int:
        if encoder not in self._vocabularies:
            config = self.checkpoint.config(encoder)
            self._vocabularies[encoder] = config.get("vocab_size") or config["text_config"]["vocab_size"]
        return self._vocabularies[encoder]
