"""What a request has written so far, in a form that outlives the process and the release that made it."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from omni_rollout.base.errors import InputError
from omni_rollout.base.validation import parse

FORMAT_VERSION = 1


class Span(BaseModel):
    """The tokens from `start` up to `end` came from one version of the weights."""

    start: NonNegativeInt
    end: NonNegativeInt
    policy_version: int


class Completion(BaseModel):
    """One completion."""

    model_config = ConfigDict(allow_inf_nan=False)

    token_ids: list[int] = []
    log_probs: list[float] = []
    spans: list[Span] = []
    preemptions: NonNegativeInt = 0
    finish_reason: str | None = None

    def extended(self, token_ids: list[int], log_probs: list[float], version: int, **changes: Any) -> "Completion":
        spans, start = list(self.spans), len(self.token_ids)
        end = start + len(token_ids)
        if token_ids:
            if spans and spans[-1].policy_version == version:
                start = spans.pop().start
            spans.append(Span(start=start, end=end, policy_version=version))
        grown = {"token_ids": self.token_ids + token_ids, "log_probs": self.log_probs + log_probs, "spans": spans}
        return self.model_copy(update=grown | changes)

    @property
    def is_consistent(self) -> bool:
        starts, ends = [span.start for span in self.spans], [span.end for span in self.spans]
        return [*starts, len(self.token_ids)] == [0, *ends] and len(self.log_probs) == len(self.token_ids)


class TokenPartialState(BaseModel):
    format_version: int = FORMAT_VERSION
    prompt_key: str
    """A hash of the prompt and its media, so that no other request can continue it."""
    settings: dict[str, Any]
    samples: list[Completion]

    @classmethod
    def read(cls, stored: Any) -> "TokenPartialState":
        if not isinstance(stored, Mapping) or "format_version" not in stored:
            raise InputError(f"must be the `partial` of an aborted output, not {stored!r:.80}", "resume_from")
        if stored["format_version"] != FORMAT_VERSION:
            message = f"has format version {stored['format_version']}, and this release reads {FORMAT_VERSION}"
            raise InputError(message, "resume_from")
        partial = parse(cls, stored, "resume_from.")
        if not all(sample.is_consistent for sample in partial.samples):
            raise InputError("is damaged: its tokens, log-probs and spans do not match", "resume_from")
        return partial
