"""What a request has written so far, in a form that outlives the process and the release that made it."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from omni_rollout.base.digests import digest_of_values
from omni_rollout.base.errors import InputError
from omni_rollout.base.validation import parse

FORMAT_VERSION = 2
"""Version 1 has no `model` and no `checksum`, and its key for media depends on the checkpoint's path."""


class Span(BaseModel):
    """The tokens from `start` up to `end` came from one version of the weights."""

    start: NonNegativeInt
    end: NonNegativeInt
    policy_version: int


class Routing(BaseModel):
    """The experts of each token that the model has read, in each layer."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    dtype: Literal["uint8", "int16"]
    data: bytes

    @classmethod
    def of(cls, experts: np.ndarray) -> "Routing":
        # torch can do little with unsigned 16-bit integers.
        dtype: Any = "uint8" if experts.itemsize == 1 else "int16"
        return cls(shape=experts.shape, dtype=dtype, data=experts.astype(dtype).tobytes())

    @property
    def experts(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape).copy()

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if len(self.data) != math.prod(self.shape) * np.dtype(self.dtype).itemsize:
            raise ValueError("its data do not fit its shape")
        return self


class Completion(BaseModel):
    """One completion."""

    model_config = ConfigDict(allow_inf_nan=False)

    token_ids: list[int] = []
    log_probs: list[float] = []
    spans: list[Span] = []
    preemptions: NonNegativeInt = 0
    finish_reason: str | None = None
    routing: Routing | None = Field(default=None, exclude_if=lambda routing: routing is None)
    head_ids: list[int] = Field(default=[], exclude_if=lambda ids: not ids)
    head_log_probs: list[float | None] = Field(default=[], exclude_if=lambda values: not values)
    """The likeliest tokens of each position in turn. None stands for minus infinity, which JSON lacks."""

    def extended(self, token_ids: list[int], log_probs: list[float], version: int, **changes: Any) -> "Completion":
        spans, start = list(self.spans), len(self.token_ids)
        end = start + len(token_ids)
        if token_ids:
            if spans and spans[-1].policy_version == version:
                start = spans.pop().start
            spans.append(Span(start=start, end=end, policy_version=version))
        grown = {"token_ids": self.token_ids + token_ids, "log_probs": self.log_probs + log_probs, "spans": spans}
        return self.model_copy(update=grown | changes)

    def routing_after(self, experts: np.ndarray) -> Routing:
        """A resumed request reads its earlier tokens again. They keep the experts that they were sampled with."""
        earlier = experts[:0] if self.routing is None else self.routing.experts
        if earlier.shape[1:] != experts.shape[1:]:
            raise InputError("was made by a model with other layers or experts", "resume_from")
        return Routing.of(np.concatenate([earlier, experts[len(earlier) :]]))

    @property
    def is_consistent(self) -> bool:
        starts, ends = [span.start for span in self.spans], [span.end for span in self.spans]
        are_paired = len(self.log_probs) == len(self.token_ids) and len(self.head_log_probs) == len(self.head_ids)
        return [*starts, len(self.token_ids)] == [0, *ends] and are_paired


class TokenPartialState(BaseModel):
    format_version: int = FORMAT_VERSION
    prompt_key: str
    """A hash of the prompt and its media, so that no other request can continue it."""
    settings: dict[str, Any]
    samples: list[Completion]
    model: str | None = None
    """A digest of the checkpoint that the engine was launched on. Updates since then do not change it."""
    checksum: str | None = None

    def sealed(self) -> dict[str, Any]:
        """As an aborted output has it."""
        return self.model_dump(mode="json") | {"checksum": self._digest()}

    def _digest(self) -> str:
        return digest_of_values(self.model_dump(mode="json", exclude={"checksum"}))

    @classmethod
    def read(cls, stored: Any) -> "TokenPartialState":
        if not isinstance(stored, Mapping) or "format_version" not in stored:
            raise InputError(f"must be the `partial` of an aborted output, not {stored!r:.80}", "resume_from")
        if stored["format_version"] not in (1, FORMAT_VERSION):
            message = f"has format version {stored['format_version']}, and this release reads up to {FORMAT_VERSION}"
            raise InputError(message, "resume_from")
        partial = parse(cls, stored, "resume_from.")
        if not all(sample.is_consistent for sample in partial.samples):
            raise InputError("is damaged: its tokens, log-probs and spans do not match", "resume_from")
        if partial.format_version > 1 and partial.checksum != partial._digest():
            raise InputError("is damaged: it does not match its checksum", "resume_from")
        return partial
