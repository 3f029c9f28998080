"""The arguments of one `generate` call, as the caller sent them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from omni_rollout.base.errors import InputError, did_you_mean
from omni_rollout.base.validation import read_integer

MAX_GROUP = 4096


@dataclass(frozen=True)
class Request:
    prompt_ids: Any = None
    sampling_params: Any = None
    request_id: str = ""
    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    mm_processor_kwargs: Any = None
    negative_prompt_ids: Any = None
    prompt_mask: Any = None
    extra_prompt_ids: Any = None
    negative_extra_prompt_ids: Any = None
    priority: int = 0
    resume_from: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.priority, int):
            raise InputError(f"must be an integer (got {self.priority!r:.80})", "priority")

    @classmethod
    def of(cls, given: Mapping[str, Any], **more: Any) -> "Request":
        arguments, known = {**given, **more}, [field.name for field in fields(cls)]
        for name, value in arguments.items():
            if name not in known and value is not None:
                raise InputError(f"unknown argument{did_you_mean(str(name), known)}", str(name))
        return cls(**{name: value for name, value in arguments.items() if name in known})

    def refuse(self, *names: str, model: str) -> None:
        """An input that the model cannot use is an error, never dropped."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, list | tuple | Mapping) and not value):
                raise InputError(f"{model} cannot use it", name)


def read_group_size(n: Any) -> int:
    return read_integer(n, "n", least=1, most=MAX_GROUP)
