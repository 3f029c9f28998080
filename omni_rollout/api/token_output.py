"""What a token request returns."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

SEEDS = 2**63
"""Where a token engine's seeds wrap round."""


@dataclass
class TokenOutput:
    """One completion. docs/reference/tokens.md lists the extra fields."""

    token_ids: list[int]
    log_probs: list[float] | None = None
    stop_reason: Literal["completed", "length", "aborted"] = "completed"
    num_preempted: int = 0
    extra_fields: dict[str, Any] = field(default_factory=dict)
    request_id: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """The sampling settings with every default filled in."""
    partial: dict[str, Any] | None = None
    """On an aborted output, what `resume_from` continues. It holds only what JSON can."""
    routed_experts: "Tensor | None" = None
    """With `enable_rollout_routing_replay`: tokens by layers by experts, for the prompt and all but the last token."""

    @property
    def policy_version(self) -> int:
        """The version of the weights that wrote the last token."""
        return self.extra_fields["policy_version"]

    def samples(self) -> list["TokenOutput"]:
        """Every completion of a request with `n` above 1, this one first, each as if it had been asked for alone."""
        own = {name: value for name, value in self.extra_fields.items() if name != "other_samples"}
        samples = [replace(self, extra_fields=own)]
        samples += [replace(self, **other) for other in self.extra_fields.get("other_samples", ())]
        if len(samples) > 1:
            for index, sample in enumerate(samples):
                sample.settings = {**self.settings, "n": 1, "seed": (self.settings["seed"] + index) % SEEDS}
                if self.settings.get("reports_length") and self.stop_reason != "aborted":
                    sample.stop_reason = "length" if sample.extra_fields["finish_reason"] == "length" else "completed"
        return samples


@dataclass
class TokenChunk:
    """What a stream has gained since its last chunk."""

    token_ids: list[int]
    log_probs: list[float]
    text: str
    index: int = 0
    """Which of the request's `n` completions."""
    output: TokenOutput | None = None
    """The whole result. Only the last chunk has it, and that one has no tokens."""
